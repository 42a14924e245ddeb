"""What the mathematics asks of a policy: a function from one observation to Q-values.

Any differentiable function serves. Ours also has `bounds` and `activations`, which the helpers here
use where they exist.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from dialac_jax.errors import DialacError

QFunction = Callable[[Array], Array]
F = TypeVar("F", bound=Callable[..., Any])

GREY_LEVELS = 255
# XLA turns a division by 255 into this product, so using it everywhere gives the same last bit.
_GREY_LEVEL = np.float32(1) / GREY_LEVELS


def is_image(shape: tuple[int, ...]) -> bool:
    return len(shape) >= 2


def as_float(obs: ArrayLike) -> Array:
    """uint8 means 0 to 255 and becomes 0 to 1. Anything else keeps its values."""
    obs = jnp.asarray(obs)
    if obs.dtype == jnp.uint8:
        return obs.astype(jnp.float32) * _GREY_LEVEL
    return obs if jnp.issubdtype(obs.dtype, jnp.floating) else obs.astype(jnp.float32)


def host_floats(obs: np.ndarray) -> np.ndarray:
    """`as_float` as a new NumPy array, for shapes that are not worth compiling for."""
    return obs * _GREY_LEVEL if obs.dtype == np.uint8 else obs.astype(np.float32)


def to_uint8(obs: Array) -> Array:
    """Rounds an image on the 0 to 1 scale to the nearest whole grey levels."""
    return jnp.round(jnp.clip(obs, 0, 1) * GREY_LEVELS).astype(jnp.uint8)


def check_image_scale(images: Any) -> None:
    """Refuses host images on the wrong scale. Arrays on a device are taken on trust."""
    if not isinstance(images, np.ndarray) or images.dtype == np.uint8 or not images.size:
        return
    low, high = images.min(), images.max()
    if not 0 <= low <= high <= 1:
        raise DialacError(
            f"Images must be uint8 (0 to 255) or float (0 to 1), but these are {images.dtype} "
            f"from {low:g} to {high:g}."
        )


def check_input(q_fn: QFunction, obs: Any, *, batched: bool = False) -> None:
    """A `Policy` checks the shape and scale of its input. A bare function takes anything."""
    if hasattr(q_fn, "check_input"):
        q_fn.check_input(obs, batched=batched)


def as_input(q_fn: QFunction, obs: ArrayLike) -> Array:
    check_input(q_fn, obs)
    return as_float(obs)


def input_bounds(q_fn: QFunction, obs: Array) -> tuple[ArrayLike, ArrayLike]:
    """The function's own `bounds`. Without them an image lies in [0, 1] and a vector is free."""
    return getattr(q_fn, "bounds", (0.0, 1.0) if is_image(obs.shape) else (-np.inf, np.inf))


class Activations(NamedTuple):
    """One forward pass. Convolutions' outputs are (height, width, channels).

    `preferences` are the Q-values up to a term that all actions share, which J, Ω and every margin
    ignore. Differentiating them skips a dueling network's value stream. That saves work, and a
    state whose advantage stream is dead gets a gradient of exactly zero instead of rounding noise.
    """

    q: Array
    preferences: Array
    first: Array | None = None  # The first convolution, before its ReLU.
    hidden: tuple[Array, ...] = ()  # After each ReLU, up to the advantage stream's last.


def forward(q_fn: QFunction, obs: Array) -> Activations:
    if hasattr(q_fn, "activations"):
        return q_fn.activations(obs)
    return Activations(q := q_fn(obs), q)


def preferences(q_fn: QFunction, obs: Array) -> Array:
    return forward(q_fn, obs).preferences


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Leafless:
    """A bare function as a pytree, still with its `bounds` or `layers`."""

    function: QFunction

    def __call__(self, obs: Array) -> Array:
        return self.function(obs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.function, name)


def as_pytree(q_fn: QFunction) -> QFunction:
    """Lets a bare function be an argument of a jitted one, as a `Policy` can."""
    if jax.tree_util.all_leaves([q_fn]):
        return _Leafless(q_fn)
    return q_fn


def compiled(function: F) -> F:
    """For `function(q_fn, obs, ...)`: checks a host image, then runs as one compiled call.

    A bare function runs uncompiled, since `jit` would freeze whatever it closes over.
    """
    jitted = jax.jit(function)

    @functools.wraps(function)
    def wrapper(q_fn: QFunction, obs: Any, *args: Any) -> Any:
        check_input(q_fn, obs)
        return (jitted if hasattr(q_fn, "activations") else function)(q_fn, obs, *args)

    return wrapper  # type: ignore[return-value]


def full_precision(function: F) -> F:
    """Keeps a measurement in true float32. A GPU would use TF32 and a TPU bfloat16."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return function(*args, **kwargs)

    return wrapper  # type: ignore[return-value]
