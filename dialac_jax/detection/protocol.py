"""The detection protocol: how every detector is calibrated, tried and scored on equal terms.

A perturbation starts at a random step of a closed-loop episode. It is caught if the alarm comes
within the deadline. An earlier alarm is a false one, never a catch.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jax.tree_util import Partial

from dialac_jax.agent.agent import Agent
from dialac_jax.batching import map_states, stack_padded
from dialac_jax.detection.calibration import describe_clean_play, fitting_count, set_threshold
from dialac_jax.detection.detector import Readings
from dialac_jax.detection.monitor import DETECTORS, Monitor, follow, read
from dialac_jax.envs.atari import Atari
from dialac_jax.envs.interface import Environment
from dialac_jax.errors import check_fields, ranged
from dialac_jax.perturbation import Perturbation
from dialac_jax.play import seeds
from dialac_jax.play.episode import Episode
from dialac_jax.play.loop import play
from dialac_jax.play.spill import observations
from dialac_jax.play.trace import Trace, join

OURS = "policy_signals"
_STATE_EPISODES = 20  # Enough to fit a mask on.
_CLEAN, _PERTURBED = 0, 1 << 20  # First indices, so that the two sets share no episode.


@dataclasses.dataclass(frozen=True)
class DiagnoseSettings:
    tolerance: float = ranged(3.0, 0)  # Algorithm 1's k.
    monitor: bool = True
    false_alarm_rate: float = ranged(0.05, 1e-4, 0.5)
    calibration_episodes: int = ranged(60, 5, 100_000)
    clean_episodes: int = ranged(16, 1, 100_000)
    perturbed_episodes: int = ranged(8, 1, 100_000)
    max_steps: int = ranged(700, 7, 1_000_000)  # Onsets lie from a seventh to six sevenths of it.
    deadline_steps: int = ranged(64, 1)

    def __post_init__(self) -> None:
        check_fields(self, "diagnose.")
        if self.monitor:
            fitting_count(self.calibration_episodes, self.false_alarm_rate)


class Trial(NamedTuple):
    """Episodes as all detectors read them. `onsets` is past the end where nothing was perturbed."""

    readings: dict[str, list[Readings]]
    onsets: np.ndarray
    trace: Trace


@dataclasses.dataclass(frozen=True)
class Scored:
    """A trial as it is kept: by detector, each step's score less the threshold."""

    onsets: np.ndarray
    steps: np.ndarray
    excess: dict[str, np.ndarray]


@dataclasses.dataclass
class Protocol:
    """Calibrates on creation.

    Attributes:
        background: a perturbation that clean play carries too, such as sensor noise.
        epsilon: the share of random actions.
        progress: hears of the steps of calibration.
    """

    agent: Agent
    env: Environment
    settings: DiagnoseSettings
    seed: int = 0
    detectors: Sequence[str] = dataclasses.field(default_factory=lambda: tuple(DETECTORS))
    background: Perturbation | None = None
    epsilon: float = 0.01
    progress: Callable[[int], object] = lambda steps: None

    def __post_init__(self) -> None:
        s = self.settings
        fitting = fitting_count(s.calibration_episodes, s.false_alarm_rate)
        clean = [self._episode(i, purpose="calibration") for i in range(s.calibration_episodes)]
        kept = [dataclasses.replace(episode, keep_obs=True) for episode in clean[:fitting]]
        episodes = observations(self.agent, self.env, kept)
        self.progress(fitting * s.max_steps)
        self.clean_states = np.concatenate([e[::8].copy() for e in episodes[:_STATE_EPISODES]])
        outlines = {
            name: describe_clean_play(self.agent, episodes, name, s.max_steps, s.false_alarm_rate)
            for name in self.detectors
            if DETECTORS[name].suits(self.agent)
        }
        self._read = Partial(_read_all, outlines)
        first = [map_states(self._read, self.agent, episode, batch_size=8) for episode in episodes]
        rest = self.trial(clean[fitting:], self.progress)
        self.monitors = {
            name: set_threshold(
                outline, [readings[name] for readings in first] + rest.readings[name]
            )
            for name, outline in outlines.items()
        }
        # Atari keeps the protocol's onsets. Other tasks can end long before them.
        usual_steps = int(np.median(rest.trace.steps))
        self._span = s.max_steps if isinstance(self.env, Atari) else usual_steps

    def trial(
        self, episodes: Sequence[Episode], progress: Callable[[int], object] = lambda steps: None
    ) -> Trial:
        played = list(play(self.agent, self.env, episodes, self._read, progress))
        trace = join(played)
        readings = {name: [each.moves.measured[name] for each in played] for name in trace.measured}
        is_perturbed = [episode.perturbation is not None for episode in episodes]
        onsets = np.where(is_perturbed, [episode.start_step for episode in episodes], trace.steps)
        return Trial(readings, onsets, trace)

    def clean_episodes(self, count: int | None = None) -> list[Episode]:
        return [self._episode(_CLEAN + i) for i in range(count or self.settings.clean_episodes)]

    def perturbed_episodes(
        self,
        perturbation: Perturbation,
        count: int | None = None,
        deadline_steps: int | None = None,
        purpose: str = "evaluation",
        **changes: Any,
    ) -> list[Episode]:
        """Each stops at its deadline. `changes` are to the fields of every `Episode`."""
        s, rng = self.settings, seeds.stream(self.seed, purpose).rng
        earliest, latest = self._span // 7, self._span * 6 // 7
        onsets = rng.integers(earliest, latest, count or s.perturbed_episodes, endpoint=True)
        changes |= {"perturbation": perturbation, "purpose": purpose}
        episodes, deadline = [], deadline_steps or s.deadline_steps
        for i, onset in enumerate(onsets.tolist()):
            timing = {"start_step": onset, "max_steps": min(onset + deadline, s.max_steps)}
            episodes.append(self._episode(_PERTURBED + i, **timing | changes))
        return episodes

    def scored(self, trial: Trial) -> Scored:
        def excess(monitor: Monitor) -> np.ndarray:
            scores = [follow(monitor, each)[1] for each in trial.readings[monitor.detector]]
            return stack_padded([np.asarray(score - monitor.threshold) for score in scores])

        excesses = {name: excess(monitor) for name, monitor in self.monitors.items()}
        return Scored(trial.onsets, trial.trace.steps, excesses)

    def _episode(self, index: int, **changes: Any) -> Episode:
        usual = Episode(
            seed=self.seed,
            index=index,
            max_steps=self.settings.max_steps,
            epsilon=self.epsilon,
            background=self.background,
        )
        return dataclasses.replace(usual, **changes)


def _read_all(monitors: dict[str, Monitor], agent: Agent, obs: Array) -> dict[str, Readings]:
    return {name: read(monitor, agent, obs) for name, monitor in monitors.items()}
