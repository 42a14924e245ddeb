"""The diagnose stage: Algorithm 1's verdict on each episode, and the monitor's trials."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from dialac_jax import files
from dialac_jax.batching import stack_padded
from dialac_jax.detection import Series, algorithm1, save_monitor
from dialac_jax.detection.calibration import NothingToMonitor
from dialac_jax.errors import DialacError
from dialac_jax.files import Json
from dialac_jax.play.environment import Game
from dialac_jax.policy.policy import Policy
from dialac_jax.qfunction import is_image
from dialac_jax.stages import protocol, traces
from dialac_jax.stages.conditions import CLEAN, OFFLINE, Condition, applicable
from dialac_jax.stages.config import Experiment
from dialac_jax.stages.jobs import CALIBRATION
from dialac_jax.stages.terminal import progress_bar, say
from dialac_jax.stages.workdir import DIAGNOSIS, EVALUATION, Workdir, digest

MONITOR_FILE = "monitor.safetensors"


def diagnose(experiment: Experiment, game: Game, policy: Policy, workdir: Workdir) -> None:
    evaluation = workdir.read(EVALUATION)
    if evaluation["policy_digest"] != policy.digest():
        raise DialacError(
            f"{workdir.path} holds the evaluation of another policy. Run `dialac evaluate` first."
        )
    verdicts = _algorithm1_verdicts(evaluation, experiment.diagnose.tolerance, workdir)
    rows = [
        {
            "condition": unit["condition"],
            "mode": unit["mode"],
            "strength": unit["strength"],
            "episode": i,
            **outcome,
        }
        for unit in evaluation["units"]
        for i, outcome in enumerate(verdicts[unit["trace"]])
    ]
    files.write_csv(workdir.path / "verdicts.csv", rows)
    trials, notes = [], []
    try:
        trials = (
            _monitor_trials(experiment, game, policy, workdir)
            if experiment.diagnose.monitor
            else []
        )
    except NothingToMonitor as error:
        say(note := f"There is no monitor: {error}")
        notes.append(note)
    content = {
        "settings": dataclasses.asdict(experiment.diagnose),
        "verdicts": verdicts,
        "trials": trials,
        "notes": notes,
    }
    workdir.write(DIAGNOSIS, {"evaluation": digest(evaluation), **content})


def _algorithm1_verdicts(
    evaluation: Json, tolerance: float, workdir: Workdir
) -> dict[str, list[Json]]:
    """μ and σ come from calibration episodes, which are never judged themselves."""
    stored = workdir.trace(CALIBRATION)
    whole = traces.series(stored)
    picked = traces.evenly_spaced(
        stored["steps"], evaluation["settings"]["offline_states"], whole.mask.shape[1]
    )
    spaced = stack_padded([Series(*(x[i, steps] for x in whole)) for i, steps in enumerate(picked)])
    verdicts = {}
    for unit in evaluation["units"]:
        clean = spaced if unit["mode"] == OFFLINE else whole
        episodes = zip(*traces.series(workdir.trace(unit["trace"])), strict=True)
        verdicts[unit["trace"]] = [
            algorithm1(omega[on], g[on], clean, tolerance)._asdict() for omega, g, on in episodes
        ]
    return verdicts


def _monitor_trials(
    experiment: Experiment, game: Game, policy: Policy, workdir: Workdir
) -> list[Json]:
    settings = dataclasses.replace(
        experiment.diagnose, max_steps=min(experiment.diagnose.max_steps, game.max_steps)
    )
    shared = {
        "policy": policy.digest(),
        "game": game.name,
        "seed": experiment.seed,
        "epsilon": experiment.evaluate.epsilon,
    }
    shared |= {
        name: getattr(settings, name)
        for name in ("false_alarm_rate", "calibration_episodes", "max_steps")
    }

    @functools.cache
    def calibrated() -> protocol.Protocol:
        with progress_bar(
            "monitor: calibration", settings.calibration_episodes * settings.max_steps
        ) as bar:
            play = {"epsilon": experiment.evaluate.epsilon, "progress": bar.update}
            made = protocol.Protocol(policy, settings, experiment.seed, play=play)
        save_monitor(made.monitors[protocol.OURS], workdir.path / MONITOR_FILE)
        return made

    def trial(label: str, inputs: Json, total: int, play: Callable[..., protocol.Trial]) -> Json:
        name = f"monitor-{label}"
        if not (workdir.holds(name, shared | inputs) and (workdir.path / MONITOR_FILE).exists()):
            workdir.outdate(DIAGNOSIS)
            made = calibrated()
            with progress_bar(f"monitor: {label}", total * settings.max_steps) as bar:
                workdir.make(
                    name, shared | inputs, lambda: made.scored(play(made, progress=bar.update))
                )
                bar.update(bar.total - bar.n)
        return {"trace": name, "label": label}

    def perturbed(c: Condition, made: protocol.Protocol, **options: Any) -> protocol.Trial:
        return made.perturbed_trial(
            c.made_for(policy, lambda: made.clean_states), share=c.play["share"], **options
        )

    trials = [
        trial(
            CLEAN,
            {"episodes": settings.clean_episodes},
            settings.clean_episodes,
            protocol.Protocol.clean_trial,
        )
    ]
    # A vector has no grey levels, so it is tried with the experiment's own conditions.
    listed = experiment.monitor_conditions if is_image(policy.obs_shape) else experiment.conditions
    for c in applicable(listed, policy)[0]:
        inputs = {
            "function": c.function,
            "settings": c.settings,
            "source": c.source_digest,
            "share": c.play["share"],
        }
        inputs |= {"episodes": settings.perturbed_episodes, "deadline": settings.deadline_steps}
        label = traces.Unit("", c.name, "", c.function, c.swept, c.strength).label
        trials.append(
            trial(label, inputs, settings.perturbed_episodes, functools.partial(perturbed, c))
        )
    return trials
