"""Finds a network's layers in its program: the weights, the hidden values and the head."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from dialac_jax.agent.program import Operation, Program, Slot, Values

CONVOLUTION = "conv_general_dilated"
PRODUCTS = (CONVOLUTION, "dot_general")
# These keep every entry and their order, so long as they keep the size.
_RESHAPING = ("reshape", "squeeze", "broadcast_in_dim", "convert_element_type", "copy")


class Activations(NamedTuple):
    """One forward pass. Convolutions' outputs are (height, width, channels).

    Attributes:
        preferences: the Q-values up to a term that all actions share, which J, Ω and every margin
            ignore. Differentiating them skips a dueling network's value stream. That saves work,
            and a state whose advantage stream is dead gets a gradient of exactly zero instead of
            rounding noise.
        first: the first layer before its activation, where it is a convolution.
        hidden: what each later layer reads, on the way to the preferences.
    """

    q: Array
    preferences: Array
    first: Array | None = None
    hidden: tuple[Array, ...] = ()


class Tap(NamedTuple):
    """A value inside a program, and the layer that gave it its axes."""

    slot: Slot
    layer: Operation


class Layers(NamedTuple):
    """Where `Activations` lie in a program. `weighted` lists each dense layer and convolution."""

    preferences: Slot
    weighted: tuple[Operation, ...]
    first: Tap | None
    hidden: tuple[Tap, ...]


@functools.lru_cache(maxsize=256)
def layers_of(program: Program) -> Layers:
    preferences = _without_shared_terms(program, program.outputs[0])
    operations = program.leading_to([preferences])
    weighted, hidden = [], {}
    latest: dict[Slot, Operation] = {}  # The last weighted layer on the way to each value.
    for operation in operations:
        layer = next((latest[slot] for slot in operation.inputs if slot in latest), None)
        if _is_weighted(program, operation):
            if layer:
                read = _before_rearranging(program, signal_of(program, operation))
                hidden[read] = Tap(read, layer)
            weighted.append(operation)
            layer = operation
        if layer:
            latest.update(dict.fromkeys(operation.outputs, layer))
    first = None
    if weighted and _is_planar(program, weighted[0]):
        first = Tap(_after_bias(program, operations, weighted[0]), weighted[0])
    return Layers(preferences, tuple(weighted), first, tuple(hidden.values()))


def read_activations(program: Program, values: Values) -> Activations:
    layers, q = layers_of(program), jnp.asarray(values[program.outputs[0]])
    return Activations(
        q,
        jnp.reshape(values[layers.preferences], q.shape).astype(q.dtype),
        _read(program, values, layers.first) if layers.first else None,
        tuple(_read(program, values, tap) for tap in layers.hidden),
    )


def signal_of(program: Program, layer: Operation) -> Slot:
    """The operand of a weighted layer that depends on the observation."""
    return next(slot for slot in layer.inputs if slot in program.varying)


def kernel_of(program: Program, layer: Operation) -> Slot:
    return next(slot for slot in layer.inputs if slot not in program.varying)


def kernel_constants(program: Program) -> list[int]:
    """The indices among the program's constants of the matrices that its kernels are made from."""
    kernels = {kernel_of(program, layer) for layer in layers_of(program).weighted}
    read = kernels.union(*(operation.inputs for operation in program.leading_to(kernels)))
    return [
        index
        for index, slot in enumerate(program.constants)
        if slot in read and program.types[slot].ndim >= 2
    ]


def _is_weighted(program: Program, operation: Operation) -> bool:
    """A product with a vector, such as a categorical head's expectation, is no layer."""
    if operation.name not in PRODUCTS or len(program.varying.intersection(operation.inputs)) != 1:
        return False
    fixed = set(operation.inputs) - program.varying
    return any(program.types[slot].ndim >= 2 for slot in fixed)


def _is_planar(program: Program, layer: Operation) -> bool:
    return layer.name == CONVOLUTION and program.types[layer.outputs[0]].ndim == 4


def _only_reshapes(program: Program, operation: Operation) -> bool:
    if operation.name not in _RESHAPING or not _keeps_precision(program, operation):
        return False
    return _size(program, operation.inputs[0]) == _size(program, operation.outputs[0])


def _keeps_precision(program: Program, operation: Operation) -> bool:
    """Rounding to whole numbers or to half precision can change which action is best."""
    dtype = program.types[operation.outputs[0]].dtype
    is_moved = operation.name in _RESHAPING and operation.name != "convert_element_type"
    return is_moved or (jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize >= 4)


def _size(program: Program, slot: Slot) -> int:
    return math.prod(program.types[slot].shape)


def _without_shared_terms(program: Program, slot: Slot) -> Slot:
    def is_shared(term: Slot) -> bool:
        source = program.producers.get(term)
        if source and source.name in _RESHAPING:
            return is_shared(source.inputs[0])
        return _size(program, term) == 1

    operation = program.producers.get(slot)
    if operation is None:
        return slot
    if _only_reshapes(program, operation):
        return _without_shared_terms(program, operation.inputs[0])
    if operation.name in ("add", "sub") and _keeps_precision(program, operation):
        left, right = operation.inputs
        if is_shared(right) and not is_shared(left):
            return _without_shared_terms(program, left)
        if is_shared(left) and not is_shared(right) and operation.name == "add":
            return _without_shared_terms(program, right)
    return slot


def _before_rearranging(program: Program, slot: Slot) -> Slot:
    source = program.producers.get(slot)
    if source and (source.name == "transpose" or _only_reshapes(program, source)):
        return _before_rearranging(program, source.inputs[0])
    return slot


def _after_bias(program: Program, operations: Sequence[Operation], layer: Operation) -> Slot:
    (slot,) = layer.outputs
    for operation in operations:
        if program.varying.intersection(operation.inputs) != {slot}:
            continue
        adds_bias = operation.name == "add" and _size(program, operation.outputs[0]) == _size(
            program, slot
        )
        if not (adds_bias or _only_reshapes(program, operation)):
            break
        (slot,) = operation.outputs
    return slot


def _read(program: Program, values: Values, tap: Tap) -> Array:
    """A convolution's map as (height, width, channels), and anything else as a row of features."""
    value: Any = values[tap.slot].astype(jnp.promote_types(values[tap.slot].dtype, jnp.float32))
    if _is_planar(program, tap.layer):
        whole = program.types[tap.layer.outputs[0]].shape
        axes = tap.layer.params["dimension_numbers"].out_spec
        batch_axis, channel_axis = axes[:2]
        if value.size == math.prod(whole):
            value = value.reshape(whole)
        elif value.ndim == 3:  # Pooled, after the batch of one was taken off.
            value = jnp.expand_dims(value, batch_axis)
        if value.ndim == 4 and value.shape[channel_axis] == whole[channel_axis]:
            maps = jnp.moveaxis(jnp.transpose(value, axes), 1, -1)
            return maps.reshape(-1, *maps.shape[2:])
    features = value.squeeze()
    return features.reshape(-1, features.shape[-1]).mean(0) if features.ndim > 1 else value.ravel()
