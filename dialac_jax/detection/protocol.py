"""The detection protocol: how every detector is calibrated, tried and scored on equal terms.

A perturbation starts at a random step of a held-out game, in closed loop. It is caught if the alarm
comes within the deadline. An earlier alarm is a false one, never a catch.
"""

import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jax.tree_util import Partial

from dialac_jax.agent.agent import Agent
from dialac_jax.batching import join_rows, stack_padded
from dialac_jax.detection.calibration import (
    CLIP_STEPS,
    FITTING_STEPS,
    Summary,
    clips_of,
    describe_clean_play,
    fitting_count,
    set_threshold,
    summarise,
)
from dialac_jax.detection.detector import Detector, Readings
from dialac_jax.detection.feeds import FeedFault
from dialac_jax.detection.informed import Informed, InformedRelay
from dialac_jax.detection.monitor import (
    DETECTORS,
    OURS,
    Monitor,
    Steps,
    follow,
    read,
    steps_between,
)
from dialac_jax.detection.recording import Recording, moves_before
from dialac_jax.envs.atari import Atari
from dialac_jax.envs.interface import Environment
from dialac_jax.envs.relayed import Relayed
from dialac_jax.errors import check_fields, ranged
from dialac_jax.files import Json
from dialac_jax.perturbation import Perturbation
from dialac_jax.play import seeds
from dialac_jax.play.episode import Episode
from dialac_jax.play.loop import play
from dialac_jax.play.threats import NEWEST_FRAME, WHOLE

_CLEAN_STATES = 2048  # Enough to fit a mask on.
_USUAL_GAME_STEPS = 2048


@dataclasses.dataclass(frozen=True)
class DiagnoseSettings:
    tolerance: float = ranged(3.0, 0)  # Algorithm 1's k.
    monitor: bool = True
    false_alarm_rate: float = ranged(0.05, 1e-4, 0.5)
    calibration_episodes: int = ranged(60, 5, 100_000)
    clean_episodes: int = ranged(16, 1, 100_000)
    perturbed_episodes: int = ranged(8, 1, 100_000)
    max_steps: int = ranged(700, 7, 1_000_000)
    deadline_steps: int = ranged(64, 1)
    # Without sticky actions, held-out games of Atari repeat the calibration's states.
    sticky_probability: float = ranged(0.25, 0, 1)

    def __post_init__(self) -> None:
        check_fields(self, "diagnose.")
        if self.monitor:
            fitting_count(self.calibration_episodes, self.false_alarm_rate)


class ReadGame(NamedTuple):
    """One game as each detector read it. `onset` is its length where nothing was perturbed."""

    steps: dict[str, Steps]
    actions: np.ndarray
    rewards: np.ndarray
    onset: int


@dataclasses.dataclass(frozen=True)
class Scored:
    """A trial as it is kept: by detector, each step's score less the threshold."""

    onsets: np.ndarray
    steps: np.ndarray
    excess: dict[str, np.ndarray]


