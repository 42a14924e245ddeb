"""ONNX's operators in JAX.

Each takes its inputs in order and its attributes by name. Where a later opset made an attribute an
input, both have one name, so one function serves for both. An attribute that a function has no
parameter for is refused. Half precision is widened, so every float is float32.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dialac_jax.errors import DialacError

Operator = Callable[..., Any]

_FLOATS = (1, 10, 11, 16)  # ONNX's codes for float, half, double and bfloat16.
_OTHER_TYPES = {2: np.uint8, 3: np.int8, 5: np.int16, 6: np.int32, 7: np.int32, 9: np.bool_}
_PADDING_MODES = ("constant", "reflect", "edge", "wrap")


def element_type(code: int) -> Any:
    if code not in (*_FLOATS, *_OTHER_TYPES):
        raise DialacError(f"we have no match for ONNX's element type {code}")
    return _OTHER_TYPES.get(code, np.float32)


def _ints(values: Any) -> list[int]:
    if isinstance(values, jax.core.Tracer):
        raise DialacError("a shape, an axis or an index there depends on the observation")
    return [int(value) for value in np.ravel(values)]


def _broadcasting(function: Operator) -> Operator:
    """For any number of operands. Their ranks are raised here, since JAX may be set to refuse."""

    def operator(*operands: Any) -> Array:
        return function(*_of_one_rank(*operands))

    return operator


def _of_one_rank(*operands: Any) -> list[Array]:
    rank = max(map(np.ndim, operands))
    return [lax.expand_dims(jnp.asarray(x), range(rank - np.ndim(x))) for x in operands]


def _over_all(function: Operator) -> Operator:
    return _broadcasting(lambda *operands: functools.reduce(function, operands))


def _per_channel(values: Any, like: Array) -> Array:
    return jnp.reshape(values, (1, -1) + (1,) * (like.ndim - 2))


def _power(base: Array, exponent: Any) -> Array:
    # A whole exponent keeps a negative base's gradient finite.
    if isinstance(exponent, np.ndarray) and exponent.ndim == 0 and float(exponent).is_integer():
        return lax.integer_pow(jnp.asarray(base), int(exponent))
    return jnp.power(*_of_one_rank(base, exponent)).astype(base.dtype)


def _clip(x: Array, min: Any = None, max: Any = None) -> Array:
    return jnp.clip(x, *(None if edge is None else jnp.reshape(edge, ()) for edge in (min, max)))


def _hard_sigmoid(x: Array, alpha: float = 0.2, beta: float = 0.5) -> Array:
    return jnp.clip(alpha * x + beta, 0, 1)


def _selu(x: Array, alpha: float = 1.6732632, gamma: float = 1.0507010) -> Array:
    return gamma * jax.nn.elu(x, alpha)


def _dropout(x: Array, ratio: Any = None, training_mode: Any = False, seed: int = 0) -> Array:
    if any(_ints(training_mode)):
        raise DialacError("it drops units at random. Export the model in evaluation mode")
    return x


def _cast(x: Any, to: int, saturate: int = 1, round_mode: str = "up") -> Array:
    return jnp.asarray(x).astype(element_type(to))


# Shapes


def _reshape(x: Array, shape: Any, allowzero: int = 0) -> Array:
    sizes = [x.shape[i] if n == 0 and not allowzero else n for i, n in enumerate(_ints(shape))]
    return jnp.reshape(x, sizes)


def _flatten(x: Array, axis: int = 1) -> Array:
    return jnp.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def _slice(x: Array, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Array:
    count, index = len(_ints(starts)), [slice(None)] * x.ndim
    axes, steps = range(count) if axes is None else axes, [1] * count if steps is None else steps
    for axis, *limits in zip(*map(_ints, (axes, starts, ends, steps)), strict=True):
        index[axis] = slice(*limits)
    return jnp.asarray(x)[tuple(index)]


def _split(x: Array, split: Any = None, *, axis: int = 0, num_outputs: int) -> list[Array]:
    sizes = [-(-x.shape[axis] // num_outputs)] * num_outputs if split is None else _ints(split)
    return jnp.split(x, np.cumsum(sizes[:-1]).tolist(), axis)


def _gather(x: Array, indices: Any, axis: int = 0) -> Array:
    return jnp.take(x, jnp.where(indices < 0, indices + x.shape[axis], indices), axis, mode="clip")


def _expand(x: Array, shape: Any) -> Array:
    return jnp.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(_ints(shape))))


def _pad(x: Array, pads: Any, value: Any = None, axes: Any = None, mode: str = "constant") -> Array:
    sizes, widths = _ints(pads), [(0, 0)] * x.ndim
    for i, axis in enumerate(range(x.ndim) if axes is None else _ints(axes)):
        widths[axis] = sizes[i], sizes[i + len(sizes) // 2]
    if mode == "constant":
        fill = jnp.reshape(0 if value is None else value, ()).astype(x.dtype)
        return lax.pad(x, fill, [(*width, 0) for width in widths])
    if mode not in _PADDING_MODES or max(sizes) > max(x.shape):
        raise DialacError(f"we have no match for its padding of {sizes} in the mode {mode!r}")
    cropped = lax.pad(x, jnp.zeros((), x.dtype), [(min(a, 0), min(b, 0), 0) for a, b in widths])
    return jnp.pad(cropped, np.maximum(widths, 0), mode)


def _reduction(function: Operator) -> Operator:
    def operator(x: Array, axes: Any = (), keepdims: int = 1, noop_with_empty_axes: int = 0) -> Any:
        chosen = tuple(_ints(() if axes is None else axes))
        return function(x, chosen if chosen or noop_with_empty_axes else None, keepdims=keepdims)

    return operator


def _l2(x: Array, axes: Any, keepdims: bool) -> Array:
    return jnp.sqrt(jnp.sum(jnp.square(x), axes, keepdims=keepdims))


# Layers


def _gemm(
    a: Array,
    b: Array,
    c: Any = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    summed = a.ndim - 2 if transA and a.ndim > 1 else a.ndim - 1
    out = lax.dot_general(a, b, (((summed,), (transB,)), ((), ())))
    out = out if alpha == 1 else alpha * out
    return out if c is None else jnp.add(*_of_one_rank(out, c if beta == 1 else beta * c))


def _matmul(a: Array, b: Array) -> Array:
    return jnp.matmul(*_of_one_rank(a, b)) if min(a.ndim, b.ndim) > 1 else jnp.matmul(a, b)


class _Window:
    """How a kernel slides over the axes after the batch and the channels."""

    def __init__(
        self,
        x: Array,
        kernel_shape: Sequence[int],
        auto_pad: str = "NOTSET",
        dilations: Sequence[int] = (),
        pads: Sequence[int] = (),
        strides: Sequence[int] = (),
    ) -> None:
        rank, self.sides, self.kernel = x.ndim - 2, x.shape[2:], tuple(kernel_shape)
        self.strides, self.dilations = (tuple(n or [1] * rank) for n in (strides, dilations))
        self.spans = [d * (k - 1) + 1 for k, d in zip(self.kernel, self.dilations, strict=True)]
        self.pads = list(zip(pads[:rank], pads[rank:], strict=True)) or [(0, 0)] * rank
        if auto_pad.startswith("SAME"):
            same = lax.padtype_to_pads(self.sides, self.spans, self.strides, "SAME")
            self.pads = [pad[::-1] if auto_pad == "SAME_LOWER" else pad for pad in same]

    def overhang(self) -> list[tuple[int, int]]:
        """What `ceil_mode` adds: room for a last window that starts before the padding does."""
        extra = []
        for side, span, stride, (before, after) in zip(
            self.sides, self.spans, self.strides, self.pads, strict=True
        ):
            last = -(-(side + before + after - span) // stride) * stride
            extra.append((0, last + span - (side + before + after) if last < side + before else 0))
        return extra

    def reduce(self, x: Array, start: float, function: Operator, pads: Any) -> Array:
        if max(self.dilations) > 1:  # JAX has no gradient for its maximum.
            raise DialacError("we have no dilated pooling")
        padding = [(0, 0), (0, 0), *(tuple(pad) for pad in np.array(pads).tolist())]
        window, strides = (1, 1, *self.kernel), (1, 1, *self.strides)
        return lax.reduce_window(x, start, function, window, strides, padding)


def _conv(x: Array, weight: Array, bias: Any = None, group: int = 1, **sliding: Any) -> Array:
    sliding["kernel_shape"] = weight.shape[2:]
    window = _Window(x, **sliding)
    out = lax.conv_general_dilated(
        x, weight, window.strides, window.pads, None, window.dilations, feature_group_count=group
    )
    return out if bias is None else out + _per_channel(bias, out)


def _max_pool(x: Array, ceil_mode: int = 0, storage_order: int = 0, **sliding: Any) -> Array:
    window = _Window(x, **sliding)
    pads = np.add(window.pads, window.overhang()) if ceil_mode else window.pads
    return window.reduce(x, -np.inf, lax.max, pads)


def _average_pool(x: Array, ceil_mode: int = 0, count_include_pad: int = 0, **sliding: Any) -> Any:
    window = _Window(x, **sliding)
    overhang = np.multiply(window.overhang(), ceil_mode)
    edges = [(0, 0, 0)] * 2 + [(*pad, 0) for pad in window.pads]
    counted = lax.pad(jnp.ones((1, 1, *window.sides), x.dtype), 1.0 * count_include_pad, edges)
    total = window.reduce(x, 0.0, lax.add, np.add(window.pads, overhang))
    return total / window.reduce(counted, 0.0, lax.add, overhang)


def _standardised(x: Array, axes: Sequence[int], epsilon: float) -> Array:
    centred = x - jnp.mean(x, tuple(axes), keepdims=True)
    return centred * lax.rsqrt(jnp.mean(centred**2, tuple(axes), keepdims=True) + epsilon)


def _batch_norm(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Array:
    if training_mode:  # Some agents play so, each state by its own statistics.
        x = _standardised(x, (0, *range(2, x.ndim)), epsilon)
    else:
        x = (x - _per_channel(mean, x)) * lax.rsqrt(_per_channel(variance, x) + epsilon)
    return x * _per_channel(scale, x) + _per_channel(bias, x)


def _layer_norm(
    x: Array,
    scale: Array,
    bias: Any = None,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Array:
    out = jnp.multiply(
        *_of_one_rank(_standardised(x, range(axis % x.ndim, x.ndim), epsilon), scale)
    )
    return out if bias is None else jnp.add(*_of_one_rank(out, bias))


def _group_norm(
    x: Array,
    scale: Array,
    bias: Array,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Array:
    out = _standardised(jnp.reshape(x, (len(x), num_groups, -1)), (2,), epsilon).reshape(x.shape)
    # Before opset 21 there is a scale and a bias for each group, and since then for each channel.
    scale, bias = (jnp.repeat(each, x.shape[1] // len(each)) for each in (scale, bias))
    return out * _per_channel(scale, x) + _per_channel(bias, x)


def _instance_norm(x: Array, scale: Array, bias: Array, epsilon: float = 1e-5) -> Array:
    return _group_norm(x, scale, bias, num_groups=x.shape[1], epsilon=epsilon)


def _flattened(function: Operator) -> Operator:
    """Before opset 13, a softmax ran over its axis and all later ones together."""
    return lambda x, axis=1: function(_flatten(x, axis), axis=1).reshape(x.shape)


def _without_attributes(function: Operator) -> Operator:
    return lambda x: function(x)


_OF_ONE = {
    "Abs": jnp.abs,
    "Ceil": jnp.ceil,
    "Erf": jax.scipy.special.erf,
    "Erfc": jax.scipy.special.erfc,  # ONNX has none, but Keras writes it for a GELU.
    "Exp": jnp.exp,
    "Floor": jnp.floor,
    "HardSwish": jax.nn.hard_swish,
    "Identity": jnp.asarray,
    "Log": jnp.log,
    "Mish": jax.nn.mish,
    "Neg": jnp.negative,
    "Not": jnp.logical_not,
    "Reciprocal": jnp.reciprocal,
    "Relu": jax.nn.relu,
    "Round": jnp.round,
    "Sigmoid": jax.nn.sigmoid,
    "Sign": jnp.sign,
    "Softplus": jax.nn.softplus,
    "Softsign": jax.nn.soft_sign,
    "Sqrt": jnp.sqrt,
    "Tanh": jnp.tanh,
}
_OF_SEVERAL: dict[str, Operator] = {
    "Add": jnp.add,
    "And": jnp.logical_and,
    "Div": lambda a, b: lax.div(*jnp.broadcast_arrays(a, b)),
    "Equal": jnp.equal,
    "Greater": jnp.greater,
    "GreaterOrEqual": jnp.greater_equal,
    "Less": jnp.less,
    "LessOrEqual": jnp.less_equal,
    "Mul": jnp.multiply,
    "Or": jnp.logical_or,
    "PRelu": lambda x, slope: jnp.where(x >= 0, x, slope * x),
    "Sub": jnp.subtract,
    "Where": jnp.where,
}
_REDUCTIONS: dict[str, Operator] = {
    "ReduceL2": _l2,
    "ReduceLogSumExp": lambda x, axes, keepdims: jax.nn.logsumexp(x, axes, keepdims=keepdims),
    "ReduceMax": jnp.max,
    "ReduceMean": jnp.mean,
    "ReduceMin": jnp.min,
    "ReduceProd": jnp.prod,
    "ReduceSum": jnp.sum,
    "ReduceSumSquare": lambda x, axes, keepdims: jnp.sum(x * x, axes, keepdims=keepdims),
}
OPERATORS: dict[str, Operator] = {
    **{name: _without_attributes(function) for name, function in _OF_ONE.items()},
    **{name: _broadcasting(function) for name, function in _OF_SEVERAL.items()},
    **{name: _reduction(function) for name, function in _REDUCTIONS.items()},
    "AveragePool": _average_pool,
    "BatchNormalization": _batch_norm,
    "Cast": _cast,
    "CastLike": lambda x, like, saturate=1: jnp.asarray(x).astype(like.dtype),
    "Celu": lambda x, alpha=1.0: jax.nn.celu(x, alpha),
    "Clip": _clip,
    "Concat": lambda *parts, axis: jnp.concatenate(parts, axis),
    "ConstantOfShape": lambda shape, value=np.float32(0): jnp.full(_ints(shape), value.reshape(())),
    "Conv": _conv,
    "Dropout": _dropout,
    "Elu": lambda x, alpha=1.0: jax.nn.elu(x, alpha),
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "Gelu": lambda x, approximate="none": jax.nn.gelu(x, approximate == "tanh"),
    "Gemm": _gemm,
    "GlobalAveragePool": lambda x: jnp.mean(x, tuple(range(2, x.ndim)), keepdims=True),
    "GlobalMaxPool": lambda x: jnp.max(x, tuple(range(2, x.ndim)), keepdims=True),
    "GroupNormalization": _group_norm,
    "HardSigmoid": _hard_sigmoid,
    "InstanceNormalization": _instance_norm,
    "LayerNormalization": _layer_norm,
    "LeakyRelu": lambda x, alpha=0.01: jax.nn.leaky_relu(x, alpha),
    "LogSoftmax": lambda x, axis=-1: jax.nn.log_softmax(x, axis),
    "MatMul": _matmul,
    "Max": _over_all(jnp.maximum),
    "MaxPool": _max_pool,
    "Min": _over_all(jnp.minimum),
    "Pad": _pad,
    "Pow": _power,
    "Reshape": _reshape,
    "Selu": _selu,
    "Shape": lambda x, start=0, end=None: np.array(x.shape[start:end], np.int32),
    "Size": lambda x: np.array(x.size, np.int32),
    "Slice": _slice,
    "Softmax": lambda x, axis=-1: jax.nn.softmax(x, axis),
    "Split": _split,
    "Squeeze": lambda x, axes=None: jnp.squeeze(x, None if axes is None else _ints(axes)),
    "Sum": _over_all(jnp.add),
    "Swish": lambda x, alpha=1.0: x * jax.nn.sigmoid(alpha * x),
    "Tile": lambda x, repeats: jnp.tile(x, _ints(repeats)),
    "Transpose": lambda x, perm=None: jnp.transpose(x, perm),
    "Unsqueeze": lambda x, axes: jnp.expand_dims(x, _ints(axes)),
}
BEFORE_OPSET_13 = {
    "Softmax": _flattened(jax.nn.softmax),
    "LogSoftmax": _flattened(jax.nn.log_softmax),
}


def operator_for(name: str, opset: int) -> Operator:
    return BEFORE_OPSET_13[name] if opset < 13 and name in BEFORE_OPSET_13 else OPERATORS[name]
