"""What an agent sees: the shape, layout and bounds of one observation."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from dialac_jax.agent.pixels import GREY_LEVELS, check_scale, from_uint8, nan_if_off_scale
from dialac_jax.errors import DialacError, check_choice

VECTOR = "vector"
IMAGE_LAYOUTS = ("chw", "hwc", "hw")


@dataclasses.dataclass(frozen=True)
class ObsSpec:
    """The shape, layout and bounds of one observation.

    An image from 0 to 1 `is_pixels`: it may also come as uint8, and attacks on it have default
    budgets. Any other observation keeps its own units.

    Attributes:
        layout: "chw", "hwc" or "hw" for an image, where the channels may be stacked frames;
            "vector" for numbers of any shape that form no picture; None where it is unknown.
        low, high: a number, or one for each entry. By default 0 and 1 for an image, and else free.
        assumed: whether the bounds are only our guess, because a bare function met a bare array.
    """

    shape: tuple[int, ...]
    layout: str | None = None
    low: Any = None
    high: Any = None
    assumed: bool = dataclasses.field(default=False, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        shape = tuple(int(side) for side in np.atleast_1d(self.shape))
        layout = self.layout or (VECTOR if len(shape) < 2 else None)
        if layout:
            check_choice("layout", layout, (*IMAGE_LAYOUTS, VECTOR))
        if layout in IMAGE_LAYOUTS and len(layout) != len(shape):
            raise DialacError(f"The layout {layout} has {len(layout)} axes, but {shape} does not.")
        usual_low, usual_high = (0.0, 1.0) if layout in IMAGE_LAYOUTS else (-np.inf, np.inf)
        low = _hashable_bound("low", usual_low if self.low is None else self.low, shape)
        high = _hashable_bound("high", usual_high if self.high is None else self.high, shape)
        if not np.all(np.less_equal(low, high)):
            raise DialacError("An observation's low must be at most its high in every entry.")
        for name, value in {"shape": shape, "layout": layout, "low": low, "high": high}.items():
            object.__setattr__(self, name, value)

    @classmethod
    def of_space(cls, shape: tuple[int, ...], low: Any, high: Any, dtype: DTypeLike) -> "ObsSpec":
        """For an environment's box, which states everything but the layout."""
        if len(shape) >= 2 and dtype == np.uint8 and np.all(np.equal(high, GREY_LEVELS)):
            low, high = 0.0, 1.0
        spec = cls(shape, _channels_are_fewest(shape), low, high)
        if len(shape) == 2:  # A table of features is far commoner than a picture in other units.
            return dataclasses.replace(spec, layout="hw" if spec.is_pixels else VECTOR)
        return spec

    @classmethod
    def of_array(cls, shape: tuple[int, ...]) -> "ObsSpec":
        """For a bare function on a bare array: several axes are an image, with frames first."""
        if len(shape) < 2:
            return cls(shape)
        is_stack = _channels_are_fewest(shape) == "chw"
        return cls(
            shape, "hw" if len(shape) == 2 else "chw" if is_stack else None, 0, 1, assumed=True
        )

    @property
    def is_image(self) -> bool:
        """Whether it is known which axes are the height and the width."""
        return self.layout in IMAGE_LAYOUTS

    @property
    def is_pixels(self) -> bool:
        return self.layout != VECTOR and (self.low, self.high) == (0, 1)

    @property
    def sides(self) -> tuple[int, ...]:
        """An image's height and width."""
        return self.shape[:2] if self.layout == "hwc" else self.shape[-2:]

    @property
    def bounds(self) -> tuple[ArrayLike, ArrayLike]:
        """The box that attacks keep an observation in."""
        low, high = (
            np.array(edge, np.float32).reshape(self.shape) if isinstance(edge, tuple) else edge
            for edge in (self.low, self.high)
        )
        return low, high

    def floats(self, obs: Any, dtype: DTypeLike = np.float32) -> Any:
        """Any number of observations in the units of the bounds. NumPy stays NumPy."""
        return (from_uint8(obs) if self.is_pixels else obs).astype(dtype)

    def check(self, obs: Any, *, batched: bool = False) -> None:
        shape = shape_of(obs)[1:] if batched else shape_of(obs)
        if shape != self.shape:
            hint = " Use jax.vmap for a batch." if shape[1:] == self.shape else ""
            raise DialacError(
                f"This policy takes an observation of shape {self.shape}, not {shape}.{hint}"
            )
        if self.is_pixels and not self.assumed:
            check_scale(obs)

    def admit(self, obs: ArrayLike, dtype: DTypeLike = np.float32) -> Array:
        """One observation as floats. On the wrong scale it is refused, or under `jit` made NaN."""
        self.check(obs)
        given = jnp.asarray(obs)
        if self.is_pixels and not self.assumed and given.dtype != jnp.uint8:
            return nan_if_off_scale(self.floats(given, dtype))
        return self.floats(given, dtype)

    def planes(self, image: Any) -> Any:
        """An image as (channels, height, width), whatever its layout."""
        if not self.is_image:
            raise DialacError(self.why_no_image)
        if self.layout == "hw":
            return image[None]
        return image.transpose(2, 0, 1) if self.layout == "hwc" else image

    def from_planes(self, planes: Any) -> Any:
        return planes.transpose(1, 2, 0) if self.layout == "hwc" else planes.reshape(self.shape)

    @property
    def why_no_image(self) -> str:
        if self.layout == VECTOR:
            return "this observation is a vector."
        return f"the layout of {self.shape} is unknown. Give it in a dx.Agent's dx.ObsSpec."


def shape_of(obs: Any) -> tuple[int, ...]:
    if isinstance(obs, Mapping):
        raise DialacError(
            "An observation must be one array, not a dict. Join its parts into one, and split "
            "them again inside the policy."
        )
    return tuple(np.shape(obs))


def _channels_are_fewest(shape: tuple[int, ...]) -> str | None:
    if len(shape) != 3:
        return None
    if shape[0] < min(shape[1:]):
        return "chw"
    return "hwc" if shape[-1] < min(shape[:-1]) else None


def _hashable_bound(name: str, given: Any, shape: tuple[int, ...]) -> float | tuple[float, ...]:
    """One number where it serves for all entries, and otherwise all of them in a row."""
    try:
        entries = np.asarray(given, np.float64)
        if entries.size != np.prod(shape):
            entries = np.broadcast_to(entries, shape)
    except (TypeError, ValueError):
        raise DialacError(f"{name} must be a number, or an array of shape {shape}.") from None
    first = float(entries.flat[0])
    return first if np.all(entries == first) else tuple(entries.ravel().tolist())
