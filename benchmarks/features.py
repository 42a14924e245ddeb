"""Seconds for each feature through the library and through the command, small and large.

    python -m benchmarks.features

A library time is of a second call. A command is a whole process, with its compiled code cached.
"""

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import jax

import dialac_jax as dx
from benchmarks.common import played_states, timed
from benchmarks.figures import record
from dialac_jax.detection.recording_files import open_recordings
from dialac_jax.report.page import write_report
from dialac_jax.stages.conditions import BUILT_IN

GAME, SEED = "Riverraid", 4321
NAME = f"--policy={GAME}"


def command(*arguments):
    start = [sys.executable, "-m", "dialac_jax", *map(str, arguments)]
    seconds, done = timed(lambda: subprocess.run(start, capture_output=True, text=True))
    if done.returncode not in (0, 3):  # 3 is an alarm.
        sys.exit(done.stderr)
    return seconds


def recording(episodes, steps, *flags):
    out = tempfile.mkdtemp(dir=".")
    sizes = f"--episodes={episodes}", f"--max-steps={steps}", f"--seed={SEED}"
    return command("record", NAME, f"--out={out}", *sizes, *flags)


def row(title, library, run_command):
    first, second = timed(library)[0], timed(library)[0]
    cold, cached = run_command(), run_command()
    times = {"library": second, "its first call": first, "command": cached, "its first run": cold}
    return {"feature": title, **times}


def start(policy):
    yield {"feature": "`dialac --help`", "command": command("--help")}
    yield row("Load a policy; `info`", lambda: dx.load_policy(GAME), lambda: command("info", NAME))


def rollout(policy):
    for episodes, steps in ((1, 100), (32, 500)):
        options = {"episodes": episodes, "max_steps": steps, "keep_obs": True, "measure": None}
        play = functools.partial(dx.rollout, policy, seed=SEED, **options)
        yield row(
            f"Play {episodes} × {steps} steps; `record`", play, lambda: recording(episodes, steps)
        )


def perturbations(policy):
    states = played_states(policy, 64)
    for name in (name for name in BUILT_IN if name not in ("universal", "mask", "transfer")):
        made = BUILT_IN[name]()
        one = functools.partial(made, jax.random.key(0), policy, states[32])
        first, second = timed(one)[0], timed(one)[0]
        yield {"feature": f"`{name}`, 1 state", "library": second, "its first call": first}
        many = functools.partial(dx.attacks.run, made, jax.random.key(0), policy, states)
        yield row(f"`{name}`, 64 states", many, lambda: recording(8, 8, f"--perturbation={name}"))


def _in_memory(recording):
    return recording.part(0, recording.steps)


def monitor(policy):
    for count, steps in ((23, 100), (60, 700)):
        folder, out = Path(f"clean-{count}"), f"monitor-{count}"
        command("record", NAME, f"--out={folder}", f"--episodes={count}", f"--max-steps={steps}")
        episodes = [_in_memory(each) for each in open_recordings([folder], policy.obs).values()]

        def calibrate():
            Path(out).unlink(missing_ok=True)
            return command("calibrate", NAME, "--clean", folder, f"--out={out}")

        yield row(
            f"Calibrate, {count} × {steps}", lambda: dx.calibrate(policy, episodes), calibrate
        )
        made = dx.load_monitor(out)
        yield row(
            f"Check, {count} × {steps}",
            lambda: [dx.detect(made, policy, episode).alarm for episode in episodes],
            lambda: command("check", NAME, "--suspect", folder, f"--monitor={out}"),
        )


def imports(policy):
    from stable_baselines3 import DQN

    from benchmarks.training import baselines_agent

    DQN("MlpPolicy", "CartPole-v1").save("CartPole.zip")
    baselines_agent(GAME, buffer_size=10).save(f"{GAME}.zip")
    for game in ("CartPole", GAME):
        path, outs = Path(f"{game}.zip"), (f"--out={game}-{i}" for i in range(2))
        yield row(
            f"Import {path.stat().st_size / 1e6:.1f} MB from Stable-Baselines3",
            lambda: dx.load_policy(path, game),
            lambda: command("import", path, f"--game={game}", next(outs)),
        )


def report(policy):
    command("run", f"--game={GAME}", NAME, "--config=smoke", "--workdir=smoke")
    yield row(
        "Report, `smoke`",
        lambda: write_report("smoke"),
        lambda: command("report", "--workdir=smoke"),
    )


def rows():
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(Path(scratch, "cache"))
        for part in (rollout, start, perturbations, monitor, imports, report):
            yield from part(dx.load_policy(GAME))


if __name__ == "__main__":
    record("features", rows(), "envpool")
