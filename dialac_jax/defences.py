"""The usual defences at an agent's input. Each takes an agent, and gives one."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from dialac_jax import shifts
from dialac_jax.agent.agent import Agent, AgentLike, as_agent
from dialac_jax.agent.pixels import GREY_LEVELS
from dialac_jax.errors import DialacError, check_range
from dialac_jax.keys import key_from_seed
from dialac_jax.perturbation import budget, nearest_valid


def bit_depth(q_fn: AgentLike, bits: int = 4) -> Agent:
    """Rounds each pixel to the nearest of 2**bits levels."""
    check_range("bits", bits, 1, 8, whole=True)
    agent, steps = as_agent(q_fn), 2**bits - 1
    if not agent.spec.is_pixels:
        raise DialacError("bit_depth needs an image from 0 to 1, and this observation is not one.")
    return _behind(lambda obs: jnp.round(obs * steps) / steps, agent, "bit_depth")


def median(q_fn: AgentLike, size: int = 3) -> Agent:
    """A `size` x `size` median of each frame."""
    return _behind_shift(shifts.blur(kind="median", size=size), as_agent(q_fn), "median")


def jpeg(q_fn: AgentLike, quality: int = 75) -> Agent:
    """JPEG's loss, as `dx.shifts.dct` has it."""
    return _behind_shift(shifts.dct(quality), as_agent(q_fn), "jpeg")


def smoothing(q_fn: AgentLike, sigma: float | None = None, draws: int = 1) -> Agent:
    """Randomised smoothing: the mean values over `draws` of Gaussian noise, new at each step.

    For an image the default `sigma` is 4/255.
    """
    check_range("sigma", sigma or 0, 0)
    check_range("draws", draws, 1, 10_000, whole=True)
    agent = as_agent(q_fn)
    deviation = budget("sigma", sigma, 4 / GREY_LEVELS, agent.spec)

    def apply(agent: Agent, obs: Array, key: Array) -> Array:
        def noisy(key: Array) -> Array:
            noise_key, own_key = jax.random.split(key)
            noise = deviation * jax.random.normal(noise_key, obs.shape, obs.dtype)
            return agent.with_key(own_key)(nearest_valid(agent, obs + noise))

        return jax.vmap(noisy)(jax.random.split(key, draws)).mean(0)

    return agent.replace(apply=apply, params=agent, stochastic=True, name=f"{agent.name}+smoothing")


BY_NAME: dict[str, Callable[[AgentLike], Agent]] = {
    defence.__name__: defence for defence in (bit_depth, median, jpeg, smoothing)
}


def _behind_shift(shift: shifts.Shift, agent: Agent, name: str) -> Agent:
    transform = functools.partial(shift.transform, key_from_seed(0), agent.spec)
    return _behind(lambda obs: nearest_valid(agent, transform(obs)), agent, name)


def _behind(transform: Callable[[Array], Array], agent: Agent, name: str) -> Agent:
    def apply(agent: Agent, obs: Array, *key: Array) -> Array:
        return (agent.with_key(*key) if key else agent)(transform(obs))

    return agent.replace(apply=apply, params=agent, name=f"{agent.name}+{name}")
