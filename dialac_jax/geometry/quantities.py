"""DIAL-AC's quantities at one state, for any differentiable Q function.

With a* the greedy action in ŝ, held fixed while differentiating:

    J(s, ŝ) = -log softmax(Q(s))[a*]
    Ω(s, ŝ) = Q(s, a*) - mean of Q(s, ·)
    G(s)    = ‖∇ₛ J(s, ŝ)‖₂ at s = ŝ
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from dialac_jax.agent.agent import Agent, AgentLike, agent_for, compiled
from dialac_jax.agent.layers import Activations

Quantity = Callable[[Array, Array], Array]  # Of the Q-values and an action.


class Probe(NamedTuple):
    """Q, a*, J, Ω and G at one state."""

    q: Array
    action: Array
    loss: Array
    advantage: Array
    grad_norm: Array


class Gradients(NamedTuple):
    """∇J and ∇Ω at s = ŝ, each shaped like the observation."""

    loss: Array
    advantage: Array


def without(q: Array, action: Array) -> Array:
    """The Q-values with one action masked by -inf. Zero would win when the others are negative."""
    chex.assert_rank([q, action], [1, 0])
    return jnp.where(jnp.arange(len(q)) == action, -jnp.inf, q)


def cross_entropy(q: Array, action: Array) -> Array:
    """J from Q-values, in a form whose gradient keeps its digits when the softmax saturates."""
    return jax.nn.softplus(jax.nn.logsumexp(without(q, action) - q[action]))


def average_advantage(q: Array, action: Array) -> Array:
    """Ω from Q-values."""
    chex.assert_rank([q, action], [1, 0])
    return jnp.mean(q[action] - q)


def margin(q: Array, action: Array) -> Array:
    """How far the best other action leads `action`. For the greedy one, minus the action gap."""
    return without(q, action).max() - q[action]


def l2_norm(x: Array) -> Array:
    """The Euclidean norm, with a gradient of zero instead of NaN at zero."""
    # XLA sums a flat array faster than an image, and would otherwise undo the flattening.
    squares = jnp.square(jax.lax.optimization_barrier(x.ravel())).sum()
    return jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))


def loss(q_fn: AgentLike, s: ArrayLike, s_hat: ArrayLike) -> Array:
    """J(s, ŝ): the cross-entropy between the greedy policy in ŝ and the softmax policy in s."""
    return _with_action_of(cross_entropy, _agent_for_both(q_fn, s, s_hat), s, s_hat)


def advantage(q_fn: AgentLike, s: ArrayLike, s_hat: ArrayLike) -> Array:
    """Ω(s, ŝ): how far, in s, the greedy action of ŝ leads the average action."""
    return _with_action_of(average_advantage, _agent_for_both(q_fn, s, s_hat), s, s_hat)


@compiled
def gradients(agent: Agent, obs: Array) -> Gradients:
    """∇J and ∇Ω at s = ŝ = obs. For an image they are on the 0 to 1 scale."""
    _, gradient_of = _linearised(agent, obs)
    return Gradients(gradient_of(cross_entropy), gradient_of(average_advantage))


@compiled
def probe(agent: Agent, obs: Array) -> Probe:
    """Q, a*, J, Ω and G at one state, in one forward and one backward pass."""
    probed, _ = probe_with_activations(agent, obs)
    return probed


def probe_with_activations(agent: Agent, obs: Array) -> tuple[Probe, Activations]:
    passed, gradient_of = _linearised(agent, obs)
    action = jnp.argmax(passed.q)
    probed = Probe(
        q=passed.q,
        action=action,
        loss=cross_entropy(passed.preferences, action),
        advantage=average_advantage(passed.preferences, action),
        grad_norm=l2_norm(gradient_of(cross_entropy)),
    )
    return probed, passed


def _linearised(agent: Agent, obs: Array) -> tuple[Activations, Callable[[Quantity], Array]]:
    """One forward pass, and the way back from any function of Q-values and the greedy action."""

    def run(s: Array) -> tuple[Array, Activations]:
        passed = agent.activations(s)
        return passed.preferences, passed

    values, pullback, passed = jax.vjp(run, obs, has_aux=True)

    def gradient_of(quantity: Quantity) -> Array:
        (gradient,) = pullback(jax.grad(quantity)(values, jnp.argmax(passed.q)))
        # A ReLU passes no gradient at NaN, and that zero would read as a measurement.
        return jnp.where(jnp.isnan(values).any(), jnp.nan, gradient)

    return passed, gradient_of


def _agent_for_both(q_fn: AgentLike, s: ArrayLike, s_hat: ArrayLike) -> Agent:
    return agent_for(agent_for(q_fn, s), s_hat)


@functools.partial(jax.jit, static_argnums=0)
def _with_action_of(quantity: Quantity, agent: Agent, s: ArrayLike, s_hat: ArrayLike) -> Array:
    return quantity(agent.preferences(agent.admit(s)), jnp.argmax(agent(agent.admit(s_hat))))
