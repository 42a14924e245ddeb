"""Images come as uint8 from 0 to 255, and all our mathematics takes them as floats from 0 to 1."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from dialac_jax.errors import DialacError

GREY_LEVELS = 255
# XLA turns a division by 255 into this product, so using it everywhere gives the same last bit.
_GREY_LEVEL = np.float32(1) / GREY_LEVELS
# Arithmetic on a device may stray a little past 0 or 1. The wrong scale goes much further.
_FAR_BELOW, _FAR_ABOVE = -1, 2


def from_uint8(images: Any) -> Any:
    """uint8 becomes floats from 0 to 1, and any other type is left alone. NumPy stays NumPy."""
    return images.astype(np.float32) * _GREY_LEVEL if images.dtype == np.uint8 else images


def to_uint8(images: ArrayLike) -> Array:
    """Rounds to the nearest whole grey levels."""
    return jnp.round(jnp.clip(images, 0, 1) * GREY_LEVELS).astype(jnp.uint8)


def check_scale(images: Any) -> None:
    """Refuses images on the wrong scale. Under a JAX transformation their values are hidden."""
    if isinstance(images, jax.core.Tracer) or not isinstance(images, np.ndarray | Array):
        return
    if images.dtype == np.uint8 or not images.size:
        return
    with jax.ensure_compile_time_eval():
        low, high = float(images.min()), float(images.max())
    if isinstance(images, np.ndarray):
        is_wrong = not 0 <= low <= high <= 1
    else:
        is_wrong = low < _FAR_BELOW or high > _FAR_ABOVE
    if is_wrong:
        raise DialacError(
            f"Images must be uint8 (0 to 255) or float (0 to 1), but these are {images.dtype} "
            f"from {low:g} to {high:g}. Rescale them, or give their bounds in a dx.ObsSpec."
        )


def nan_if_off_scale(images: Array) -> Array:
    """What stands in for `check_scale` where values are hidden: NaN spreads to every result."""
    return jnp.where((images < _FAR_BELOW) | (images > _FAR_ABOVE), jnp.nan, images)
