"""What a stored trace holds. Arrays are (episodes,) or (episodes, steps), padded with zeros."""

import dataclasses
from typing import Any

import numpy as np

from dialac_jax.detection import Series

Named = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Games:
    """How episodes went. `Trace` explains the fields. Version 0.2 kept no steps of whole games."""

    steps: np.ndarray
    scores: np.ndarray
    capped: np.ndarray
    actions: np.ndarray | None = None
    rewards: np.ndarray | None = None
    life_lost: np.ndarray | None = None
    greedy: np.ndarray | None = None

    def scores_by(self, step: int) -> np.ndarray:
        return self._total_by(step, self.rewards)

    def lives_lost_by(self, step: int) -> np.ndarray:
        return self._total_by(step, self.life_lost)

    def _total_by(self, step: int, per_step: np.ndarray | None) -> np.ndarray:
        """All NaN if a limit ended any game before that step: the rest would be a biased sample."""
        if per_step is None or np.any(self.capped & (self.steps < step)):
            return np.full(len(self.steps), np.nan)
        return per_step[:, :step].sum(1, dtype=np.float64)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pair:
    """Ω and G at some states, and by their number the convexity gaps between such states."""

    advantage: np.ndarray
    grad_norm: np.ndarray
    gaps: Named = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Change:
    """What a perturbation did at each state: an `Effect`, and LPIPS where it was measured."""

    applied: np.ndarray
    flipped: np.ndarray
    l1: np.ndarray
    l2: np.ndarray
    linf: np.ndarray
    regret: np.ndarray | None = None
    status: np.ndarray | None = None
    lpips: np.ndarray | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Probed(Pair):
    """A `Probe` at each of an episode's `steps`, of what the agent saw."""

    steps: np.ndarray
    q: np.ndarray | None = None
    action: np.ndarray | None = None
    loss: np.ndarray | None = None
    effect: Change | None = None

    def series(self, control: Pair | None = None) -> Series:
        """Its own Ω and G, or a control's at the same steps."""
        pair = control or self
        mask = np.arange(pair.advantage.shape[1]) < self.steps[:, None]
        return Series(pair.advantage, pair.grad_norm, mask)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClosedLoop(Games, Probed):
    """`replayed` is an attack's control: its actions on clean frames."""

    replayed: Pair | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Offline(Probed):
    """`clean` is the same states unperturbed, and `noise` under noise of an attack's norm."""

    clean: Pair
    noise: Pair | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Examined(Probed):
    """Clean states under the controls, and fewer of them under the checks of `Proximity`.

    Attributes:
        slope_grad_norm: ‖∇Ω‖.
        rescaled: G, by the factor that Q was multiplied with.
        ascent: ‖∇Ω‖ along steepest ascent from each state.
        active_units: those of the last hidden layer that are not zero. Version 0.2 counted none.
    """

    untrained: Pair
    slope_grad_norm: np.ndarray
    rescaled: Named
    ascent: np.ndarray
    identity_error: np.ndarray
    distance: np.ndarray
    bound: np.ndarray
    unevenness: np.ndarray
    advantage_grad_norm: np.ndarray
    active_units: np.ndarray | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ranked(Games):
    """Play with `Values` at each step, for the audit."""

    best: np.ndarray
    second: np.ndarray
    worst: np.ndarray
    total: np.ndarray


@dataclasses.dataclass(frozen=True)
class Certified:
    shares: np.ndarray  # Of each episode's states, at each ε.


@dataclasses.dataclass(frozen=True)
class Example:
    """One channel of one state, before and after a perturbation."""

    example_clean: np.ndarray
    example_seen: np.ndarray


@dataclasses.dataclass(frozen=True)
class Shots:
    """`action` is the greedy one for what the agent saw. Version 0.2 kept no actions."""

    frame: np.ndarray
    saliency: np.ndarray
    advantage: np.ndarray
    grad_norm: np.ndarray
    action: np.ndarray | None = None
    played: np.ndarray | None = None


@dataclasses.dataclass(frozen=True)
class Film:
    """One episode from the step `start` on, where its two versions part ways.

    Attributes:
        unperturbed_action: the greedy one for the true frames of the perturbed game.
    """

    start: np.ndarray
    clean: Shots
    perturbed: Shots
    unperturbed_action: np.ndarray | None = None


def fields_of(record: type, source: Any) -> dict[str, Any]:
    """What `source` holds under the names of that record's fields."""
    return {field.name: getattr(source, field.name) for field in dataclasses.fields(record)}


def evenly_spaced(steps: np.ndarray, count: int, width: int) -> np.ndarray:
    """A mask of (episodes, width) that picks `count` steps of each episode, or all that it has."""
    mask = np.zeros((len(steps), width), bool)
    for row, length in zip(mask, steps, strict=True):
        row[np.arange(min(count, length)) * length // min(count, length)] = True
    return mask
