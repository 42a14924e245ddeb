"""A convolution whose input gradient stays fast inside `lax.scan` on a CPU.

In a loop body, XLA's CPU backend leaves the usual backward convolution in a layout that only its
slow emitter handles, at about a tenth of the speed. So on a CPU we fold the stride into the
channels and spell the backward pass as one more forward convolution. The kernel's gradient is
XLA's own: the fastest outside a loop, which is where the trainer asks for it.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from dialac_jax.agent.program import Operation
from dialac_jax.devices import on_cpu

Pair = tuple[int, int]
_LONG_RUN = 16

# While an agent is being traced, convolutions stay plain, so that its program shows its layers
# and is the same on every device. Unlike a global flag, this is part of the key of jit's cache.
reading_agent = jax.make_user_context(default_value=False)


def convolve(image: Array, kernel: Array, strides: Pair) -> Array:
    """Slides an HWIO kernel over one HWC image, without padding."""
    if _folds():
        return folded_convolution(image, kernel, strides)
    return plain_convolution(image, kernel, strides)


def fast_convolution(operation: Operation, images: Array, kernel: Array) -> list[Array]:
    """The rule for `conv_general_dilated`, which puts our convolution in anyone's network."""
    params = operation.params
    is_ordinary = (
        images.ndim == 4
        and {*params["lhs_dilation"], *params["rhs_dilation"]} == {1}
        and params["feature_group_count"] == params["batch_group_count"] == 1
        and params["preferred_element_type"] in (None, images.dtype)
    )
    if not (is_ordinary and _folds()):
        return operation.bind(images, kernel)
    # Each spec lists the axes of the batch or the outputs, the channels, the rows and the columns.
    axes = params["dimension_numbers"]
    images = jnp.moveaxis(jnp.transpose(images, axes.lhs_spec), 1, -1)
    kernel = jnp.transpose(kernel, axes.rhs_spec).transpose(2, 3, 1, 0)
    edges = [(before, after, 0) for before, after in ((0, 0), *params["padding"], (0, 0))]
    images = lax.pad(images, jnp.zeros((), images.dtype), edges)
    slide = functools.partial(folded_convolution, kernel=kernel, strides=params["window_strides"])
    out = slide(images[0])[None] if len(images) == 1 else jax.vmap(slide)(images)
    return [jnp.moveaxis(jnp.moveaxis(out, -1, 1), range(4), axes.out_spec)]


RULES = {"conv_general_dilated": fast_convolution}


def _folds() -> bool:
    return on_cpu() and not reading_agent.value


def plain_convolution(image: Array, kernel: Array, strides: Pair = (1, 1)) -> Array:
    """XLA's own convolution: the right one on a GPU or TPU."""
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(image[None], kernel, strides, "VALID", None, None, layout)[0]


def folded_convolution(image: Array, kernel: Array, strides: Pair) -> Array:
    """The same sums as `plain_convolution`, arranged so that the stride is 1."""
    taps, blocks = [], []
    for side, size, stride in zip(image.shape, kernel.shape, strides, strict=False):
        taps.append(-(-size // stride))
        blocks.append((side - size) // stride + taps[-1])
    image, kernel = _fold(image, blocks, strides), _fold(kernel, taps, strides)
    if taps == [1, 1]:
        return image @ kernel[0, 0]
    return _unit_stride(image, kernel)


def _fold(x: Array, blocks: list[int], strides: Pair) -> Array:
    """Space to depth: crops or pads to that many blocks, and makes each block one pixel."""
    height, width, channels, *rest = x.shape
    (rows, columns), (down, across) = blocks, strides
    edges = [(0, rows * down - height, 0), (0, columns * across - width, 0)]
    x = lax.pad(x, jnp.zeros((), x.dtype), edges + [(0, 0, 0)] * (x.ndim - 2))
    x = x.reshape(rows, down, columns, across * channels, *rest)
    # A transpose compiles sooner, and merges with the one that put the channels last. But it moves
    # one number at a time, where joining long runs of numbers vectorises.
    if rest or channels < _LONG_RUN:
        return x.swapaxes(1, 2).reshape(rows, columns, down * across * channels, *rest)
    return jnp.concatenate([run.squeeze(1) for run in jnp.split(x, down, axis=1)], axis=2)


@jax.custom_jvp
def _unit_stride(image: Array, kernel: Array) -> Array:
    return plain_convolution(image, kernel)


def _image_tangent(tangent: Array, out: Array, image: Array, kernel: Array) -> Array:
    # Written as the transpose of the backward pass that we want. Reverse mode transposes it back,
    # and forward mode still works, which `custom_vjp` would forbid.
    edges = [(size - 1, size - 1) for size in kernel.shape[:2]]
    flipped = lax.optimization_barrier(kernel[::-1, ::-1].swapaxes(2, 3))

    def backward(cotangent: Array) -> Array:
        return plain_convolution(jnp.pad(cotangent, (*edges, (0, 0))), flipped)

    return jax.linear_transpose(backward, out)(tangent)[0]


def _kernel_tangent(tangent: Array, out: Array, image: Array, kernel: Array) -> Array:
    return plain_convolution(image, tangent)


_unit_stride.defjvps(_image_tangent, _kernel_tangent)
