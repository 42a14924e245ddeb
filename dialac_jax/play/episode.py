"""An episode as a value: its seed, its limit, what the agent sees and how it acts."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dialac_jax.errors import DialacError, check_choice, check_range
from dialac_jax.perturbation import Perturbation
from dialac_jax.play import seeds
from dialac_jax.play.threats import LARGEST_GAP, THREATS, WHOLE

RANKS = {"second": 1, "worst": -1}  # Among the actions, from the best down.
MOST_STEPS = 1_000_000
BY_POLICY = -1


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Episode:
    """One episode to play. It comes out the same whichever others are played beside it.

    Attributes:
        seed, purpose, index: pick the game and all its luck. The purposes "evaluation",
            "calibration", "training" and "validation" share no episode.
        max_steps: the limit in agent steps. None is a whole game.
        epsilon: the share of random actions. Without any, episodes would repeat each other.
        perturbation: an attack or a shift. The agent acts on what it returns.
        start_step: the first step that may be perturbed.
        share: the chance that a step from then on is perturbed.
        threat: "whole" may change the whole observation. "newest_frame" changes only that frame,
            which then stays in the stack. "largest_gap" takes the steps with the largest action
            gaps, and never more than `share` of those so far.
        background: applied at every step, after `perturbation`, as a sensor's noise would be.
        modify: "second" or "worst": the action to take instead of the best.
        modify_share: the chance of that at each step.
        replay: an action for each step, to play whatever the policy would do.
        known_actions: those that its first steps took when it was played before. They spare the
            network where nothing is measured or perturbed, and `greedy` is then False.
        keep_obs: whether to keep what the agent saw, or a mask of the steps to keep.
    """

    seed: int = 0
    purpose: str = "evaluation"
    index: int = 0
    max_steps: int | None = None
    epsilon: float = 0.01
    perturbation: Perturbation | None = None
    start_step: int = 0
    share: float = 1.0
    threat: str = WHOLE
    background: Perturbation | None = None
    modify: str = "second"
    modify_share: float = 0.0
    replay: np.ndarray | None = None
    known_actions: np.ndarray | None = None
    keep_obs: bool | np.ndarray = False

    def __post_init__(self) -> None:
        for name in ("seed", "index", "start_step"):
            check_range(name, getattr(self, name), 0, whole=True)
        for name in ("epsilon", "share", "modify_share"):
            check_range(name, getattr(self, name), 0, 1)
        if self.max_steps is not None:
            check_range("max_steps", self.max_steps, 1, MOST_STEPS, whole=True)
        check_choice("purpose", self.purpose, seeds.PURPOSES)
        check_choice("threat", self.threat, THREATS)
        check_choice("modify", self.modify, RANKS)

    @property
    def is_clean(self) -> bool:
        return self.perturbation is None and self.background is None


class Cues(NamedTuple):
    """What is settled beforehand for each step: arrays of (steps, episodes), or a part of them.

    Attributes:
        key_words: of the step's random key, along a last axis of two.
        fixed_action: a random or replayed one, or `BY_POLICY`.
        known_action: one of the episode's `known_actions`, or `BY_POLICY`.
        rank: of the action that the policy then chooses. 0 is the best.
        is_last: whether the limit ends the episode here.
    """

    key_words: Any
    fixed_action: Any
    known_action: Any
    rank: Any
    perturb: Any
    keep: Any
    is_last: Any


class Script:
    """Draws episodes' cues a block of steps at a time, so memory follows the steps played."""

    def __init__(self, episodes: Sequence[Episode], actions: int, whole_game_steps: int) -> None:
        streams = [seeds.stream(each.seed, each.purpose, each.index) for each in episodes]
        self.episodes = episodes
        self.emulator_seeds = [stream.emulator_seed for stream in streams]
        self.limits = np.array([each.max_steps or whole_game_steps for each in episodes])
        self._actions = actions
        self._rngs = [stream.rng for stream in streams]
        self._key_words = np.array([rng.integers(1 << 32) for rng in self._rngs], np.uint32)
        # A stream of their own, so that modifying actions changes no other draw.
        self._modifying = {
            i: self._rngs[i].spawn(1)[0] for i, each in enumerate(episodes) if each.modify_share
        }
        self._epsilon = np.array([each.epsilon for each in episodes])
        shares = np.array([each.share * (each.perturbation is not None) for each in episodes])
        is_timed = np.array([each.threat == LARGEST_GAP for each in episodes])
        # A timed attacker picks its steps as the game goes, so here all are open to it.
        self.timed_shares = np.where(is_timed, shares, np.nan)
        self._share = np.where(is_timed, shares > 0, shares)
        self._start = np.array([each.start_step for each in episodes])
        for episode, limit in zip(episodes, self.limits.tolist(), strict=True):
            _check_replay(episode.replay, limit, actions)
            _check_actions("known_actions", episode.known_actions, actions)

    def draw(self, first_step: int, count: int) -> Cues:
        """Blocks must be drawn in order. Their size changes nothing."""
        steps = np.arange(first_step, first_step + count)[:, None]
        explore, action, perturb = np.stack([rng.random((count, 3)) for rng in self._rngs]).T
        fixed = np.where(explore < self._epsilon, action * self._actions, BY_POLICY).astype(
            np.int32
        )
        known = np.full_like(fixed, BY_POLICY)
        rank, keep = np.zeros(fixed.shape, np.int32), np.zeros(fixed.shape, bool)
        for i, episode in enumerate(self.episodes):
            if i in self._modifying:
                is_modified = self._modifying[i].random(count) < episode.modify_share
                rank[:, i] = RANKS[episode.modify] * is_modified
            if episode.replay is not None:
                fixed[:, i] = _block(episode.replay, first_step, count)
            if episode.known_actions is not None:
                actions = episode.known_actions[first_step : first_step + count]
                known[: len(actions), i] = actions
            is_mask = np.ndim(episode.keep_obs) > 0
            keep[:, i] = (
                _block(episode.keep_obs, first_step, count) if is_mask else episode.keep_obs
            )
        return Cues(
            key_words=np.stack(np.broadcast_arrays(self._key_words, np.uint32(steps)), axis=-1),
            fixed_action=fixed,
            known_action=known,
            rank=rank,
            perturb=(perturb < self._share) & (steps >= self._start),
            keep=keep,
            is_last=steps + 1 >= self.limits,
        )


def _block(per_step: Any, first: int, count: int) -> np.ndarray:
    part = np.asarray(per_step[first : first + count])
    return np.pad(part, (0, count - len(part)))


def _check_replay(replay: np.ndarray | None, steps: int, actions: int) -> None:
    if replay is None:
        return
    if np.ndim(replay) != 1 or len(replay) < steps:
        raise DialacError(
            f"replay must hold an action for each of {steps} steps, not shape {np.shape(replay)}. "
            "Give the `steps` of its trace as max_steps."
        )
    _check_actions("replay", replay, actions)


def _check_actions(name: str, given: np.ndarray | None, actions: int) -> None:
    if given is None or not np.size(given):
        return
    if np.ndim(given) != 1:
        raise DialacError(f"{name} must hold one episode's actions, not shape {np.shape(given)}.")
    for action in (np.min(given), np.max(given)):
        check_range(f"An action in {name}", action.item(), 0, actions - 1, whole=True)