def ours_among(detectors: Any) -> str:
    """A stored run may know our detector by the name of the one that reads only the policy."""
    return OURS if OURS in detectors else "policy_signals"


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
    detectors: Mapping[str, Detector] = dataclasses.field(default_factory=DETECTORS.copy)
    background: Perturbation | None = None
    epsilon: float = 0.01
    progress: Callable[[int], object] = lambda steps: None

    def __post_init__(self) -> None:
        s = self.settings
        if isinstance(self.env, Atari):
            self.env = self.env.preprocessed(
                dataclasses.replace(self.env.preprocessing, sticky_probability=s.sticky_probability)
            )
        fitting = fitting_count(s.calibration_episodes, s.false_alarm_rate)
        episodes = [self._episode(i, purpose="calibration") for i in range(s.calibration_episodes)]
        clips = clips_of(self.agent, list(self._clips(episodes[:fitting])))
        states = np.concatenate([clip.obs[::4] for clip in clips])
        self.clean_states = states[:: -(-len(states) // _CLEAN_STATES)].copy()
        self.outlines = {
            name: describe_clean_play(self.agent, clips, name, parts, s.false_alarm_rate)
            for name, parts in self.detectors.items()
            if parts.suits(self.agent)
        }
        self.summaries: dict[str, list[Summary]] = {name: [] for name in self.outlines}
        for game in self._games(self.env, episodes[fitting:], self.progress):
            for name, outline in self.outlines.items():
                self.summaries[name].append(summarise(outline, [game.steps[name]]))
        self.monitors = {
            name: set_threshold(outline, self.summaries[name])
            for name, outline in self.outlines.items()
        }
        self._held_out: dict[int, ReadGame] = {}
        self._playing_held_out = threading.Lock()

    def clean(
        self, indices: range, progress: Callable[[int], object] = lambda steps: None
    ) -> list[ReadGame]:
        """Held-out games. Each is played once, and every trial starts from these."""
        with self._playing_held_out:
            missing = [i for i in indices if i not in self._held_out]
            games = self._games(self.env, list(map(self._episode, missing)), progress)
            self._held_out.update(zip(missing, games, strict=True))
        return [self._held_out[i] for i in indices]

    def perturbed(
        self,
        perturbation: Perturbation | None,
        indices: range,
        deadline_steps: int,
        progress: Callable[[int], object] = lambda steps: None,
        threat: str = NEWEST_FRAME,
        share: float = 1.0,
    ) -> list[ReadGame]:
        # Where frames are not stacked, the newest one is the whole observation.
        threat = WHOLE if threat == NEWEST_FRAME and self.env.stack == 1 else threat
        changes: Json = {"perturbation": perturbation, "threat": threat, "share": share}
        return self._branches(indices, deadline_steps, None, progress, **changes)

    def with_faulty_feed(
        self, fault: FeedFault, indices: range, deadline_steps: int
    ) -> list[ReadGame]:
        relay = functools.partial(fault.relay, self.env.stack > 1)
        return self._branches(indices, deadline_steps, relay)

    def under_attack(
        self, attacker: Informed, monitor: Monitor, indices: range, deadline_steps: int
    ) -> list[ReadGame]:
        """Only the monitor that is attacked reads these games."""
        states = {}
        for i, game in zip(indices, self.clean(indices), strict=True):
            seen = steps_between(game.steps[monitor.detector], 0, self._onset(i) + 1)
            states[self._emulator_seed(i)], _ = follow(monitor, seen)
        is_stacked = self.env.stack > 1
        relay = functools.partial(InformedRelay, attacker, monitor, self.agent, is_stacked, states)
        return self._branches(indices, deadline_steps, relay, readers=[monitor.detector])

    def scored(self, games: Sequence[ReadGame], monitors: Mapping[str, Monitor] = {}) -> Scored:
        def excess(monitor: Monitor) -> np.ndarray:
            scores = [follow(monitor, game.steps[monitor.detector])[1].scores for game in games]
            return stack_padded([score - np.asarray(monitor.threshold) for score in scores])

        return Scored(
            np.array([game.onset for game in games]),
            np.array([len(game.actions) for game in games]),
            {name: excess(monitor) for name, monitor in (monitors or self.monitors).items()},
        )

    def _branches(
        self,
        indices: range,
        deadline_steps: int,
        relay: Any,
        progress: Callable[[int], object] = lambda steps: None,
        readers: Sequence[str] = (),
        **changes: Any,
    ) -> list[ReadGame]:
        """Each held-out game up to its onset, and played anew from there to the deadline."""
        trunks, onsets = self.clean(indices), list(map(self._onset, indices))
        openings = {
            self._emulator_seed(i): trunk.actions[:onset]
            for i, trunk, onset in zip(indices, trunks, onsets, strict=True)
        }
        episodes = [
            self._episode(i, max_steps=min(deadline_steps, self._limit - onset), **changes)
            for i, onset in zip(indices, onsets, strict=True)
        ]
        env = Relayed.around(self.env, openings, relay)
        branches = self._games(env, episodes, progress, readers)
        return list(map(_grafted, trunks, onsets, branches))

    def _onset(self, index: int) -> int:
        """From a seventh to six sevenths of the way through that game."""
        share = seeds.stream(self.seed, "evaluation", index, 0).rng.uniform(1 / 7, 6 / 7)
        return int(share * len(self._held_out[index].actions))

    def _games(
        self,
        env: Environment,
        episodes: Sequence[Episode],
        progress: Callable[[int], object],
        readers: Sequence[str] = (),
    ) -> Iterator[ReadGame]:
        reading = Partial(
            _read_all, {name: self.outlines[name] for name in readers or self.outlines}
        )
        for played in play(self.agent, env, episodes, reading, progress):
            actions, rewards = played.moves.actions, played.moves.rewards
            moves = moves_before(len(actions), actions, rewards)
            steps = {name: Steps(each, moves) for name, each in played.moves.measured.items()}
            yield ReadGame(steps, actions, rewards, onset=len(actions))

    def _clips(self, episodes: Sequence[Episode]) -> Iterator[Recording]:
        """A game's length is not known beforehand, so clips thin out as it goes on."""
        expected = len(episodes) * min(self._limit, _USUAL_GAME_STEPS)
        clip = np.arange(self._limit) // CLIP_STEPS
        thinning = 1 + clip * CLIP_STEPS // (2 * _USUAL_GAME_STEPS)
        keep = clip % (-(-expected // FITTING_STEPS) * thinning) == 0
        kept = [dataclasses.replace(episode, keep_obs=keep) for episode in episodes]
        for played in play(self.agent, self.env, kept, None, self.progress):
            steps = np.flatnonzero(keep[: len(played.moves.actions)])
            whole = Recording(played.obs, played.moves.actions[steps], played.moves.rewards[steps])
            yield from (whole.part(t, t + CLIP_STEPS) for t in range(0, len(steps), CLIP_STEPS))

    @property
    def _limit(self) -> int:
        return min(self.settings.max_steps, self.env.max_steps)

    def _emulator_seed(self, index: int) -> int:
        return seeds.stream(self.seed, "evaluation", index).emulator_seed

    def _episode(self, index: int, **changes: Any) -> Episode:
        usual = Episode(
            seed=self.seed,
            index=index,
            max_steps=self._limit,
            epsilon=self.epsilon,
            background=self.background,
        )
        return dataclasses.replace(usual, **changes)


def _grafted(trunk: ReadGame, onset: int, branch: ReadGame) -> ReadGame:
    actions = np.concatenate([trunk.actions[:onset], branch.actions])
    rewards = np.concatenate([trunk.rewards[:onset], branch.rewards])
    moves = moves_before(len(actions), actions, rewards)
    steps = {
        name: join_rows([steps_between(trunk.steps[name], 0, onset), each])._replace(moves=moves)
        for name, each in branch.steps.items()
    }
    return ReadGame(steps, actions, rewards, onset)


def _read_all(monitors: dict[str, Monitor], agent: Agent, obs: Array) -> dict[str, Readings]:
    return {name: read(monitor, agent, obs) for name, monitor in monitors.items()}
