"""Ways to move within a budget: along a gradient, to a random corner, or by one patch."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from dialac_jax.agent.agent import Agent
from dialac_jax.agent.pixels import GREY_LEVELS
from dialac_jax.attacks.base import unit
from dialac_jax.attacks.boundary import usable
from dialac_jax.attacks.bounded import Ball
from dialac_jax.geometry.quantities import l2_norm
from dialac_jax.perturbation import budget

_WIDEST_PATCH, _NARROWEST_PATCH = 0.6, 0.1  # As shares of each axis.


class Region(NamedTuple):
    """The valid observations within a ball around `clean`, under "linf" or "l2"."""

    agent: Agent
    clean: Array
    ball: Ball
    norm: str

    @property
    def radius(self) -> Any:
        return budget("epsilon", self.ball.epsilon, 1 / GREY_LEVELS, self.agent.spec, self.norm)

    @property
    def reach(self) -> Any:
        """How far every entry can move at once."""
        return self.radius / (math.sqrt(self.clean.size) if self.norm == "l2" else 1)

    def project(self, obs: Array) -> Array:
        if self.norm == "linf":
            return self.ball.project(self.agent, self.clean, obs)
        change = jnp.clip(obs, *self.agent.bounds) - self.clean
        return self.clean + change * jnp.minimum(1, unit(self.radius, l2_norm(change)))

    def steepest(self, obs: Array, gradient: Array) -> Array:
        """A step of the whole radius."""
        if self.norm == "linf":
            return self.radius * jnp.sign(gradient)
        heading = usable(self.agent, obs, gradient)
        return self.radius * unit(heading, l2_norm(heading))

    def linear_gain(self, gradient: Array) -> Array:
        """The most that a linear function with this gradient gains over the clean observation."""
        furthest = self.project(self.clean + self.steepest(self.clean, gradient))
        return jnp.sum(gradient * (furthest - self.clean))


def random_signs(seed: Array, shape: tuple[int, ...]) -> Array:
    """±1 from a hash of each index. On a CPU, JAX's own generator would cost a whole gradient."""
    bits = (lax.iota(jnp.uint32, math.prod(shape)) + seed) * jnp.uint32(0x9E3779B1)
    bits = (bits ^ (bits >> 15)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return jnp.where(bits >> 31, 1.0, -1.0).reshape(shape)


def with_patch(change: Array, reach: Any, progress: Array, key: Array) -> Array:
    """Sets a random box of entries to ±`reach`, as Square Attack does (Andriushchenko et al.).

    The box shrinks as `progress` goes from 0 to 1.
    """
    share = _WIDEST_PATCH * (_NARROWEST_PATCH / _WIDEST_PATCH) ** progress
    *places, side = jax.random.uniform(key, (change.ndim + 1,))
    inside = jnp.ones(change.shape, bool)
    for axis, (length, place) in enumerate(zip(change.shape, places, strict=True)):
        width = jnp.maximum(1, jnp.round(share * length))
        first = jnp.floor(place * (length - width + 1))
        index = lax.broadcasted_iota(first.dtype, change.shape, axis)
        inside &= (index >= first) & (index < first + width)
    return jnp.where(inside, jnp.where(side < 0.5, reach, -reach), change)
