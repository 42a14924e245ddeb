"""The diagnose stage: Algorithm 1's verdict on each episode, and the monitor's trials."""

import dataclasses
import functools
from collections.abc import Callable

from dialac_jax import files
from dialac_jax.batching import stack_padded
from dialac_jax.detection import Series, algorithm1, protocol, save_monitor
from dialac_jax.detection.calibration import NothingToMonitor
from dialac_jax.errors import DialacError
from dialac_jax.files import Json
from dialac_jax.play.episode import Episode
from dialac_jax.play.subject import Subject
from dialac_jax.results import traces
from dialac_jax.results.workdir import DIAGNOSIS, EVALUATION, Workdir, digest
from dialac_jax.stages.conditions import CLEAN, OFFLINE, Condition, applicable
from dialac_jax.stages.config import Experiment
from dialac_jax.stages.evaluate.jobs import CALIBRATION
from dialac_jax.terminal import progress_bar, say

MONITOR_FILE = "monitor.safetensors"


def diagnose(experiment: Experiment, subject: Subject, workdir: Workdir) -> None:
    evaluation = workdir.read(EVALUATION)
    if evaluation["policy_digest"] != subject.digest:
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
            _monitor_trials(experiment, subject, workdir) if experiment.diagnose.monitor else []
        )
    except NothingToMonitor as error:
        notes.append(f"There is no monitor: {error}")
        say(notes[-1])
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


def _monitor_trials(experiment: Experiment, subject: Subject, workdir: Workdir) -> list[Json]:
    agent, env = subject.agent, subject.env
    settings = dataclasses.replace(
        experiment.diagnose, max_steps=min(experiment.diagnose.max_steps, env.max_steps)
    )
    shared = subject.identity | {"seed": experiment.seed, "epsilon": experiment.evaluate.epsilon}
    shared |= {
        name: getattr(settings, name)
        for name in ("false_alarm_rate", "calibration_episodes", "max_steps")
    }

    @functools.cache
    def calibrated() -> protocol.Protocol:
        total = settings.calibration_episodes * settings.max_steps
        with progress_bar("monitor: calibration", total) as bar:
            made = protocol.Protocol(
                agent,
                env,
                settings,
                experiment.seed,
                epsilon=shared["epsilon"],
                progress=bar.update,
            )
        ours = made.monitors[protocol.OURS].replace(policy_digest=subject.digest)
        save_monitor(ours, workdir.path / MONITOR_FILE)
        return made

    def trial(
        label: str, inputs: Json, listing: Callable[[protocol.Protocol], list[Episode]]
    ) -> Json:
        name = f"monitor-{label}"
        if not (workdir.holds(name, shared | inputs) and (workdir.path / MONITOR_FILE).exists()):
            workdir.outdate(DIAGNOSIS)
            made = calibrated()
            episodes = listing(made)
            with progress_bar(f"monitor: {label}", sum(e.max_steps or 0 for e in episodes)) as bar:
                workdir.make(
                    name, shared | inputs, lambda: made.scored(made.trial(episodes, bar.update))
                )
        return {"trace": name, "label": label}

    def perturbed(c: Condition, made: protocol.Protocol) -> list[Episode]:
        perturbation = c.made_for(agent, lambda: made.clean_states)
        return made.perturbed_episodes(perturbation, share=c.play["share"])

    trials = [trial(CLEAN, {"episodes": settings.clean_episodes}, protocol.Protocol.clean_episodes)]
    # Only pixels have grey levels. Anything else is tried with the experiment's own conditions.
    listed = experiment.monitor_conditions if agent.spec.is_pixels else experiment.conditions
    for c in applicable(listed, agent)[0]:
        inputs = {
            "function": c.function,
            "settings": c.settings,
            "source": c.source_digest,
            "share": c.play["share"],
            "episodes": settings.perturbed_episodes,
            "deadline": settings.deadline_steps,
        }
        label = traces.Unit("", c.name, "", c.function, c.swept, c.strength).label
        trials.append(trial(label, inputs, functools.partial(perturbed, c)))
    return trials
