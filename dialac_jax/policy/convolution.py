"""An unpadded convolution whose input gradient stays fast inside `lax.scan` on a CPU.

In a loop body, XLA's CPU backend leaves the usual backward convolution in a layout that only its
slow emitter handles, at about a tenth of the speed. So on a CPU we fold the stride into the
channels and spell the backward pass as one more forward convolution. The kernel's gradient is
XLA's own: the fastest outside a loop, which is where the trainer asks for it.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from dialac_jax.devices import on_cpu


def convolve(image: Array, kernel: Array, stride: int) -> Array:
    """Slides a square HWIO kernel over one HWC image."""
    if on_cpu():
        return folded_convolution(image, kernel, stride)
    return plain_convolution(image, kernel, stride)


def plain_convolution(image: Array, kernel: Array, stride: int) -> Array:
    """XLA's own convolution: the right one on a GPU or TPU."""
    layout = ("NHWC", "HWIO", "NHWC")
    out = lax.conv_general_dilated(image[None], kernel, (stride,) * 2, "VALID", None, None, layout)
    return out[0]


def folded_convolution(image: Array, kernel: Array, stride: int) -> Array:
    """The same sums as `plain_convolution`, arranged so that the stride is 1."""
    size = kernel.shape[0]
    taps = -(-size // stride)
    rows, columns = ((side - size) // stride + taps for side in image.shape[:2])
    image = _fold(image, rows, columns, stride)
    kernel = _fold(kernel, taps, taps, stride)
    if taps == 1:
        return image @ kernel[0, 0]
    return _unit_stride(image, kernel)


def _fold(x: Array, rows: int, columns: int, stride: int) -> Array:
    """Space to depth: crops or pads to rows x columns blocks, and makes each block one pixel."""
    height, width, channels, *rest = x.shape
    edges = [(0, rows * stride - height, 0), (0, columns * stride - width, 0)]
    x = lax.pad(x, jnp.zeros((), x.dtype), edges + [(0, 0, 0)] * (x.ndim - 2))
    x = x.reshape(rows, stride, columns, stride * channels, *rest)
    # Joining runs of pixels vectorises. The equivalent transpose moves one number at a time.
    return jnp.concatenate([run.squeeze(1) for run in jnp.split(x, stride, axis=1)], axis=2)


@jax.custom_jvp
def _unit_stride(image: Array, kernel: Array) -> Array:
    return plain_convolution(image, kernel, 1)


def _image_tangent(tangent: Array, out: Array, image: Array, kernel: Array) -> Array:
    # Written as the transpose of the backward pass that we want. Reverse mode transposes it back,
    # and forward mode still works, which `custom_vjp` would forbid.
    edge = (kernel.shape[0] - 1,) * 2
    flipped = lax.optimization_barrier(kernel[::-1, ::-1].swapaxes(2, 3))

    def backward(cotangent: Array) -> Array:
        padded = jnp.pad(cotangent, (edge, edge, (0, 0)))
        return plain_convolution(padded, flipped, 1)

    return jax.linear_transpose(backward, out)(tangent)[0]


def _kernel_tangent(tangent: Array, out: Array, image: Array, kernel: Array) -> Array:
    return plain_convolution(image, tangent, 1)


_unit_stride.defjvps(_image_tangent, _kernel_tangent)
