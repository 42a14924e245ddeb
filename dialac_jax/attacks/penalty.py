"""Carlini and Wagner's attack and the elastic-net attack: distance plus c times a penalty.

Both return the nearest flipping point that their descent meets, or else the clean observation.
Most of their cost is the search for c, which is made for each state alone, in one of two ways.

`bisecting` is the published one: a full descent for each value. `tracking` is one descent. A ReLU
network is locally linear, so the gradient at hand tells which c would balance the two terms at the
boundary; c follows that estimate, and the state stops when it no longer gets nearer.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dialac_jax.agent.agent import Agent
from dialac_jax.attacks.base import (
    Attack,
    Best,
    Search,
    Target,
    checked_dose,
    checked_temperature,
    objective_gradient,
    select,
)
from dialac_jax.attacks.boundary import nearest_boundary, onto_grey_levels, usable
from dialac_jax.attacks.descents import Descent, Iterate, Pace, fista, tanh_adam
from dialac_jax.errors import check_choice, check_range
from dialac_jax.geometry.quantities import cross_entropy, l2_norm

PENALTIES = {
    "margin": lambda target, q: jax.nn.relu(-target.surplus(q)),
    "loss": lambda target, q: -cross_entropy(q / target.scale, target.action),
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
    confidence: float = 0.0,
    temperature: float | None = None,
    uint8: bool = False,
) -> Attack:
    """The change of action with the least L2 distance, by Adam in tanh space.

    Args:
        steps: of one descent.
        learning_rate: at its start.
        initial_constant: the first value of c. With `early_stop` and no `temperature`, it is a
            multiple of the value that would balance the two terms in the clean state.
        searches: the values of c to try without `early_stop`.
        objective: "margin", as in the original attack, or "loss" for J, as DIAL-AC writes it.
            J has no corner at the boundary to track, so it always runs in full.
        early_stop: True tracks c in one descent. False runs all `searches` times `steps`.
        confidence: how far the new action must lead, in units of the temperature.
        temperature: the unit of Q. By default their spread in the clean state; the papers' is 1.
        uint8: whether to go on until the flip holds on whole grey levels.
    """
    check_range("learning_rate", learning_rate, 1e-9)
    descent, is_relative = tanh_adam(learning_rate), temperature is None
    attack = penalised(
        descent, steps, initial_constant, searches, objective, early_stop, uint8, is_relative
    )
    return _dosed(attack, confidence, temperature)


def elastic_net(
    *,
    steps: int = 1000,
    learning_rate: float = 0.01,
    initial_constant: float = 10.0,
    searches: int = 9,
    beta: float = 0.01,
    objective: str = "margin",
    early_stop: bool = True,
    confidence: float = 0.0,
    temperature: float | None = None,
    uint8: bool = False,
) -> Attack:
    """A change of action by few pixels, by FISTA with threshold `beta`. See `carlini_wagner`."""
    check_range("learning_rate", learning_rate, 1e-9)
    check_range("beta", beta, 0)
    descent = fista(learning_rate, beta, steps)
    attack = penalised(descent, steps, initial_constant, searches, objective, early_stop, uint8)
    return _dosed(attack, confidence, temperature)


def _dosed(attack: Attack, confidence: float, temperature: float | None) -> Attack:
    return dataclasses.replace(
        attack,
        confidence=checked_dose("confidence", confidence),
        temperature=checked_temperature(temperature),
    )


@functools.cache  # The same settings then give the same functions, which `jit` has compiled.
def penalised(
    descent: Descent,
    steps: int,
    constant: float,
    searches: int,
    objective: str,
    early_stop: bool,
    uint8: bool,
    is_relative: bool = False,
) -> Attack:
    check_range("steps", steps, 1, whole=True)
    check_range("initial_constant", constant, 1e-9)
    check_range("searches", searches, 1, whole=True)
    check_choice("objective", objective, PENALTIES)
    if early_stop and objective == "margin":
        attack = tracking(descent, steps, constant, is_relative)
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

    def init(key: Array, agent: Agent, target: Target) -> Any:
        bracket = Bracket(*jnp.array([constant, 0, jnp.inf], target.obs.dtype))
        return descent.init(agent, target.obs), bracket, jnp.array(False), jnp.array(0)

    def step(agent: Agent, target: Target, inner: Any, best: Best) -> Search:
        state, bracket, flipped, count = inner
        gradient, values = objective_gradient(
            agent, lambda q: bracket.constant * penalty(target, q), state.obs
        )
        flips = target.surplus(values) > 0
        best = _offer(best, descent, target, state.obs, flips)
        state = descent.update(agent, target.obs, state, gradient, Pace(count % steps))
        afresh = descent.init(agent, target.obs), bracket.after(flipped | flips), jnp.array(False)
        inner = select((count + 1) % steps == 0, afresh, (state, bracket, flipped | flips))
        return Search((*inner, count + 1), best, had_gradient=gradient.any())

    return Attack(init, step, scan_length=steps * searches)


class _WindowStart(NamedTuple):
    best_score: Array
    crossings: Array


class _Tracker(NamedTuple):
    rival: Array
    first_distance: Array
    constant: Array
    factor: Array
    flips: Array
    crossings: Array
    iteration: Array
    window_start: _WindowStart


def tracking(descent: Descent, steps: int, constant: float, is_relative: bool) -> Attack:
    """If `is_relative`, c starts at `constant` times the value that balances the clean state.

    Adam long remembers a first gradient that was far too large, and then barely moves.
    """

    def init(key: Array, agent: Agent, target: Target) -> tuple[Iterate, _Tracker]:
        dual_norm = (lambda g: jnp.abs(g).max()) if descent.l1_weight else l2_norm
        nearest, dtype = nearest_boundary(agent, target, dual_norm=dual_norm), target.obs.dtype
        needed = -target.surplus(target.q, nearest.rival)
        balancing = _balancing_constant(nearest.gradient, needed, jnp.array(constant), 0)
        is_usable = is_relative & jnp.isfinite(balancing) & (balancing > 0)
        tracker = _Tracker(
            rival=nearest.rival,
            first_distance=nearest.distance,
            constant=constant * jnp.where(is_usable, balancing, 1).astype(dtype),
            factor=jnp.array(1.1, dtype),
            flips=jnp.array(False),
            crossings=jnp.array(0),
            iteration=jnp.array(0),
            window_start=_WindowStart(jnp.array(-jnp.inf, dtype), jnp.array(0)),
        )
        return descent.init(agent, target.obs), tracker

    def step(agent: Agent, target: Target, inner: tuple[Iterate, _Tracker], best: Best) -> Search:
        state, t = inner
        change = state.obs - target.obs
        gradient, values = objective_gradient(
            agent, lambda q: target.surplus(q, t.rival), state.obs
        )
        flips = target.surplus(values) > 0
        best = _offer(best, descent, target, state.obs, flips)
        rate_share = 1 / (1 + t.crossings / _CROSSINGS_TO_HALVE_RATE)
        longest_step = _STEP_SHARE * jnp.maximum(t.first_distance, l2_norm(change))
        pace = Pace(t.iteration, rate_share, longest_step, _MOST_MOMENTUM)
        moved = descent.update(
            agent, target.obs, state, jnp.where(flips, 0, -t.constant) * gradient, pace
        )

        # What the margin must gain from the clean observation, if this linear piece held there.
        needed = jnp.sum(gradient * change) - target.surplus(values, t.rival)
        needed = jnp.maximum(needed, -0.1 * target.surplus(target.q, t.rival))
        estimate = _balancing_constant(
            usable(agent, state.obs, gradient), needed, t.constant, descent.l1_weight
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

        start, looks = t.window_start, t.iteration % _WINDOW == 0
        has_stalled = best.score <= start.best_score * (1 - _GAIN)
        settled = looks & (t.crossings >= start.crossings + 2) & has_stalled
        t = t._replace(window_start=select(looks, _WindowStart(best.score, t.crossings), start))
        has_no_direction = t.first_distance == jnp.inf
        done = settled | has_no_direction | (t.iteration >= steps)
        return Search((moved, t), best, done, ~has_no_direction)

    return Attack(init, step, _SCAN_LENGTH, stops_early=True)


def _balancing_constant(gradient: Array, needed: Array, constant: Array, l1_weight: float) -> Array:
    """The c at whose minimum a linear margin gains `needed`.

    There |δᵢ| = max(c·|gᵢ| - λ, 0) / 2. This solves Σ|gᵢ||δᵢ| = needed over the entries that the
    present c moves.
    """
    sizes = jnp.abs(gradient)
    if l1_weight:
        sizes = jnp.where(sizes >= jnp.minimum(l1_weight / constant, sizes.max()), sizes, 0)
        needed += l1_weight / 2 * sizes.sum()
    return 2 * needed / jnp.sum(sizes**2)


def _offer(best: Best, descent: Descent, target: Target, obs: Array, flips: Array) -> Best:
    return best.offer(obs, jnp.where(flips, -descent.size(obs - target.obs), -jnp.inf))
