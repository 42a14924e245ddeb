"""Steps straight to the decision boundary, which is flat near any point of a ReLU network."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from dialac_jax.agent.agent import Agent
from dialac_jax.agent.pixels import GREY_LEVELS
from dialac_jax.attacks.base import (
    Attack,
    Best,
    Search,
    Target,
    as_found,
    finite,
    objective_gradient,
    select,
    unit,
)
from dialac_jax.errors import check_range
from dialac_jax.geometry.quantities import l2_norm, without
from dialac_jax.perturbation import nearest_valid

CANDIDATES = 10

_REFINING_STEPS = 1
_PULL = 0.4
_PATIENCE = 12
_ROUNDING_ATTEMPTS = 40
_BISECTIONS = 12


class Boundary(NamedTuple):
    """The border with one rival action, linearised at the clean observation."""

    distance: Array
    rival: Array
    gradient: Array


def usable(agent: Agent, obs: Array, gradient: Array) -> Array:
    """The gradient without the entries that would push `obs` out of bounds."""
    low, high = agent.bounds
    return jnp.where(jnp.where(gradient < 0, obs <= low, obs >= high), 0, gradient)


def nearest_boundary(
    agent: Agent,
    target: Target,
    candidates: int = CANDIDATES,
    dual_norm: Callable[[Array], Array] = l2_norm,
) -> Boundary:
    """The runner-up is often not the nearest action, so this costs one gradient a candidate."""
    values, pullback = jax.vjp(agent.preferences, target.obs)
    _, rivals = lax.top_k(without(target.q, target.action), min(candidates, len(values) - 1))

    def nearer(nearest: Boundary, rival: Array) -> tuple[Boundary, None]:
        lead, weights = jax.value_and_grad(target.surplus)(values, rival)
        gradient = usable(agent, target.obs, finite(pullback(weights)[0]))
        found = Boundary(-lead / dual_norm(gradient), rival, gradient)
        return select(found.distance < nearest.distance, found, nearest), None

    nothing = Boundary(jnp.array(jnp.inf, values.dtype), rivals[0], jnp.zeros_like(target.obs))
    return lax.scan(nearer, nothing, rivals)[0]


class _Walk(NamedTuple):
    obs: Array
    rival: Array
    iteration: Array


def minimal_l2(
    *, steps: int = 50, candidates: int = CANDIDATES, tolerance: float = 0.01, uint8: bool = False
) -> Attack:
    """The quickest way to the nearest change of action: DeepFool's steps, within the bounds.

    It picks the nearest boundary once, and then needs one gradient a step. A state that it cannot
    flip comes back unchanged.

    Args:
        steps: the most that a state may take. Most need about three.
        candidates: how many of the next-best actions to consider.
        tolerance: it stops once it is past the boundary by at most this share of its distance.
        uint8: whether to go on until the flip holds on whole grey levels.
    """
    check_range("steps", steps, 1, whole=True)
    check_range("candidates", candidates, 1, whole=True)
    check_range("tolerance", tolerance, 1e-4, 1)

    def init(key: Array, agent: Agent, target: Target) -> _Walk:
        nearest = nearest_boundary(agent, target, candidates)
        length = jnp.where(nearest.distance < jnp.inf, nearest.distance, 0) * (1 + tolerance / 2)
        heading = unit(nearest.gradient, l2_norm(nearest.gradient))
        return _Walk(
            nearest_valid(agent, target.obs + length * heading), nearest.rival, jnp.array(1)
        )

    def step(agent: Agent, target: Target, walk: _Walk, best: Best) -> Search:
        gradient, values = objective_gradient(
            agent, lambda q: target.surplus(q, walk.rival), walk.obs
        )
        surplus, change = target.surplus(values), walk.obs - target.obs
        distance, heading = l2_norm(change), usable(agent, walk.obs, gradient)
        norm, refining = l2_norm(heading), walk.iteration <= _REFINING_STEPS
        best = best.offer(walk.obs, jnp.where(surplus > 0, -distance, -jnp.inf))
        found = best.score > -jnp.inf
        settled = ~refining & (surplus > 0) & (surplus <= tolerance * distance * norm)
        done = (
            settled
            | (distance == 0)
            | (walk.iteration >= jnp.where(found, min(_PATIENCE, steps), steps))
        )

        # Pulling back towards the clean observation first sheds the detours of earlier steps, and
        # leaves a region without gradient. Aiming past the boundary allows for its bends.
        pull = _PULL * (refining | (norm == 0))
        lead = jnp.where(surplus > 0, surplus, target.surplus(values, walk.rival))
        lead -= pull * jnp.sum(gradient * change)
        beyond = distance * tolerance / 2 * jnp.maximum(1, walk.iteration - _REFINING_STEPS)
        length = jnp.clip(unit(-lead, norm), -distance, distance) + beyond
        obs = nearest_valid(agent, walk.obs - pull * change + length * unit(heading, norm))
        return Search(_Walk(obs, walk.rival, walk.iteration + 1), best, done, norm > 0)

    return Attack(init, step, 1, stops_early=True, finish=onto_grey_levels if uint8 else as_found)


class _Rounding(NamedTuple):
    obs: Array
    attempts: Array
    flips: Array


def onto_grey_levels(agent: Agent, target: Target, found: Array) -> Array:
    """Turns a minimal perturbation into one on whole grey levels that still flips the action.

    Rounding alone erases it, since its entries are far below half a level. So each attempt pushes
    along the gradient at the rounded point, just until enough entries round the other way.
    """

    def attempt(last: _Rounding) -> _Rounding:
        obs = last.obs
        seen = nearest_valid(agent, obs, uint8=True)
        gradient, values = objective_gradient(agent, lambda q: target.surplus(q, rival), seen)
        flips, heading = target.surplus(values) > 0, usable(agent, obs, gradient)
        heading = unit(heading, jnp.abs(heading).max()) / GREY_LEVELS
        needed = -target.surplus(values, rival) * (1.05 + 0.1 * last.attempts)

        def halve(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
            too_short, enough = bracket
            middle = jnp.sqrt(too_short * enough)
            gain = jnp.sum(
                gradient * (nearest_valid(agent, obs + middle * heading, uint8=True) - seen)
            )
            return select(gain >= needed, (too_short, middle), (middle, enough))

        _, length = lax.fori_loop(0, _BISECTIONS, halve, tuple(jnp.array([1e-3, 32], obs.dtype)))
        pushed = nearest_valid(agent, obs + length * heading)
        return _Rounding(jnp.where(flips, seen, pushed), last.attempts + 1, flips)

    rival = jnp.argmax(agent.preferences(found))
    last = lax.while_loop(
        lambda last: (rival != target.action) & ~last.flips & (last.attempts < _ROUNDING_ATTEMPTS),
        attempt,
        _Rounding(found, jnp.array(0), jnp.array(False)),
    )
    return jnp.where(last.flips, last.obs, nearest_valid(agent, target.obs, uint8=True))
