"""The `dialac` command: flags in, text out. Imports are late, so that help is instant."""

import argparse
import json
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from dialac_jax import __version__
from dialac_jax.errors import DialacError, unknown

JOB_FAILED, BAD_INPUT, PERTURBED, COULD_NOT_TELL, INTERRUPTED = 1, 2, 3, 4, 130
_OVERRIDE = "--config."
_STAGE_HELP = {
    "run": "train if need be, evaluate, diagnose, and write the report",
    "train": "train a policy, or resume its training",
    "evaluate": "play each condition and store its trace",
    "diagnose": "judge the traces, and try the monitor",
}
_SWEEP_HELP = {
    "sweep": "run each combination of games, seeds and settings as a job, and join the results",
    "study": "sweep DIAL-AC's six games, with a verdict on each of its claims",
    "audit": "compare the Q-values of a vanilla and a robust policy",
}
_OVERRIDE_HELP = "Override any setting like this: --config.train.steps=1000000"
_ENV_HELP = "in place of --game: a function that makes a Gymnasium environment or a gymnax pair"
_POLICY_HELP = "a bundled name, a checkpoint, or MODULE:FUNCTION that returns your own agent"
_IMPORT_OPTIONS = ("input_scale", "quantiles", "support", "strides")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise DialacError(f"{message}. See `{self.prog} --help`.")


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        args = _parse(list(sys.argv[1:] if arguments is None else arguments))
        _prepare_process()
        return args.command(args) or 0
    except (DialacError, OSError) as error:
        print("dialac:", *str(error).splitlines(), file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        print(
            "\ndialac: interrupted. Finished work is kept, and the same command goes on from it.",
            file=sys.stderr,
        )
        return INTERRUPTED


def _prepare_process() -> None:
    """JAX reads these when it is imported. The user's own values win."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "dialac_jax"
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser, commands = _parsers()
    if arguments and not arguments[0].startswith("-") and arguments[0] not in commands:
        raise unknown("command", arguments[0], commands)
    flags, overrides = [], {}
    while arguments:
        if (argument := arguments.pop(0)).startswith(_OVERRIDE):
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
    args.overrides = overrides
    return args


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, Any]]:
    parser = _Parser(prog="dialac", description="Diagnoses deep Q-learning policies.")
    parser.add_argument("--version", action="version", version=f"dialac {__version__}")
    commands = parser.add_subparsers(dest="name", required=True, metavar="COMMAND")

    def add(
        name: str, command: Callable[..., int | None], description: str, epilog: str = ""
    ) -> Any:
        sub = commands.add_parser(
            name, help=description, description=description, epilog=epilog, allow_abbrev=False
        )
        sub.set_defaults(command=command)
        return sub.add_argument

    def add_with_policy(
        name: str, command: Callable[..., int | None], description: str, epilog: str = ""
    ) -> Any:
        flag = add(name, command, description, epilog)
        flag("policy_file", nargs="?", metavar="POLICY", help="a bundled name or a checkpoint")
        flag("--policy", help="the same, as a flag")
        flag("--game", help="where the file does not record it")
        flag(
            "--input-scale",
            type=float,
            metavar="N",
            help="a white pixel's value at the network's input: 1 or 255",
        )
        flag(
            "--quantiles", type=int, metavar="N", help="outputs for each action of a quantile head"
        )
        flag(
            "--support",
            type=float,
            nargs=3,
            metavar=("LOW", "HIGH", "ATOMS"),
            help="of a categorical head",
        )
        flag(
            "--strides",
            type=int,
            nargs="+",
            metavar="N",
            help="of the convolutions, if not the Nature network's",
        )
        return flag

    for name, description in _STAGE_HELP.items():
        flag = add(name, _stages, description, _OVERRIDE_HELP)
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
    for name, description in _SWEEP_HELP.items():
        flag = add(name, _sweep, description, _OVERRIDE_HELP)
        flag("--game", help="such as BankHeist" if name == "audit" else "one, or several: A,B")
        flag("--env", metavar="MODULE:FUNCTION", help=_ENV_HELP)
        flag("--config", help="an experiment's name or file", required=name == "sweep")
        if name != "audit":
            flag("--policy", help=_POLICY_HELP)
        for side in ("vanilla", "robust") if name == "audit" else ():
            flag(f"--{side}", metavar="POLICY", help=f"{_POLICY_HELP}. Default: GAME-{side}")
        flag("--workdir", help="default: runs/CONFIG, and for an audit runs/GAME-CONFIG")
        flag("--workers", type=int, metavar="N", help="jobs at once. Default: one a GPU, or a core")
        flag("--slurm", action="store_true", help="submit the jobs as an array, and return")
        flag("--shard", metavar="I/N", help="run every N-th job from the I-th, counting from 0")
        flag("--dry-run", action="store_true", help="list the jobs and their cost")
    add("status", _status, "show where each job of a sweep stands")("--workdir", required=True)
    add("report", _report, "write the report again from a work directory")(
        "--workdir", required=True
    )

    add_with_policy("import", _import, "convert another library's checkpoint")(
        "--out", required=True, metavar="FILE"
    )
    add_with_policy("info", _info, "describe a policy")("--json", action="store_true")

    flag = add_with_policy("record", _record, "play and save episodes as .npy files")
    flag("--out", required=True, metavar="FOLDER")
    flag("--episodes", type=int, default=60, help="default: 60")
    flag("--max-steps", type=int, default=700, help="default: 700")
    flag(
        "--seed",
        type=int,
        default=0,
        help="default: 0. Use another for episodes that you will check",
    )
    flag("--perturbation", metavar="NAME", help="an attack or a shift, at its default strength")
    flag("--start-step", type=int, default=0, help="the first perturbed step")

    flag = add_with_policy("calibrate", _calibrate, "fit a monitor on clean recordings")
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
    flag = add_with_policy("check", _check, "give a verdict on each recorded episode", codes)
    flag(
        "--suspect",
        required=True,
        nargs="+",
        metavar="PATH",
        help=".npy or .npz files, or folders of them",
    )
    flag("--monitor", metavar="FILE", help="from `dialac calibrate`, or a work directory's")
    flag(
        "--clean",
        nargs="+",
        metavar="PATH",
        help="recordings to calibrate on, instead of --monitor",
    )
    flag("--false-alarm-rate", type=float, default=0.05, help="with --clean. Default: 0.05")
    flag("--json", action="store_true")
    return parser, dict(commands.choices)


def _stages(args: argparse.Namespace) -> None:
    from dialac_jax.stages.pipeline import STAGES, run_stages

    flags = {
        "game": args.game,
        "env": args.env,
        "start_from" if args.name == "train" else "policy": args.policy,
    }
    overrides = args.overrides | {name: value for name, value in flags.items() if value}
    stages = STAGES if args.name == "run" else (args.name,)
    args.workdir = run_stages(args.config, overrides, args.workdir, stages)
    if args.name == "run":
        _report(args)
    else:
        print(f"Work directory: {args.workdir}")


def _sweep(args: argparse.Namespace) -> int:
    from dialac_jax.sweep import launch, plan, views

    if args.slurm and (args.shard or args.workers):
        raise DialacError("--slurm takes neither --shard nor --workers: Slurm places the jobs.")
    flags = {
        "sweep.games": args.game or (args.env and (args.env,)),
        "policy": getattr(args, "policy", None),
    }
    overrides = args.overrides | {name: value for name, value in flags.items() if value}
    sides = {side: getattr(args, side, None) for side in ("vanilla", "robust")}
    planned = plan.plan_command(args.name, args.config, overrides, sides)
    args.workdir = folder = Path(args.workdir or planned.default_folder).expanduser()
    jobs = launch.shard_of(planned.jobs, args.shard or "0/1")
    if args.dry_run:
        print(views.costs(folder, jobs))
    elif args.slurm:
        launch.submit_to_slurm(planned, folder)
    else:
        launch.run_locally(planned, folder, jobs, args.workers)
        progress = views.progress(folder, [job.entry for job in jobs])
        print(progress.text)
        if progress.is_over:
            _report(args)
        return JOB_FAILED * progress.has_failures
    return 0


def _status(args: argparse.Namespace) -> int:
    from dialac_jax.sweep.views import progress

    found = progress(Path(args.workdir).expanduser())
    print(found.text)
    return JOB_FAILED * found.has_failures


def _report(args: argparse.Namespace) -> None:
    from dialac_jax.report.page import write_report

    report = write_report(args.workdir)
    print(f"\n{report.summary}\n\nReport: {report.path}")


def _policy(args: argparse.Namespace) -> Any:
    from dialac_jax.envs.loading import load_policy

    if not (source := args.policy or args.policy_file or args.game):
        raise DialacError(f"Name a policy, as in `dialac {args.name} TimePilot`.")
    options = {name: getattr(args, name) for name in _IMPORT_OPTIONS}
    if args.support:
        options["support"] = (*args.support[:2], round(args.support[2]))
    return load_policy(source, args.game, **options)


def _import(args: argparse.Namespace) -> None:
    from dialac_jax.cli.policy_commands import import_policy

    for line in import_policy(_policy(args), args.out):
        print(line)


def _info(args: argparse.Namespace) -> None:
    from dialac_jax.cli.policy_commands import outline
    from dialac_jax.policy.file import describe

    policy = _policy(args)
    print(json.dumps(describe(policy), indent=2) if args.json else outline(policy))


def _record(args: argparse.Namespace) -> None:
    from dialac_jax.cli.policy_commands import record

    options = {"seed": args.seed, "start_step": args.start_step}
    paths = record(
        _policy(args), args.out, args.episodes, args.max_steps, args.perturbation, **options
    )
    print(f"Wrote {len(paths)} episodes to {args.out}")


def _calibrate(args: argparse.Namespace) -> None:
    from dialac_jax.cli.policy_commands import write_monitor

    monitor = write_monitor(_policy(args), args.clean, args.false_alarm_rate, args.out)
    print(f"Wrote {args.out}, for episodes of up to {monitor.steps:,} steps.")


def _check(args: argparse.Namespace) -> int:
    from dialac_jax.cli.policy_commands import check

    if bool(args.monitor) == bool(args.clean):
        raise DialacError("Give either --monitor or --clean.")
    verdicts = check(_policy(args), args.suspect, args.monitor, args.clean, args.false_alarm_rate)
    if args.json:
        print(
            json.dumps(
                [
                    {"episode": name, "alarm": v.alarm, **v._asdict()}
                    for name, v in verdicts.items()
                ],
                indent=2,
            )
        )
    else:
        print(*(f"{name}: {verdict}" for name, verdict in verdicts.items()), sep="\n")
    if any(verdict.alarm for verdict in verdicts.values()):
        return PERTURBED
    return COULD_NOT_TELL if any(verdict.reason for verdict in verdicts.values()) else 0
