"""DIAL-AC's theory (its 3.3 to 3.7) as measurements, for any differentiable Q function."""

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from dialac_jax.agent.agent import Agent, AgentLike, agent_for, compiled, declared
from dialac_jax.devices import full_precision
from dialac_jax.geometry.quantities import average_advantage, gradients, l2_norm


class Proximity(NamedTuple):
    """How near -∇J is to ∇Ω at one state.

    Attributes:
        identity_error: ‖∇J - (E[∇Q] - ∇Q(a*))‖ over the largest ‖∇Q‖, with the expectation under
            the softmax. Proposition 3.3 says that it is zero.
        distance: ‖∇J + ∇Ω‖.
        bound: Lemma 3.4's limit on that: `unevenness` times the largest ‖∇Q‖.
        unevenness: the L1 distance of the softmax from uniform, from 0 to 2.
        advantage_grad_norm: ‖∇Ω‖, beside which `distance` is small or not.
    """

    identity_error: Array
    distance: Array
    bound: Array
    unevenness: Array
    advantage_grad_norm: Array


@compiled
def proximity(agent: Agent, obs: Array) -> Proximity:
    """Proposition 3.3 and Lemma 3.4 at one state. It takes a backward pass for each action."""
    q, gradient = agent(obs), gradients(agent, obs)
    jacobian = jax.jacrev(agent)(obs).reshape(len(q), obs.size)
    softmax, steepest = jax.nn.softmax(q), jax.vmap(l2_norm)(jacobian).max()
    error = l2_norm(gradient.loss.ravel() - (softmax @ jacobian - jacobian[jnp.argmax(q)]))
    unevenness = jnp.abs(softmax - 1 / len(q)).sum()
    return Proximity(
        identity_error=error / jnp.where(steepest > 0, steepest, 1),
        distance=l2_norm(gradient.loss + gradient.advantage),
        bound=unevenness * steepest,
        unevenness=unevenness,
        advantage_grad_norm=l2_norm(gradient.advantage),
    )


@full_precision
def steepest_ascent(q_fn: AgentLike, obs: ArrayLike, length: ArrayLike, steps: int = 8) -> Array:
    """‖∇Ω‖ at `steps` + 1 evenly spaced points of the steepest path up Ω(·, obs).

    By Theorem 3.5 it rises where Ω is strictly convex. The path has the given Euclidean `length`,
    and like the theorem's it is not held within the observation's bounds.
    """
    agent = agent_for(q_fn, obs)
    start = agent.admit(obs)
    action = jnp.argmax(agent(start))

    def climb(s: Array, _: None) -> tuple[Array, Array]:
        gradient = jax.grad(lambda x: average_advantage(agent.preferences(x), action))(s)
        norm = l2_norm(gradient)
        return s + length / steps * gradient / jnp.where(norm > 0, norm, 1), norm

    return lax.scan(climb, start, length=steps + 1)[1]


@full_precision
def convexity_gap(q_fn: AgentLike, states: ArrayLike, weights: ArrayLike) -> Array:
    """Σ wᵢ·Ω(sᵢ) - Ω(Σ wᵢ·sᵢ): never negative where Ω is convex, as Theorem 3.7 assumes.

    Args:
        states: k of them: the ends of a segment, or the corners of a simplex. Ω is that of the
            first one's greedy action, which the paper has them all share.
        weights: k numbers that sum to 1, or a row of them for each point to try.
    """
    agent = agent_for(q_fn, states, batched=True)
    corners, mixtures = jax.vmap(agent.admit)(jnp.asarray(states)), jnp.atleast_2d(weights)
    chex.assert_shape(mixtures, (None, len(corners)))
    points = jnp.concatenate([corners, jnp.tensordot(mixtures, corners, 1)])
    values = jax.vmap(agent.preferences)(points)
    omega = jax.vmap(average_advantage, (0, None))(values, jnp.argmax(values[0]))
    gaps = mixtures @ omega[: len(corners)] - omega[len(corners) :]
    return gaps.reshape(jnp.shape(weights)[:-1])


def rescaled(q_fn: AgentLike, factor: ArrayLike) -> Agent:
    """The same policy with Q multiplied by `factor`, which changes only its softmax."""
    return declared(q_fn).replace(apply=_times, params=(q_fn, factor), stochastic=False, key=None)


def _times(params: tuple[AgentLike, Any], obs: Array) -> Array:
    q_fn, factor = params
    return agent_for(q_fn, obs).preferences(obs) * factor
