"""The commands' flags and their help."""

import argparse
from collections.abc import Callable
from typing import Any, NoReturn

from dialac_jax import __version__
from dialac_jax.cli import commands
from dialac_jax.cli.commands import BAD_INPUT, COULD_NOT_TELL, PERTURBED
from dialac_jax.errors import DialacError, unknown

_OVERRIDE = "--config."
_STAGE_HELP = {
    "run": "train if need be, evaluate, diagnose, and write the report",
    "train": "train a policy, or resume its training",
    "evaluate": "play each condition and store its trace",
    "diagnose": "evaluate if need be, judge the traces, and try the monitor",
}
_SWEEP_HELP = {
    "sweep": "run each combination of games, seeds and settings as a job, and join the results",
    "study": "sweep DIAL-AC's six games, with a verdict on each of its claims",
    "audit": "compare the Q-values of a vanilla and a robust policy",
    "robustness": "set agents and defences against five budgets, in one figure and one table",
}
_OVERRIDE_HELP = "Override any setting like this: --config.train.steps=1000000"
_ENV_HELP = "in place of --game: a function that makes a Gymnasium environment or a gymnax pair"
_POLICY_HELP = "a bundled name, a checkpoint, or MODULE:FUNCTION that returns your own agent"
_DEFENCE_HELP = "Add +bit_depth, +median, +jpeg, +smoothing or +MODULE:FUNCTION for a defence"
_IMPORT_FLAGS: dict[str, dict[str, Any]] = {
    "activation": {"metavar": "NAME", "help": "of a bare state dict: relu, tanh, gelu, elu, ..."},
    "actor": {"action": "store_const", "const": True, "help": "its outputs are logits, not Q"},
    "input_scale": {"type": float, "metavar": "N", "help": "white at its input: 1 or 255"},
    "input_range": {
        "type": float,
        "nargs": 2,
        "metavar": ("LOW", "HIGH"),
        "help": "what the task's bounds were rescaled to",
    },
    "input_mean": {
        "type": float,
        "nargs": "+",
        "metavar": "X",
        "help": "subtracted from its input",
    },
    "input_deviation": {"type": float, "nargs": "+", "metavar": "X", "help": "then divided by"},
    "vecnormalize": {"metavar": "FILE", "help": "Stable-Baselines3's file of those two"},
    "quantiles": {"type": int, "metavar": "N", "help": "for each action of a quantile head"},
    "support": {
        "type": float,
        "nargs": 3,
        "metavar": ("LOW", "HIGH", "ATOMS"),
        "help": "of a categorical head",
    },
    "strides": {"type": int, "nargs": "+", "metavar": "N", "help": "if not the Nature network's"},
    "output": {"metavar": "NAME", "help": "of an ONNX model that has several"},
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise DialacError(f"{message}. See `{self.prog} --help`.")


def parse(arguments: list[str]) -> argparse.Namespace:
    parser, names = _parsers()
    if arguments and not arguments[0].startswith("-") and arguments[0] not in names:
        raise unknown("command", arguments[0], names)
    flags, overrides = [], {}
    while arguments:
        argument = arguments.pop(0)
        if argument.startswith(_OVERRIDE):
            name, equals, value = argument.removeprefix(_OVERRIDE).partition("=")
            if not equals and (not arguments or arguments[0].startswith("--")):
                raise DialacError(f"{argument} needs a value, as in {argument}=1.")
            overrides[name] = value if equals else arguments.pop(0)
        else:
            flags.append(argument)
    args, extra = parser.parse_known_args(flags or ["--help"])
    if extra or (overrides and args.name not in _STAGE_HELP | _SWEEP_HELP):
        known = (
            f"--{name.replace('_', '-')}" for name in vars(args) if name not in ("name", "command")
        )
        raise unknown("argument", (extra or [_OVERRIDE + next(iter(overrides))])[0], known)
    if getattr(args, "env", None) and args.game:
        raise DialacError("Give either --game or --env.")
    given = {name: getattr(args, name, None) for name in _IMPORT_FLAGS}
    args.imported = {name: value for name, value in given.items() if value is not None}
    if support := args.imported.get("support"):
        args.imported["support"] = (*support[:2], round(support[2]))
    args.overrides = overrides | {f"imported.{name}": x for name, x in args.imported.items()}
    return args


def _add_import_flags(flag: Callable[..., Any]) -> None:
    """What another library's checkpoint may not record."""
    for name, options in _IMPORT_FLAGS.items():
        flag(f"--{name.replace('_', '-')}", **options)


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, Any]]:
    parser = _Parser(prog="dialac", description="Diagnoses deep Q-learning policies.")
    parser.add_argument("--version", action="version", version=f"dialac {__version__}")
    subparsers = parser.add_subparsers(dest="name", required=True, metavar="COMMAND")

    def add(
        name: str, command: Callable[..., int | None], description: str, epilog: str = ""
    ) -> Any:
        sub = subparsers.add_parser(
            name, help=description, description=description, epilog=epilog, allow_abbrev=False
        )
        sub.set_defaults(command=command)
        return sub.add_argument

    def add_with_policy(
        name: str, command: Callable[..., int | None], description: str, epilog: str = ""
    ) -> Any:
        flag = add(name, command, description, epilog)
        takes_code = name in ("record", "calibrate", "check")
        policy_help = _POLICY_HELP if takes_code else "a bundled name or a checkpoint"
        flag("policy_file", nargs="?", metavar="POLICY", help=policy_help)
        flag("--policy", help="the same, as a flag")
        flag("--game", help="where the file does not record it")
        if takes_code:
            flag("--env", metavar="MODULE:FUNCTION", help=_ENV_HELP)
        _add_import_flags(flag)
        return flag

    for name, description in _STAGE_HELP.items():
        flag = add(name, commands.stages_command, description, _OVERRIDE_HELP)
        flag("--game", help="such as TimePilot")
        flag("--env", metavar="MODULE:FUNCTION", help=_ENV_HELP)
        flag(
            "--config",
            help="an experiment's name (default, smoke, cpu, prior, gpu, ...) or file",
        )
        flag(
            "--policy",
            help="a bundled name or a checkpoint to go on from"
            if name == "train"
            else _POLICY_HELP,
        )
        flag("--workdir", help="default: runs/GAME-CONFIG")
        _add_import_flags(flag)
    for name, description in _SWEEP_HELP.items():
        flag = add(name, commands.sweep_command, description, _OVERRIDE_HELP)
        flag(
            "--game",
            help="such as BankHeist" if name in ("audit", "robustness") else "one, or several: A,B",
        )
        flag("--env", metavar="MODULE:FUNCTION", help=_ENV_HELP)
        flag("--config", help="an experiment's name or file", required=name == "sweep")
        if name == "robustness":
            flag("--policy", metavar="A,B", help=f"each {_POLICY_HELP}. {_DEFENCE_HELP}")
        elif name != "audit":
            flag("--policy", help=_POLICY_HELP)
        for side in ("vanilla", "robust") if name == "audit" else ():
            flag(f"--{side}", metavar="POLICY", help=f"{_POLICY_HELP}. Default: GAME-{side}")
        flag("--workdir", help="default: runs/CONFIG, or for one game's agents runs/GAME-CONFIG")
        flag("--workers", type=int, metavar="N", help="jobs at once. Default: one a GPU, or a core")
        flag("--slurm", action="store_true", help="submit the jobs as arrays, and return")
        flag("--shard", metavar="I/N", help="run every N-th job from the I-th, counting from 0")
        flag("--dry-run", action="store_true", help="list the jobs and their cost")
        _add_import_flags(flag)
    add("status", commands.status_command, "show where each job of a sweep stands")(
        "--workdir", required=True
    )
    add("report", commands.report_command, "write the report again from a work directory")(
        "--workdir", required=True
    )

    flag = add("compare", commands.compare_command, "compare two runs, conditions or variants")
    flag("first", metavar="WORKDIR", help="of a run or a sweep")
    flag("second", metavar="OTHER", nargs="?", help="default: the first")
    flag("--conditions", nargs=2, metavar="NAME", help="default: each against its namesake")
    flag("--variants", nargs=2, metavar="NAME", help="of a sweep")
    flag("--measure", default="score", help="a column of episodes.csv. Default: score")
    flag("--csv", action="store_true", help="print all the numbers as CSV")

    add_with_policy("import", commands.import_command, "convert another library's checkpoint")(
        "--out", required=True, metavar="FILE"
    )
    add_with_policy("info", commands.info_command, "describe a policy")(
        "--json", action="store_true"
    )

    flag = add_with_policy(
        "record", commands.record_command, "save episodes, with their actions and rewards"
    )
    flag("--out", required=True, metavar="FOLDER")
    flag("--episodes", type=int, default=60, help="default: 60")
    flag("--max-steps", type=int, help="default: whole games")
    flag(
        "--seed",
        type=int,
        default=0,
        help="default: 0. Use another for episodes that you will check",
    )
    flag("--perturbation", metavar="NAME", help="an attack or a shift, at its default strength")
    flag("--start-step", type=int, default=0, help="the first perturbed step")

    flag = add_with_policy(
        "calibrate", commands.calibrate_command, "fit a monitor on clean recordings"
    )
    flag(
        "--clean",
        required=True,
        nargs="+",
        metavar="PATH",
        help=".npy or .npz files, or folders of them",
    )
    flag("--false-alarm-rate", type=float, default=0.05, help="per episode. Default: 0.05")
    flag("--out", required=True, metavar="FILE")

    codes = (
        f"Exit status: 0 all clean, {PERTURBED} any perturbed, {COULD_NOT_TELL} could not tell, "
        f"{BAD_INPUT} bad input."
    )
    flag = add_with_policy(
        "check", commands.check_command, "give a verdict on each recorded episode", codes
    )
    flag(
        "--suspect",
        required=True,
        nargs="+",
        metavar="PATH",
        help=".npy or .npz files, or folders of them",
    )
    flag("--monitor", metavar="FILE", help="from `dialac calibrate`, or a work directory")
    flag(
        "--clean",
        nargs="+",
        metavar="PATH",
        help="recordings to calibrate on, instead of --monitor",
    )
    flag("--false-alarm-rate", type=float, default=0.05, help="with --clean. Default: 0.05")
    flag("--json", action="store_true")
    return parser, dict(subparsers.choices)
