"""Two ways to minimise c·penalty + ‖δ‖₂² + λ‖δ‖₁, where δ is the change to the observation."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from dialac_jax.geometry.quantities import l2_norm
from dialac_jax.perturbation import receivable
from dialac_jax.qfunction import QFunction, input_bounds

# tanh spans a box this much wider than the bounds, so that a black pixel has a slope to move on.
_STRETCH = 1.01
_WIDEST_BOX = 1e6


class Pace(NamedTuple):
    """How boldly to take one step. The defaults leave a descent as it was published."""

    iteration: Array
    rate_share: ArrayLike = 1.0
    longest_step: ArrayLike = np.inf
    most_momentum: float = 1.0


class Descent(NamedTuple):
    """`init` and `update` give the point to evaluate next, and the optimizer's own state."""

    init: Callable[[QFunction, Array], tuple[Array, Any]]
    update: Callable[[QFunction, Array, tuple[Array, Any], Array, Pace], tuple[Array, Any]]
    size: Callable[[Array], Array]  # Of δ: what "nearest" means.
    l1_weight: float = 0.0  # λ


def tanh_adam(learning_rate: float) -> Descent:
    """Carlini and Wagner's: Adam on w, where the observation is tanh(w) scaled to its bounds."""
    adam = optax.adam(learning_rate)

    def box(q_fn: QFunction, clean: Array) -> tuple[Any, Any] | None:
        """Centre and half-width, or None where w is the observation itself."""
        low, high = (np.asarray(edge, np.float64) for edge in input_bounds(q_fn, clean))
        if np.all((high > low) & (high - low < _WIDEST_BOX)):
            return np.float32((high + low) / 2), np.float32((high - low) / 2 * _STRETCH)
        return None

    def init(q_fn: QFunction, clean: Array) -> tuple[Array, Any]:
        w = obs = receivable(q_fn, clean, False)
        if frame := box(q_fn, clean):
            w = jnp.arctanh((obs - frame[0]) / frame[1])
        return obs, (w, adam.init(w))

    def update(
        q_fn: QFunction, clean: Array, state: tuple[Array, Any], gradient: Array, pace: Pace
    ) -> tuple[Array, Any]:
        (obs, (w, moments)), frame = state, box(q_fn, clean)
        stretch = frame[1] - (obs - frame[0]) ** 2 / frame[1] if frame else 1.0  # d obs / d w
        change: Any
        change, moments = adam.update((gradient + 2 * (obs - clean)) * stretch, moments)
        w += change * pace.rate_share * jnp.fmin(1, pace.longest_step / l2_norm(change * stretch))
        if frame:
            w = jnp.clip(w, -np.arctanh(1 / _STRETCH).item(), np.arctanh(1 / _STRETCH).item())
        return receivable(q_fn, frame[0] + frame[1] * jnp.tanh(w) if frame else w, False), (
            w,
            moments,
        )

    return Descent(init, update, l2_norm)


def fista(learning_rate: float, beta: float, steps: int) -> Descent:
    """The elastic-net attack's: a gradient step, shrinkage towards the clean value, extrapolation.

    As in its authors' code, the threshold is β itself and not the rate times β, so λ = β / rate.
    The nearest point is the one with the least ‖δ‖₂² + λ‖δ‖₁: their "EN" rule, but with the weight
    that the descent really uses in place of β. They judge the shrunk point with a second forward
    pass. We judge the extrapolated one, whose Q-values the gradient has already paid for, and
    keep it within the bounds.
    """

    def update(
        q_fn: QFunction, clean: Array, state: tuple[Array, Any], gradient: Array, pace: Pace
    ) -> tuple[Array, Any]:
        ahead, previous = state
        rate = (
            learning_rate * pace.rate_share * jnp.sqrt(jnp.maximum(1 - pace.iteration / steps, 0))
        )
        change = ahead - clean - rate * (gradient + 2 * (ahead - clean))
        threshold = beta * jnp.asarray(pace.rate_share)
        shrunk = receivable(q_fn, clean + (change - jnp.clip(change, -threshold, threshold)), False)
        momentum = jnp.minimum(pace.iteration / (pace.iteration + 3), pace.most_momentum)
        return receivable(q_fn, shrunk + momentum * (shrunk - previous), False), shrunk

    def size(change: Array) -> Array:
        return jnp.sum(change**2 + beta / learning_rate * jnp.abs(change))

    return Descent(lambda q_fn, clean: (clean, clean), update, size, beta / learning_rate)
