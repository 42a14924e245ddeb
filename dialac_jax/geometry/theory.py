"""DIAL-AC's theory (its 3.3 to 3.7) as measurements, for any differentiable Q function."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from dialac_jax.geometry.quantities import average_advantage, gradients, greedy_action, l2_norm
from dialac_jax.qfunction import (
    QFunction,
    as_float,
    as_input,
    check_input,
    full_precision,
    preferences,
)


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


@full_precision
def proximity(q_fn: QFunction, obs: ArrayLike) -> Proximity:
    """Proposition 3.3 and Lemma 3.4 at one state. It takes a backward pass for each action."""
    s = as_input(q_fn, obs)
    q, slopes, of = q_fn(s), jax.jacrev(q_fn)(s).reshape(-1, s.size), gradients(q_fn, s)
    softmax, steepest = jax.nn.softmax(q), jax.vmap(l2_norm)(slopes).max()
    error = l2_norm(of.loss.ravel() - (softmax @ slopes - slopes[jnp.argmax(q)]))
    unevenness = jnp.abs(softmax - 1 / len(q)).sum()
    return Proximity(
        error / jnp.where(steepest > 0, steepest, 1),
        l2_norm(of.loss + of.advantage),
        unevenness * steepest,
        unevenness,
        l2_norm(of.advantage),
    )


@full_precision
def steepest_ascent(q_fn: QFunction, obs: ArrayLike, length: ArrayLike, steps: int = 8) -> Array:
    """‖∇Ω‖ at `steps` + 1 evenly spaced points of the steepest path up Ω(·, obs).

    By Theorem 3.5 it rises where Ω is strictly convex. The path has the given Euclidean `length`,
    and like the theorem's it is not held within the observation's bounds.
    """
    start, action = as_input(q_fn, obs), greedy_action(q_fn, obs)

    def climb(s: Array, _: None) -> tuple[Array, Array]:
        slope = jax.grad(lambda x: average_advantage(preferences(q_fn, x), action))(s)
        norm = l2_norm(slope)
        return s + length / steps * slope / jnp.where(norm > 0, norm, 1), norm

    return lax.scan(climb, start, length=steps + 1)[1]


@full_precision
def convexity_gap(q_fn: QFunction, states: ArrayLike, weights: ArrayLike) -> Array:
    """Σ wᵢ·Ω(sᵢ) - Ω(Σ wᵢ·sᵢ): never negative where Ω is convex, as Theorem 3.7 assumes.

    Args:
        states: k of them: the ends of a segment, or the corners of a simplex. Ω is that of the
            first one's greedy action, which the paper has them all share.
        weights: k numbers that sum to 1, or a row of them for each point to try.
    """
    check_input(q_fn, states, batched=True)
    corners, mixtures = as_float(states), jnp.atleast_2d(weights)
    points = jnp.concatenate([corners, jnp.tensordot(mixtures, corners, 1)])
    values = jax.vmap(lambda s: preferences(q_fn, s))(points)
    omega = jax.vmap(average_advantage, (0, None))(values, jnp.argmax(values[0]))
    gaps = mixtures @ omega[: len(corners)] - omega[len(corners) :]
    return gaps.reshape(jnp.shape(weights)[:-1])


def rescaled(q_fn: QFunction, factor: ArrayLike) -> QFunction:
    """The same policy with Q multiplied by `factor`, which changes only its softmax."""
    return lambda obs: preferences(q_fn, obs) * factor
