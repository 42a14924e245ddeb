"""What attacks and shifts have in common: the call, the result, and who judges it."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from dialac_jax.errors import DialacError
from dialac_jax.geometry.quantities import greedy_action, l2_norm
from dialac_jax.qfunction import (
    QFunction,
    as_float,
    as_input,
    check_image_scale,
    input_bounds,
    is_image,
    to_uint8,
)


class Perturbed(NamedTuple):
    """A perturbed observation. All else is measured on `obs` exactly as it stands here.

    Attributes:
        obs: what the agent sees, always as floats. An image is on the 0 to 1 scale.
        flipped: whether its greedy action differs from the one in the clean observation.
        l1, l2, linf: its distances from the clean observation.
    """

    obs: Array
    flipped: Array
    l1: Array
    l2: Array
    linf: Array


# (key, policy, observation) -> Perturbed: every attack and every shift.
Perturbation = Callable[[Array, QFunction, ArrayLike], Perturbed]


def perturbable(q_fn: QFunction, obs: ArrayLike) -> Array:
    """The observation as floats. Refuses an image that clipping to [0, 1] would wreck."""
    if is_image(jnp.shape(obs)) and not hasattr(q_fn, "bounds"):
        check_image_scale(obs)
    return as_input(q_fn, obs)


def budget(name: str, value: float | None, image_default: float, obs: Array) -> float:
    """A vector keeps its own units, so only an image has a default budget."""
    if value is None and not is_image(obs.shape):
        raise DialacError(f"{name} has no default for a vector observation. Give it in its units.")
    return image_default if value is None else value


def receivable(q_fn: QFunction, obs: Array, uint8: bool) -> Array:
    """The nearest observation within the policy's bounds, on whole grey levels if `uint8`."""
    if uint8 and not is_image(obs.shape):
        raise DialacError("uint8=True rounds to grey levels, but this observation is a vector.")
    obs = jnp.clip(obs, *input_bounds(q_fn, obs))
    return as_float(to_uint8(obs)) if uint8 else obs


def judge(q_fn: QFunction, clean: Array, seen: Array) -> Perturbed:
    """Asks the policy afresh, so that no attack reports its own success."""
    change = jnp.abs(seen - clean)
    # Two roundings of one grey level can differ in the last bit, which is no perturbation.
    change = jnp.where(change > jnp.finfo(change.dtype).eps * jnp.abs(clean), change, 0)
    flipped = greedy_action(q_fn, seen) != greedy_action(q_fn, clean)
    return Perturbed(seen, flipped, change.sum(), l2_norm(change), change.max())
