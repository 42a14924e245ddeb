"""DIAL-AC's quantities at one state, for any differentiable Q function.

With a* the greedy action in ŝ, held fixed while differentiating:

    J(s, ŝ) = -log softmax(Q(s))[a*]
    Ω(s, ŝ) = Q(s, a*) - mean of Q(s, ·)
    G(s)    = ‖∇ₛ J(s, ŝ)‖₂ at s = ŝ
"""

from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from dialac_jax.qfunction import (
    Activations,
    QFunction,
    as_input,
    compiled,
    forward,
    full_precision,
    preferences,
)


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


@full_precision
def greedy_action(q_fn: QFunction, obs: ArrayLike) -> Array:
    return jnp.argmax(q_fn(as_input(q_fn, obs)))


@full_precision
def loss(q_fn: QFunction, s: ArrayLike, s_hat: ArrayLike) -> Array:
    """J(s, ŝ): the cross-entropy between the greedy policy in ŝ and the softmax policy in s."""
    return cross_entropy(preferences(q_fn, as_input(q_fn, s)), greedy_action(q_fn, s_hat))


@full_precision
def advantage(q_fn: QFunction, s: ArrayLike, s_hat: ArrayLike) -> Array:
    """Ω(s, ŝ): how far, in s, the greedy action of ŝ leads the average action."""
    return average_advantage(preferences(q_fn, as_input(q_fn, s)), greedy_action(q_fn, s_hat))


@compiled
@full_precision
def gradients(q_fn: QFunction, obs: ArrayLike) -> Gradients:
    """∇J and ∇Ω at s = ŝ = obs. For an image they are on the 0 to 1 scale."""
    _, gradient_of = _linearised(q_fn, obs)
    return Gradients(gradient_of(cross_entropy), gradient_of(average_advantage))


@compiled
def probe(q_fn: QFunction, obs: ArrayLike) -> Probe:
    """Q, a*, J, Ω and G at one state, in one forward and one backward pass."""
    return probe_with_activations(q_fn, obs)[0]


@full_precision
def probe_with_activations(q_fn: QFunction, obs: ArrayLike) -> tuple[Probe, Activations]:
    passed, gradient_of = _linearised(q_fn, obs)
    action = jnp.argmax(passed.q)
    j, omega = (f(passed.preferences, action) for f in (cross_entropy, average_advantage))
    return Probe(passed.q, action, j, omega, l2_norm(gradient_of(cross_entropy))), passed


def _linearised(q_fn: QFunction, obs: ArrayLike) -> tuple[Activations, Callable[..., Array]]:
    """One forward pass, and the way back from any function of Q-values and the greedy action."""

    def run(s: Array) -> tuple[Array, Activations]:
        passed = forward(q_fn, s)
        return passed.preferences, passed

    values, pullback, passed = jax.vjp(run, as_input(q_fn, obs), has_aux=True)
    return passed, lambda f: pullback(jax.grad(f)(values, jnp.argmax(passed.q)))[0]
