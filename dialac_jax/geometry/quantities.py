"""DIAL-AC's quantities at one state, for any differentiable Q function.

With a* the greedy action in ŝ, held fixed while differentiating:

    J(s, ŝ) = -log softmax(Q(s))[a*]
    Ω(s, ŝ) = Q(s, a*) - mean of Q(s, ·)
    G(s)    = ‖∇ₛ J(s, ŝ)‖₂ at s = ŝ
"""

import functools
import math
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

_MASK, _MASK_OVER_BEST = -1e6, 1e3
_LEAST_EXACT_G = 1e-30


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


def allowed(q: Array) -> Array:
    """False for an action that the agent masks, with -inf or with a number such as -1e8."""
    return ~(q <= jnp.minimum(_MASK, -_MASK_OVER_BEST * jnp.abs(q.max())))


def worst_action(q: Array) -> Array:
    """Of those allowed. The last of equals, as `argmax` gives the first."""
    return len(q) - 1 - jnp.argmin(jnp.where(allowed(q), q, jnp.inf)[::-1])


def log_odds(q: Array, action: Array) -> Array:
    """Against `action`, under the softmax. ∇J points the same way, but can underflow."""
    others = without(q, action) - q[action]
    # Where every other action is masked, -inf alone would give a gradient of NaN.
    return jax.nn.logsumexp(jnp.maximum(others, jnp.finfo(others.dtype).min))


def cross_entropy(q: Array, action: Array) -> Array:
    """J from Q-values, in a form whose gradient keeps its digits when the softmax saturates."""
    return jax.nn.softplus(log_odds(q, action))


def average_advantage(q: Array, action: Array) -> Array:
    """Ω from Q-values, over the allowed actions."""
    chex.assert_rank([q, action], [1, 0])
    return jnp.mean(q[action] - q, where=allowed(q))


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
        grad_norm=_grad_norm(log_odds(passed.preferences, action), l2_norm(gradient_of(log_odds))),
    )
    return probed, passed


def _grad_norm(odds: Array, slope: Array) -> Array:
    """G, from the log-odds and the norm of their gradient.

    Where the softmax saturates, G can be e⁻¹⁰⁰⁰, which no float holds. Values below 1e-30 are
    squeezed into the range that is left, in their own order, so that their ranks stay true.
    """
    log_g = jax.nn.log_sigmoid(odds) + jnp.log(jnp.where(slope > 0, slope, 1))
    depth = jnp.clip(math.log(_LEAST_EXACT_G) - log_g, 0, 1e7)
    is_tiny = (depth > 0) & (slope > 0)
    return jnp.where(is_tiny, _LEAST_EXACT_G / (1 + depth), jax.nn.sigmoid(odds) * slope)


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
