"""One mask, fitted on some states, that changes the action in others."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from dialac_jax.agent.agent import Agent, AgentLike, agent_for
from dialac_jax.agent.pixels import GREY_LEVELS
from dialac_jax.attacks.base import Target, finite
from dialac_jax.attacks.bounded import Ball
from dialac_jax.devices import full_precision
from dialac_jax.errors import DialacError, check_range
from dialac_jax.geometry.quantities import margin
from dialac_jax.perturbation import budget, nearest_valid

DEFAULT_EPSILON = 0.01


def universal(
    key: Array,
    q_fn: AgentLike,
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
    agent = agent_for(q_fn, states, batched=True, bounded=True)
    mask = jnp.zeros(agent.spec.shape, agent.dtype)
    radius = Ball.checked(budget("epsilon", epsilon, DEFAULT_EPSILON, agent.spec), uint8).radius(
        agent
    )
    draws = np.asarray(jax.random.randint(key, (steps, batch_size), 0, len(states)))
    moments = optax.scale_by_adam().init(mask)
    for i, rows in enumerate(draws):
        rate = 0.25 * radius * (1 - i / steps)
        mask, moments = _step(agent, states[rows], mask, moments, rate, radius)
    return jnp.round(mask * GREY_LEVELS) / GREY_LEVELS if uint8 else mask


@jax.jit
@full_precision
def _step(
    agent: Agent, states: Array, mask: Array, moments: Any, rate: ArrayLike, radius: Any
) -> tuple[Array, Any]:
    def gain(mask: Array, obs: Array) -> Array:
        obs = agent.admit(obs)
        action = jnp.argmax(agent(obs))
        lead = margin(agent.preferences(nearest_valid(agent, obs + mask)), action)
        # A state stops pulling once it is flipped by as much as it was ahead.
        return jnp.minimum(lead, -margin(agent.preferences(obs), action))

    gradient = jax.grad(lambda mask: jax.vmap(functools.partial(gain, mask))(states).mean())(mask)
    scale = jax.vmap(lambda obs: Target.at(agent, obs).scale)(states).mean()
    heading: Any
    heading, moments = optax.scale_by_adam().update(finite(gradient) / scale, moments)
    return jnp.clip(mask + rate * heading, -radius, radius), moments
