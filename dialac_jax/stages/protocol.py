"""The detection protocol: how every detector is calibrated, tried and scored on equal terms.

A perturbation starts at a random step of a closed-loop episode. It is caught if the alarm comes
within the deadline. An earlier alarm is a false one, never a catch.
"""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from dialac_jax.batching import map_states, stack_padded
from dialac_jax.detection.calibration import describe_clean_play, fitting_count, set_threshold
from dialac_jax.detection.detector import Readings
from dialac_jax.detection.monitor import DETECTORS, Monitor, follow, read
from dialac_jax.files import Json
from dialac_jax.perturbation import Perturbation
from dialac_jax.play import seeds
from dialac_jax.play.rollout import Trace, rollout
from dialac_jax.policy.policy import Policy
from dialac_jax.qfunction import QFunction, is_image
from dialac_jax.stages.config import DiagnoseSettings
from dialac_jax.stages.spill import observations
from dialac_jax.stages.workdir import Arrays

OURS = "policy_signals"
_STATE_EPISODES = 20  # Enough to fit a mask on.
_CLEAN, _PERTURBED = 0, 1 << 20  # First indices, so that the two sets share no episode.


class Trial(NamedTuple):
    """Episodes as all detectors read them. `onsets` is past the end where nothing was perturbed."""

    readings: dict[str, list[Readings]]
    onsets: np.ndarray
    trace: Trace


@dataclasses.dataclass
class Protocol:
    """Calibrates on creation.

    Attributes:
        background: a perturbation that clean play carries too, such as sensor noise.
        play: further options for every rollout.
    """

    policy: Policy
    settings: DiagnoseSettings
    seed: int = 0
    detectors: Sequence[str] = tuple(DETECTORS)
    background: Perturbation | None = None
    play: Json = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        s = self.settings
        fitting = fitting_count(s.calibration_episodes, s.false_alarm_rate)
        everything = np.ones((fitting, s.max_steps), bool)
        episodes = observations(self.policy, everything, **self._options(purpose="calibration"))
        self.clean_states = np.concatenate([e[::8].copy() for e in episodes[:_STATE_EPISODES]])
        usable = {
            "mahalanobis": len(self.policy.params) > 1,
            "pixels": is_image(self.policy.obs_shape),
        }
        outlines = {
            name: describe_clean_play(self.policy, episodes, name, s.max_steps, s.false_alarm_rate)
            for name in self.detectors
            if usable.get(name, True)
        }
        self._read = functools.partial(_read_all, outlines)
        first = [map_states(self._read, self.policy, episode, batch_size=8) for episode in episodes]
        rest = self.trial(
            s.calibration_episodes - fitting, purpose="calibration", first_episode=fitting
        )
        self.monitors = {
            name: set_threshold(
                outline, [readings[name] for readings in first] + rest.readings[name]
            )
            for name, outline in outlines.items()
        }
        # Atari keeps the protocol's onsets. Other tasks can end long before them.
        self._span = (
            s.max_steps if is_image(self.policy.obs_shape) else int(np.median(rest.trace.steps))
        )

    def trial(self, episodes: int, **options: Any) -> Trial:
        trace = rollout(
            self.policy, episodes=episodes, measure=self._read, **self._options(**options)
        )
        played = [operator.itemgetter((i, slice(steps))) for i, steps in enumerate(trace.steps)]
        readings = {
            name: [jax.tree.map(cut, measured) for cut in played]
            for name, measured in trace.measured.items()
        }
        return Trial(
            readings, np.broadcast_to(options.get("start_step", trace.steps), episodes), trace
        )

    def clean_trial(self, **options: Any) -> Trial:
        return self.trial(self.settings.clean_episodes, first_episode=_CLEAN, **options)

    def perturbed_trial(
        self,
        perturbation: Perturbation,
        episodes: int | None = None,
        purpose: str = "evaluation",
        **options: Any,
    ) -> Trial:
        """Each episode stops at its deadline."""
        count, rng = (
            episodes or self.settings.perturbed_episodes,
            seeds.stream(self.seed, purpose).rng,
        )
        onsets = rng.integers(self._span // 7, self._span * 6 // 7, count, endpoint=True)
        limits = np.minimum(onsets + self.settings.deadline_steps, self.settings.max_steps)
        options = {"max_steps": limits, "start_step": onsets, "first_episode": _PERTURBED} | options
        return self.trial(count, perturbation=perturbation, purpose=purpose, **options)

    def scored(self, trial: Trial) -> Arrays:
        """Each detector's score at each step, as its excess over the threshold, and the onsets."""
        arrays = {"onsets": trial.onsets, "steps": trial.trace.steps}
        for name, monitor in self.monitors.items():
            scores = [
                follow(monitor, readings)[1] - monitor.threshold
                for readings in trial.readings[name]
            ]
            arrays[f"excess/{name}"] = stack_padded(scores)
        return arrays

    def _options(self, **options: Any) -> Json:
        defaults: Json = {
            "max_steps": self.settings.max_steps,
            "seed": self.seed,
            "background": self.background,
        }
        return defaults | self.play | options


def _read_all(monitors: dict[str, Monitor], q_fn: QFunction, obs: Array) -> dict[str, Readings]:
    return {name: read(monitor, q_fn, obs) for name, monitor in monitors.items()}


def detector_names(arrays: Arrays) -> list[str]:
    return [name for name in DETECTORS if f"excess/{name}" in arrays]


def alarm_steps(arrays: Arrays, detector: str) -> np.ndarray:
    """The first step of each episode that is over the threshold, or -1."""
    over = arrays[f"excess/{detector}"] > 0
    return np.where(over.any(1), over.argmax(1), -1)


def detection_scores(perturbed: Arrays, clean: Arrays, detector: str, deadline: int) -> Json:
    """Counts only episodes that lived to their onset.

    AUROC sets the peak score after the onset against clean episodes' peaks over the same steps.
    """
    onsets, alarms = perturbed["onsets"], alarm_steps(perturbed, detector)
    reached = perturbed["steps"] > onsets
    delays = (alarms - onsets)[reached & (alarms >= onsets) & (alarms < onsets + deadline)]
    wins = []
    for i in np.flatnonzero(reached):
        window = slice(onsets[i], min(onsets[i] + deadline, perturbed["steps"][i]))
        rivals = clean[f"excess/{detector}"][clean["steps"] >= window.stop, window]
        if rivals.size:
            wins += list(
                (1 + np.sign(perturbed[f"excess/{detector}"][i, window].max() - rivals.max(1))) / 2
            )
    return {
        "episodes": int(reached.sum()),
        "caught": len(delays),
        "early_alarms": int(np.sum(reached & (alarms >= 0) & (alarms < onsets))),
        "delays": delays.tolist(),
        "auroc": float(np.mean(wins)) if wins else None,
    }
