"""One mask, fitted on some states, that changes the action in others."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from dialac_jax.attacks.bounded import Ball
from dialac_jax.errors import DialacError, check_range
from dialac_jax.geometry.quantities import greedy_action, margin
from dialac_jax.perturbation import budget, perturbable, receivable
from dialac_jax.qfunction import QFunction, as_pytree, check_input, full_precision, preferences


def universal(
    key: Array,
    q_fn: QFunction,
    states: Any,
    epsilon: float | None = None,
    *,
    steps: int = 200,
    batch_size: int = 32,
    uint8: bool = False,
) -> Array:
    """Fits an additive mask by projected Adam. Apply it with `dx.shifts.mask`.

    Args:
        epsilon: the budget for each entry. For an image the default is 0.01.
        steps: each on `batch_size` states drawn at random.
        uint8: whether the mask holds whole grey levels only.
    """
    check_range("steps", steps, 1, whole=True)
    check_range("batch_size", batch_size, 1, whole=True)
    if not len(states):
        raise DialacError("There are no states to fit a mask on.")
    check_input(q_fn, states, batched=True)
    mask = jnp.zeros(states.shape[1:])
    radius = Ball.checked(budget("epsilon", epsilon, 0.01, mask), uint8).radius(mask)
    draws = np.asarray(jax.random.randint(key, (steps, batch_size), 0, len(states)))
    moments = optax.scale_by_adam().init(mask)
    for i, rows in enumerate(draws):
        rate = 0.25 * radius * (1 - i / steps)
        mask, moments = _step(as_pytree(q_fn), states[rows], mask, moments, rate, radius)
    return jnp.round(mask * 255) / 255 if uint8 else mask


@jax.jit
@full_precision
def _step(
    q_fn: QFunction, states: Array, mask: Array, moments: Any, rate: float, radius: float
) -> tuple[Array, Any]:
    def gain(mask: Array, obs: Array) -> Array:
        obs = perturbable(q_fn, obs)
        action = greedy_action(q_fn, obs)
        lead = margin(preferences(q_fn, receivable(q_fn, obs + mask, False)), action)
        # A state stops pulling once it is flipped by as much as it was ahead.
        return jnp.minimum(lead, -margin(preferences(q_fn, obs), action))

    gradient = jax.grad(lambda mask: jax.vmap(functools.partial(gain, mask))(states).mean())(mask)
    heading: Any
    heading, moments = optax.scale_by_adam().update(gradient, moments)
    return jnp.clip(mask + rate * heading, -radius, radius), moments
