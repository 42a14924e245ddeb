"""Carlini and Wagner's attack and the elastic-net attack: distance plus c times a penalty.

Both return the nearest flipping point that their descent meets, or else the clean observation.
Most of their cost is the search for c, which is made for each state alone, in one of two ways.

`bisecting` is the published one: a full descent for each value. `tracking` is one descent. A ReLU
network is locally linear, so the gradient at hand tells which c would balance the two terms at the
boundary; c follows that estimate, and the state stops when it no longer gets nearer.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dialac_jax.attacks.base import Attack, Best, Search, Target, select, slope
from dialac_jax.attacks.boundary import nearest_boundary, onto_grey_levels, usable
from dialac_jax.attacks.descents import Descent, Pace, fista, tanh_adam
from dialac_jax.errors import check_choice, check_range
from dialac_jax.geometry.quantities import cross_entropy, l2_norm
from dialac_jax.qfunction import QFunction

PENALTIES = {
    "margin": lambda target, q: jax.nn.relu(-target.surplus(q)),
    "loss": lambda target, q: -cross_entropy(q, target.action),
}

_SCAN_LENGTH = 20
_WINDOW = 40  # A state stops after this many steps near the boundary that gain under _GAIN.
_GAIN = 0.005
_FLIPPING_SHARE = 0.25  # Of steps. The factor on the estimate of c grows while there are fewer.
_FACTOR_RATE = 0.02
_CONSTANT_RATE = 0.2
_CROSSINGS_TO_HALVE_RATE = 6
_STEP_SHARE = 0.25  # Of the distance. Adam's first steps would overshoot into a far worse basin.
_MOST_MOMENTUM = 0.7  # More makes FISTA swing across the boundary instead of settling on it.


def carlini_wagner(
    *,
    steps: int = 1000,
    learning_rate: float = 0.01,
    initial_constant: float = 10.0,
    searches: int = 9,
    objective: str = "margin",
    early_stop: bool = True,
    uint8: bool = False,
) -> Attack:
    """The change of action with the least L2 distance, by Adam in tanh space.

    Args:
        steps: of one descent.
        learning_rate: at its start.
        initial_constant: the first value of c.
        searches: the values of c to try without `early_stop`.
        objective: "margin", as in the original attack, or "loss" for J, as DIAL-AC writes it.
            J has no corner at the boundary to track, so it always runs in full.
        early_stop: True tracks c in one descent. False runs all `searches` times `steps`.
        uint8: whether to go on until the flip holds on whole grey levels.
    """
    check_range("learning_rate", learning_rate, 1e-9)
    descent = tanh_adam(learning_rate)
    return penalised(descent, steps, initial_constant, searches, objective, early_stop, uint8)


def elastic_net(
    *,
    steps: int = 1000,
    learning_rate: float = 0.01,
    initial_constant: float = 10.0,
    searches: int = 9,
    beta: float = 0.01,
    objective: str = "margin",
    early_stop: bool = True,
    uint8: bool = False,
) -> Attack:
    """A change of action by few pixels, by FISTA with threshold `beta`. See `carlini_wagner`."""
    check_range("learning_rate", learning_rate, 1e-9)
    check_range("beta", beta, 0)
    descent = fista(learning_rate, beta, steps)
    return penalised(descent, steps, initial_constant, searches, objective, early_stop, uint8)


def penalised(
    descent: Descent,
    steps: int,
    constant: float,
    searches: int,
    objective: str,
    early_stop: bool,
    uint8: bool,
) -> Attack:
    check_range("steps", steps, 1, whole=True)
    check_range("initial_constant", constant, 1e-9)
    check_range("searches", searches, 1, whole=True)
    check_choice("objective", objective, PENALTIES)
    if early_stop and objective == "margin":
        attack = tracking(descent, steps, constant)
    else:
        attack = bisecting(descent, steps, constant, searches, objective)
    return dataclasses.replace(attack, finish=onto_grey_levels) if uint8 else attack


class Bracket(NamedTuple):
    """The published search: c grows tenfold until a descent flips the action, then bisects."""

    constant: Array
    too_low: Array
    high_enough: Array

    def after(self, flipped: Array) -> "Bracket":
        low = jnp.where(flipped, self.too_low, self.constant)
        high = jnp.where(flipped, self.constant, self.high_enough)
        return Bracket(jnp.where(high < jnp.inf, (low + high) / 2, 10 * self.constant), low, high)


def bisecting(
    descent: Descent, steps: int, constant: float, searches: int, objective: str
) -> Attack:
    penalty = PENALTIES[objective]

    def init(key: Array, q_fn: QFunction, target: Target) -> Any:
        bracket = Bracket(*jnp.array([constant, 0, jnp.inf]))
        return descent.init(q_fn, target.obs), bracket, jnp.array(False), jnp.array(0)

    def step(q_fn: QFunction, target: Target, inner: Any, best: Best) -> Search:
        state, bracket, flipped, count = inner
        gradient, values = slope(q_fn, lambda q: bracket.constant * penalty(target, q), state[0])
        flips = target.surplus(values) > 0
        best = _offer(best, descent, target, state[0], flips)
        state = descent.update(q_fn, target.obs, state, gradient, Pace(count % steps))
        afresh = descent.init(q_fn, target.obs), bracket.after(flipped | flips), jnp.array(False)
        inner = select((count + 1) % steps == 0, afresh, (state, bracket, flipped | flips))
        return Search((*inner, count + 1), best)

    return Attack(init, step, scan_length=steps * searches)


class _Tracker(NamedTuple):
    rival: Array
    first_distance: Array
    constant: Array
    factor: Array
    flips: Array
    crossings: Array
    iteration: Array
    window_start: tuple[Array, Array]  # The best score and the crossings then.


def tracking(descent: Descent, steps: int, constant: float) -> Attack:
    def init(key: Array, q_fn: QFunction, target: Target) -> tuple[Any, _Tracker]:
        dual_norm = (lambda g: jnp.abs(g).max()) if descent.l1_weight else l2_norm
        distance, rival, _ = nearest_boundary(q_fn, target, dual_norm=dual_norm)
        c, factor, no_score = jnp.array([constant, 1.1, -jnp.inf], target.obs.dtype)
        zero = jnp.array(0)
        tracker = _Tracker(
            rival, distance, c, factor, jnp.array(False), zero, zero, (no_score, zero)
        )
        return descent.init(q_fn, target.obs), tracker

    def step(q_fn: QFunction, target: Target, inner: tuple[Any, _Tracker], best: Best) -> Search:
        state, t = inner
        change = state[0] - target.obs
        gradient, values = slope(q_fn, lambda q: target.surplus(q, t.rival), state[0])
        flips = target.surplus(values) > 0
        best = _offer(best, descent, target, state[0], flips)
        rate_share = 1 / (1 + t.crossings / _CROSSINGS_TO_HALVE_RATE)
        longest_step = _STEP_SHARE * jnp.maximum(t.first_distance, l2_norm(change))
        pace = Pace(t.iteration, rate_share, longest_step, _MOST_MOMENTUM)
        moved = descent.update(
            q_fn, target.obs, state, jnp.where(flips, 0, -t.constant) * gradient, pace
        )

        # What the margin must gain from the clean observation, if this linear piece held there.
        needed = jnp.sum(gradient * change) - target.surplus(values, t.rival)
        needed = jnp.maximum(needed, -0.1 * target.surplus(target.q, t.rival))
        estimate = _balancing_constant(
            usable(q_fn, state[0], gradient), needed, t.constant, descent.l1_weight
        )
        factor = jnp.maximum(1, t.factor * jnp.exp(_FACTOR_RATE * (_FLIPPING_SHARE - flips)))
        ratio = jnp.where(
            jnp.isfinite(estimate), jnp.clip(factor * estimate / t.constant, 0.01, 100), 1
        )
        t = t._replace(
            constant=t.constant * ratio**_CONSTANT_RATE,
            factor=factor,
            flips=flips,
            crossings=t.crossings + (flips != t.flips),
            iteration=t.iteration + 1,
        )

        (score, crossings), looks = t.window_start, t.iteration % _WINDOW == 0
        settled = looks & (t.crossings >= crossings + 2) & (best.score <= score * (1 - _GAIN))
        t = t._replace(window_start=select(looks, (best.score, t.crossings), t.window_start))
        has_no_direction = t.first_distance == jnp.inf
        return Search((moved, t), best, settled | has_no_direction | (t.iteration >= steps))

    return Attack(init, step, _SCAN_LENGTH, stops_early=True)


def _balancing_constant(gradient: Array, needed: Array, constant: Array, l1_weight: float) -> Array:
    """The c at whose minimum a linear margin gains `needed`.

    There |δᵢ| = max(c·|gᵢ| - λ, 0) / 2. This solves Σ|gᵢ||δᵢ| = needed over the entries that the
    present c moves.
    """
    slopes = jnp.abs(gradient)
    if l1_weight:
        slopes = jnp.where(slopes >= jnp.minimum(l1_weight / constant, slopes.max()), slopes, 0)
        needed += l1_weight / 2 * slopes.sum()
    return 2 * needed / jnp.sum(slopes**2)


def _offer(best: Best, descent: Descent, target: Target, obs: Array, flips: Array) -> Best:
    return best.offer(obs, jnp.where(flips, -descent.size(obs - target.obs), -jnp.inf))
