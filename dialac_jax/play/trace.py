"""What comes of play: one episode, and several padded to one length."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dialac_jax.batching import stack_padded
from dialac_jax.perturbation import Perturbed
from dialac_jax.play.episode import Episode


class Effect(NamedTuple):
    """What a perturbation did at each step: zero where it was not `applied`."""

    applied: Any
    flipped: Any
    l1: Any
    l2: Any
    linf: Any
    regret: Any
    status: Any


def effect_of(applied: Any, perturbed: Perturbed) -> Effect:
    return Effect(applied, **{name: getattr(perturbed, name) for name in Effect._fields[1:]})


class Moves(NamedTuple):
    """One step of many episodes, or all the steps of one. `Trace` explains the fields."""

    actions: Any
    rewards: Any
    life_lost: Any
    greedy: Any
    measured: Any
    effect: Effect


class Played(NamedTuple):
    episode: Episode
    moves: Moves
    capped: bool
    obs: np.ndarray


class Trace(NamedTuple):
    """Episodes of play. Per-step arrays are (episodes, longest), with zeros past each `steps`.

    Attributes:
        scores: the game points of each episode.
        steps: its length.
        capped: whether a step limit ended it, rather than the game.
        actions: the action played, which is a random one with probability ε.
        rewards: the points that followed it.
        life_lost: whether the game then reported a lost life.
        greedy: whether the action was the greedy one.
        measured: what `measure` returned for the observation that the agent saw: a `Probe`.
        effect: None without a perturbation.
        obs: with `keep_obs`, one (steps, *observation shape) array for each episode. It holds the
            emulator's own values, or floats under a perturbation.
    """

    scores: np.ndarray
    steps: np.ndarray
    capped: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    life_lost: np.ndarray
    greedy: np.ndarray
    measured: Any
    effect: Effect | None
    obs: list[np.ndarray] | None

    @property
    def mask(self) -> np.ndarray:
        """True at the steps that were played."""
        return np.arange(self.actions.shape[1]) < self.steps[:, None]


def join(played: Sequence[Played]) -> Trace:
    moves = stack_padded([each.moves for each in played])
    is_perturbed = any(each.episode.perturbation is not None for each in played)
    keeps_obs = any(np.any(each.episode.keep_obs) for each in played)
    return Trace(
        scores=moves.rewards.sum(1, dtype=np.float64),
        steps=np.array([len(each.moves.actions) for each in played]),
        capped=np.array([each.capped for each in played]),
        actions=moves.actions,
        rewards=moves.rewards,
        life_lost=moves.life_lost,
        greedy=moves.greedy,
        measured=moves.measured,
        effect=moves.effect if is_perturbed else None,
        obs=[each.obs for each in played] if keeps_obs else None,
    )
