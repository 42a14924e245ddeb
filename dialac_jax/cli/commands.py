"""What each command does. Imports are late, so that help is instant."""

import argparse
import contextlib
import json
from pathlib import Path
from typing import Any

from dialac_jax.errors import DialacError

JOB_FAILED, BAD_INPUT, PERTURBED, COULD_NOT_TELL, INTERRUPTED = 1, 2, 3, 4, 130


def stages_command(args: argparse.Namespace) -> None:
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
        report_command(args)
    else:
        print(f"Work directory: {args.workdir}")


def sweep_command(args: argparse.Namespace) -> int:
    from dialac_jax.lease import InUse
    from dialac_jax.sweep import local, presets, slurm, views

    if args.slurm and (args.shard or args.workers):
        raise DialacError("--slurm takes neither --shard nor --workers: Slurm places the jobs.")
    flags = {
        "sweep.games": args.game or (args.env and (args.env,)),
        "policy": getattr(args, "policy", None),
    }
    overrides = args.overrides | {name: value for name, value in flags.items() if value}
    sides = {side: getattr(args, side, None) for side in ("vanilla", "robust")}
    planned = presets.plan_command(args.name, args.config, overrides, sides)
    args.workdir = folder = Path(args.workdir or planned.default_folder).expanduser()
    jobs = local.shard_of(planned.jobs, args.shard or "0/1")
    if args.dry_run:
        print(views.costs(folder, jobs))
    elif args.slurm:
        slurm.submit_to_slurm(planned, folder)
    else:
        local.run_locally(planned, folder, jobs, args.workers)
        progress = views.progress(folder, [job.entry for job in jobs])
        print(progress.text)
        if progress.is_over:
            with contextlib.suppress(InUse):  # Another shard ended too, and is writing it.
                report_command(args)
        return JOB_FAILED * progress.has_failures
    return 0


def status_command(args: argparse.Namespace) -> int:
    from dialac_jax.sweep.views import progress

    found = progress(Path(args.workdir).expanduser())
    print(found.text)
    return JOB_FAILED * found.has_failures


def report_command(args: argparse.Namespace) -> None:
    from dialac_jax.report.page import write_report

    report = write_report(args.workdir)
    print(f"\n{report.summary}\n\nReport: {report.path}")


def compare_command(args: argparse.Namespace) -> None:
    from dialac_jax import files
    from dialac_jax.evaluation import compare
    from dialac_jax.report.summary import comparison_text

    options = {name: getattr(args, name) for name in ("conditions", "variants", "measure")}
    table = compare(args.first, args.second, **options)
    if args.csv:
        print(files.as_csv(table.to_dict("records")), end="")
    else:
        print(f"{args.measure}, with 95% intervals\n\n{comparison_text(table)}")


def _policy(args: argparse.Namespace) -> Any:
    from dialac_jax.envs.loading import load_policy

    if not (source := args.policy or args.policy_file or args.game):
        raise DialacError(f"Name a policy, as in `dialac {args.name} TimePilot`.")
    return load_policy(source, args.game, **args.imported)


def import_command(args: argparse.Namespace) -> None:
    from dialac_jax.cli.policy_commands import import_policy

    for line in import_policy(_policy(args), args.out):
        print(line)


def info_command(args: argparse.Namespace) -> None:
    from dialac_jax.cli.policy_commands import outline
    from dialac_jax.policy.file import describe

    policy = _policy(args)
    print(json.dumps(describe(policy), indent=2) if args.json else outline(policy))


def _agent_and_env(args: argparse.Namespace) -> tuple[Any, Any]:
    """The environment is None where the policy is to say what it sees and plays."""
    from dialac_jax.agent.agent import declared
    from dialac_jax.envs.loading import load_policy
    from dialac_jax.envs.resolve import as_env, pair_up
    from dialac_jax.references import as_reference

    env = args.game
    if args.env:
        if not (maker := as_reference(args.env)):
            raise DialacError(f"--env must be MODULE:FUNCTION, not {args.env!r}.")
        env = maker.guarded(lambda: as_env(maker.load()))
    source = args.policy or args.policy_file
    if not (source and (reference := as_reference(source))):
        return load_policy(source, env, **args.imported) if source else _policy(args), env
    agent = reference.make()
    if declared(agent).obs:
        return agent, env
    if env is None:
        raise DialacError(f"{reference} does not say what it sees. Give --game or --env.")
    return pair_up(agent, env)


def record_command(args: argparse.Namespace) -> None:
    from dialac_jax.cli.monitor_commands import record
    from dialac_jax.envs.resolve import as_env, pair_up
    from dialac_jax.play.episode import Episode
    from dialac_jax.play.subject import subject_of

    usual = Episode(seed=args.seed, max_steps=args.max_steps, start_step=args.start_step)
    agent, env = _agent_and_env(args)
    subject = subject_of(agent, as_env(env) if env else pair_up(agent, None)[1], {})
    new = record(subject, args.out, args.episodes, usual, args.perturbation)
    earlier = f", beside {args.episodes - new} that were there" if new < args.episodes else ""
    print(f"Wrote {new} episodes to {args.out}{earlier}.")


def _recordings(agent: Any, paths: list[str]) -> Any:
    from dialac_jax.agent.agent import declared
    from dialac_jax.detection.recording_files import open_recordings

    return open_recordings(paths, declared(agent).spec)


def calibrate_command(args: argparse.Namespace) -> None:
    from dialac_jax.cli.policy_commands import refuse_to_overwrite
    from dialac_jax.detection import calibrate, save_monitor

    out, (agent, _) = refuse_to_overwrite(args.out), _agent_and_env(args)
    monitor = calibrate(agent, _recordings(agent, args.clean), args.false_alarm_rate)
    save_monitor(monitor, out)
    print(f"Wrote {args.out}. After step {monitor.steps:,} it alarms on clear evidence only.")


def check_command(args: argparse.Namespace) -> int:
    from dialac_jax.cli.monitor_commands import verdicts_on
    from dialac_jax.detection import calibrate, load_monitor

    if bool(args.monitor) == bool(args.clean):
        raise DialacError("Give either --monitor or --clean.")
    agent, _ = _agent_and_env(args)
    suspects = _recordings(agent, args.suspect)
    if args.monitor:
        monitor = load_monitor(args.monitor)
    else:
        monitor = calibrate(agent, _recordings(agent, args.clean), args.false_alarm_rate)
    verdicts = verdicts_on(monitor, agent, suspects)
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
