"""Perturbations that do not read the policy. Each takes the same call as an attack.

Image shifts follow the layout of the agent's `ObsSpec`, and treat each channel or frame alone.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import scipy.fft
from jax import Array
from jax.typing import ArrayLike

from dialac_jax.agent.agent import Agent
from dialac_jax.agent.pixels import GREY_LEVELS
from dialac_jax.agent.spec import ObsSpec
from dialac_jax.errors import DialacError, check_choice, check_range
from dialac_jax.geometry.quantities import l2_norm
from dialac_jax.perturbation import CompiledPerturbation, Perturbed, budget, judge, nearest_valid

# The luminance quantisation steps of the JPEG standard (ITU-T T.81, table K.1).
JPEG_STEPS = np.array([
    [16, 11, 10, 16, 24, 40, 51, 61],
    [12, 12, 14, 19, 26, 58, 60, 55],
    [14, 13, 16, 24, 40, 57, 69, 56],
    [14, 17, 22, 29, 51, 87, 80, 62],
    [18, 22, 37, 56, 68, 109, 103, 77],
    [24, 35, 55, 64, 81, 104, 113, 92],
    [49, 64, 78, 87, 103, 121, 120, 101],
    [72, 92, 95, 98, 112, 100, 103, 99],
])  # fmt: skip
_BLOCK = 8


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Shift(CompiledPerturbation):
    """`transform(key, spec, obs)`, then clipped, perhaps rounded, and judged."""

    transform: Callable[[Array, ObsSpec, Array], Array]
    uint8: bool = False

    def apply(self, key: Array, agent: Agent, obs: ArrayLike) -> Perturbed:
        clean = agent.admit(obs)
        shifted = self.transform(key, agent.spec, clean).astype(clean.dtype)
        return judge(agent, key, clean, nearest_valid(agent, shifted, self.uint8))


def shift(transform: Callable[[Array, Array], Array], uint8: bool = False) -> Shift:
    """Your own shift, from `transform(key, obs)` on floats. Reports count it as no attack."""
    return Shift(lambda key, spec, obs: transform(key, obs), uint8, wrapped=(transform,))


def blur(
    sigma: float = 0.5, *, kind: str = "gaussian", size: int = 3, uint8: bool = False
) -> Shift:
    """A Gaussian blur of width `sigma` pixels, or with kind="median" a `size` x `size` median.

    Edges are mirrored and the Gaussian ends at four sigma, as in `scipy.ndimage`.
    """
    check_range("sigma", sigma, 0, 20)
    check_choice("kind", kind, ("gaussian", "median"))
    if size not in (1, 3, 5, 7):
        raise DialacError(f"size must be 1, 3, 5 or 7, not {size!r}.")
    return _image_shift(
        "blur",
        (lambda x: _median(x, size)) if kind == "median" else lambda x: _gaussian(x, sigma),
        uint8,
    )


def brightness_contrast(
    contrast: float = 1.05, brightness: float = 5 / GREY_LEVELS, *, uint8: bool = False
) -> Shift:
    """contrast · s + brightness, on the 0 to 1 scale."""
    check_range("contrast", contrast, 0, 100)
    check_range("brightness", brightness, -1, 1)

    def transform(key: Array, spec: ObsSpec, obs: Array) -> Array:
        _check_pixels("brightness_contrast", spec)
        return contrast * obs + brightness

    return Shift(transform, uint8)


def dct(quality: int = 85, *, uint8: bool = False) -> Shift:
    """JPEG's loss at a quality from 1 to 100: each 8 x 8 block's cosine transform is quantised."""
    check_range("quality", quality, 1, 100, whole=True)
    percent = 5000 // quality if quality < 50 else 200 - 2 * quality
    steps = np.array(np.clip((JPEG_STEPS * percent + 50) // 100, 1, 255), np.float32)
    return _image_shift("dct", lambda x: _quantise_blocks(x, steps), uint8, needs_pixels=True)


def noise(size: float | None = None, *, norm: str = "linf", uint8: bool = False) -> Shift:
    """Random noise of a given norm: ±size in each entry for "linf", Gaussian for "l2" or "l1".

    For an image the default size is 1/255. Clipping to the bounds can leave the norm smaller.
    """
    check_range("size", 0 if size is None else size, 0)
    check_choice("norm", norm, ("linf", "l2", "l1"))

    def transform(key: Array, spec: ObsSpec, obs: Array) -> Array:
        if norm == "linf":
            direction = _signs(key, obs.shape).astype(obs.dtype)
        else:
            direction = jax.random.normal(key, obs.shape, obs.dtype)
            direction /= l2_norm(direction) if norm == "l2" else jnp.abs(direction).sum()
        return obs + budget("size", size, 1 / GREY_LEVELS, spec, norm) * direction

    return Shift(transform, uint8)


def mask(pattern: ArrayLike, *, scale: float = 1.0, uint8: bool = False) -> Shift:
    """Adds `scale` times a fixed pattern. For one stored on the 0 to 255 scale, pass 1/255."""
    check_range("scale", scale, -np.inf)
    added = np.asarray(pattern, np.float32) * np.float32(scale)
    if not np.isfinite(added).all():
        raise DialacError("The mask holds values that are not finite.")

    def transform(key: Array, spec: ObsSpec, obs: Array) -> Array:
        if spec.is_pixels and (largest := np.abs(added).max()) > 1:
            raise DialacError(
                f"A mask is on the 0 to 1 scale, but this reaches {largest:g}. Pass scale=1/255."
            )
        if added.squeeze().shape == obs.squeeze().shape:
            return obs + added.reshape(obs.shape)
        if spec.is_image and added.squeeze().shape == spec.planes(obs).shape[1:]:
            return spec.from_planes(spec.planes(obs) + added.squeeze()[None])
        raise DialacError(
            f"A mask of shape {added.shape} does not fit observations of shape {obs.shape}."
        )

    return Shift(transform, uint8)


def _image_shift(
    name: str, on_planes: Callable[[Array], Array], uint8: bool, needs_pixels: bool = False
) -> Shift:
    def transform(key: Array, spec: ObsSpec, obs: Array) -> Array:
        if not spec.is_image:
            raise DialacError(f"{name} needs an image, but {spec.why_no_image}")
        if needs_pixels:
            _check_pixels(name, spec)
        return spec.from_planes(on_planes(spec.planes(obs)))

    return Shift(transform, uint8)


def _signs(key: Array, shape: tuple[int, ...]) -> Array:
    """`jax.random.rademacher` draws 32 bits for each sign, which costs more than a network."""
    count = math.prod(shape)
    words = jax.random.bits(key, (1, -(-count // 32)), jnp.uint32)
    bits = jax.lax.optimization_barrier(words) >> jnp.arange(32, dtype=jnp.uint32)[:, None] & 1
    return 2 * bits.ravel()[:count].reshape(shape).astype(jnp.int32) - 1


def _check_pixels(name: str, spec: ObsSpec) -> None:
    if not spec.is_pixels:
        raise DialacError(f"{name} needs an image from 0 to 1, and this observation is not one.")


def _gaussian(image: Array, sigma: float) -> Array:
    radius = int(4 * sigma + 0.5)
    taps = np.exp(-0.5 * (np.arange(-radius, radius + 1) / (sigma or 1)) ** 2)

    def smoother(length: int) -> np.ndarray:
        mirrored = np.pad(np.eye(length), ((radius, radius), (0, 0)), "symmetric")
        windows = np.lib.stride_tricks.sliding_window_view(mirrored, len(taps), axis=0)
        return np.array(windows @ taps / taps.sum(), np.float32)

    return _on_both_axes(image, *map(smoother, image.shape[-2:]))


def _median(image: Array, size: int) -> Array:
    height, width = image.shape[-2:]
    padded = _pad(image, (size // 2,) * 2, (size // 2,) * 2, "symmetric")
    values = [
        padded[..., i : i + height, j : j + width]
        for i, j in itertools.product(range(size), repeat=2)
    ]
    # Of half the values and two more, neither the least nor the greatest is the median. Dropping
    # them needs only minima and maxima, which vectorise where a sort does not.
    held, waiting = values[: len(values) // 2 + 2], values[len(values) // 2 + 2 :]
    while len(held) > 1:
        for i in range(1, len(held)):
            held[0], held[i] = jnp.minimum(held[0], held[i]), jnp.maximum(held[0], held[i])
        for i in range(1, len(held) - 1):
            held[i], held[-1] = jnp.minimum(held[i], held[-1]), jnp.maximum(held[i], held[-1])
        held = jax.lax.optimization_barrier(held[1:-1]) + ([waiting.pop()] if waiting else [])
    return held[0]


def _quantise_blocks(image: Array, steps: np.ndarray) -> Array:
    height, width = image.shape[-2:]
    levels = _pad(image, (0, -height % _BLOCK), (0, -width % _BLOCK), "edge") * GREY_LEVELS - 128
    blocks = [side // _BLOCK for side in levels.shape[-2:]]
    basis = scipy.fft.dct(np.eye(_BLOCK), norm="ortho", axis=0)
    rows, columns = (np.array(np.kron(np.eye(count), basis), np.float32) for count in blocks)
    table = np.broadcast_to(np.tile(steps, blocks), levels.shape)
    ratio = _on_both_axes(levels, rows, columns) / table
    # A flat block often lands exactly on a half, which JPEG rounds away from zero.
    quantised = jnp.trunc(ratio + 0.5001 * jnp.sign(ratio)) * table
    return (_on_both_axes(quantised, rows.T, columns.T)[..., :height, :width] + 128) / GREY_LEVELS


def _on_both_axes(image: Array, rows: np.ndarray, columns: np.ndarray) -> Array:
    return jnp.einsum("ij,...jk,lk->...il", rows, image, columns)


def _pad(image: Array, rows: tuple[int, ...], columns: tuple[int, ...], mode: str) -> Array:
    return jnp.pad(image, [(0, 0)] * (image.ndim - 2) + [rows, columns], mode)
