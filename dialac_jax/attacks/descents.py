"""Two ways to minimise c·penalty + ‖δ‖₂² + λ‖δ‖₁, where δ is the change to the observation."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from dialac_jax.agent.agent import Agent
from dialac_jax.geometry.quantities import l2_norm
from dialac_jax.perturbation import nearest_valid

# tanh spans a box this much wider than the bounds, so that a black pixel has a slope to move on.
_STRETCH = 1.01
_WIDEST_BOX = 1e6


class Pace(NamedTuple):
    """How boldly to take one step. The defaults leave a descent as it was published."""

    iteration: Array
    rate_share: ArrayLike = 1.0
    longest_step: ArrayLike = np.inf
    most_momentum: float = 1.0


class Iterate(NamedTuple):
    """The point to evaluate next, and whatever else the optimizer remembers."""

    obs: Array
    memory: Any


class Descent(NamedTuple):
    init: Callable[[Agent, Array], Iterate]
    update: Callable[[Agent, Array, Iterate, Array, Pace], Iterate]
    size: Callable[[Array], Array]  # Of δ: what "nearest" means.
    l1_weight: float = 0.0  # λ


class _TanhRange(NamedTuple):
    centre: Any
    half_width: Any


def _tanh_range(agent: Agent) -> _TanhRange | None:
    """None where the bounds are too wide, and w is the observation itself."""
    low, high = (np.asarray(edge, np.float64) for edge in agent.bounds)
    if np.all((high > low) & (high - low < _WIDEST_BOX)):
        return _TanhRange(np.float32((high + low) / 2), np.float32((high - low) / 2 * _STRETCH))
    return None


@functools.cache
def tanh_adam(learning_rate: float) -> Descent:
    """Carlini and Wagner's: Adam on w, where the observation is tanh(w) scaled to its bounds."""
    adam = optax.adam(learning_rate)

    def init(agent: Agent, clean: Array) -> Iterate:
        obs, box = nearest_valid(agent, clean), _tanh_range(agent)
        w = jnp.arctanh((obs - box.centre) / box.half_width) if box else obs
        return Iterate(obs, (w, adam.init(w)))

    def update(agent: Agent, clean: Array, last: Iterate, gradient: Array, pace: Pace) -> Iterate:
        w, moments = last.memory
        box = _tanh_range(agent)
        # The derivative of the observation in w.
        stretch = box.half_width - (last.obs - box.centre) ** 2 / box.half_width if box else 1.0
        change: Any
        change, moments = adam.update((gradient + 2 * (last.obs - clean)) * stretch, moments)
        w += change * pace.rate_share * jnp.fmin(1, pace.longest_step / l2_norm(change * stretch))
        if box:
            w = jnp.clip(w, -np.arctanh(1 / _STRETCH).item(), np.arctanh(1 / _STRETCH).item())
        obs = box.centre + box.half_width * jnp.tanh(w) if box else w
        return Iterate(nearest_valid(agent, obs), (w, moments))

    return Descent(init, update, l2_norm)


@functools.cache
def fista(learning_rate: float, beta: float, steps: int) -> Descent:
    """The elastic-net attack's: a gradient step, shrinkage towards the clean value, extrapolation.

    As in its authors' code, the threshold is β itself and not the rate times β, so λ = β / rate.
    The nearest point is the one with the least ‖δ‖₂² + λ‖δ‖₁: their "EN" rule, but with the weight
    that the descent really uses in place of β. They judge the shrunk point with a second forward
    pass. We judge the extrapolated one, whose Q-values the gradient has already paid for, and
    keep it within the bounds.
    """

    def update(agent: Agent, clean: Array, last: Iterate, gradient: Array, pace: Pace) -> Iterate:
        ahead, previous = last.obs, last.memory
        rate = (
            learning_rate * pace.rate_share * jnp.sqrt(jnp.maximum(1 - pace.iteration / steps, 0))
        )
        change = ahead - clean - rate * (gradient + 2 * (ahead - clean))
        threshold = beta * jnp.asarray(pace.rate_share)
        shrunk = nearest_valid(agent, clean + (change - jnp.clip(change, -threshold, threshold)))
        momentum = jnp.minimum(pace.iteration / (pace.iteration + 3), pace.most_momentum)
        return Iterate(nearest_valid(agent, shrunk + momentum * (shrunk - previous)), shrunk)

    def size(change: Array) -> Array:
        return jnp.sum(change**2 + beta / learning_rate * jnp.abs(change))

    return Descent(lambda agent, clean: Iterate(clean, clean), update, size, beta / learning_rate)
