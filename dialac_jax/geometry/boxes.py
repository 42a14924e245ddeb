"""Interval arithmetic on a traced program: a box around every value that it computes."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from dialac_jax.agent.convolution import RULES
from dialac_jax.agent.program import Operation, Program, Slot, Values
from dialac_jax.errors import DialacError

# Each entry of the result is one entry of an operand.
REARRANGING = frozenset({
    "broadcast_in_dim", "concatenate", "convert_element_type", "copy", "dynamic_slice", "gather",
    "optimization_barrier", "pad", "reshape", "rev", "scatter", "slice", "split", "squeeze",
    "stack", "stop_gradient", "tile", "transpose", "unstack",
})  # fmt: skip
SUMS = frozenset({"add", "add_any", "cumsum", "reduce_sum", "reduce_window_sum", "scatter-add"})
PRODUCTS = frozenset({"mul", "div", "dot_general", "conv_general_dilated"})
# Rising, with a derivative that is least at one end of any interval. The one custom derivative
# that is left whole is `logaddexp`, which is how JAX writes softplus.
SMOOTH = frozenset({"custom_jvp_call", "erf", "exp", "expm1", "logistic", "tanh"})
_OTHER_RISING = frozenset({
    "ceil", "clamp", "floor", "max", "min", "reduce_max", "reduce_min", "reduce_window_max",
    "reduce_window_min", "round", "sign",
})  # fmt: skip
_RISING = REARRANGING | SUMS | SMOOTH | _OTHER_RISING
_COMPARISONS = {"gt": True, "ge": True, "lt": False, "le": False}  # Whether true for a large left.
_KNOWN = _RISING | PRODUCTS | {"neg", "sub", "select_n", *_COMPARISONS}

ROUNDING = 2.0**-20  # Several last bits of a float32, as a share of its size.


class Box(NamedTuple):
    low: Array
    high: Array


Boxes = dict[Slot, Box]


def check_boundable(program: Program) -> None:
    for operation in program.operations:
        what = program.varying.intersection(operation.inputs) and _fault(program, operation)
        if what:
            scope = "/".join(dict.fromkeys(operation.scope))
            raise DialacError(
                f"Cannot bound {what}{f' in {scope}' if scope else ''}. Bounds cover affine "
                "layers, monotone activations, pooling and sums of branches."
            )


def _fault(program: Program, operation: Operation) -> str | None:
    name = operation.name
    varying = [i for i, slot in enumerate(operation.inputs) if slot in program.varying]
    operands = [program.types[operation.inputs[i]].dtype for i in varying]
    results = [program.types[slot].dtype for slot in operation.outputs]
    if name not in _KNOWN:
        return repr(name)
    if (name in PRODUCTS or name in SMOOTH or name in _COMPARISONS) and len(varying) > 1:
        return f"{name!r} of two values that both depend on the observation"
    if name == "div" and varying != [0]:
        return "'div' by a value that depends on the observation"
    reads_at_index = name in ("gather", "dynamic_slice") and varying != [0]
    if reads_at_index or (name.startswith("scatter") and 1 in varying):
        return f"{name!r} at an index that depends on the observation"
    for dtype in (*operands, *results):
        if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4:
            return f"{name!r} in {dtype}, whose rounding is too coarse for a proof"
    if name == "select_n":
        is_two_way = program.types[operation.inputs[0]].dtype == jnp.bool_
        return None if is_two_way else "'select_n' by a whole number"
    # Whole numbers wrap around, and a cast to bool does not rise.
    if name == "convert_element_type":
        is_safe = results[0] != jnp.bool_ and any(map(_is_float, (*operands, *results)))
        return None if is_safe else f"a cast from {operands[0]} to {results[0]}"
    if name not in REARRANGING and not all(map(_is_float, operands)):
        return f"{name!r} on whole numbers"
    return None


def _is_float(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def apply(operation: Operation, *operands: Any) -> list[Array]:
    return RULES.get(operation.name, Operation.bind)(operation, *operands)


def propagate(program: Program, constants: Any, ball: Box) -> tuple[Values, Boxes]:
    """The values that do not depend on the observation, and a box around each that does."""
    fixed, boxes = program.start(constants), {program.inputs[0]: ball}
    for operation in program.operations:
        if program.varying.intersection(operation.inputs):
            boxes.update(_step(program, operation, fixed, boxes))
        else:
            results = apply(operation, *(fixed[slot] for slot in operation.inputs))
            fixed.update(zip(operation.outputs, results, strict=True))
    return fixed, boxes


def _step(program: Program, operation: Operation, fixed: Values, boxes: Boxes) -> Boxes:
    operands = [_box_at(slot, fixed, boxes) for slot in operation.inputs]
    name, compute = operation.name, functools.partial(apply, operation)
    if name in PRODUCTS:
        signal = next(i for i, slot in enumerate(operation.inputs) if slot in boxes)
        return {operation.outputs[0]: _product(compute, operands, signal)}
    if name == "select_n":
        return {operation.outputs[0]: _choice(program, operation, fixed, boxes)}
    if name in ("neg", "sub", "gt", "ge"):
        operands[-1] = _swapped(operands[-1])
    if name in ("lt", "le"):
        operands[0] = _swapped(operands[0])
    lows, highs = compute(*(box.low for box in operands)), compute(*(box.high for box in operands))
    return dict(zip(operation.outputs, map(Box, lows, highs), strict=True))


def _box_at(slot: Slot, fixed: Values, boxes: Boxes) -> Box:
    return boxes[slot] if slot in boxes else Box(fixed[slot], fixed[slot])


def _swapped(box: Box) -> Box:
    """For an operand that the result falls in."""
    return Box(box.high, box.low)


def _product(compute: Callable[..., list[Array]], operands: list[Box], signal: int) -> Box:
    def times(x: Array, weights: Array) -> Array:
        return compute(*((x, weights) if signal == 0 else (weights, x)))[0]

    box, weights = operands[signal], operands[1 - signal].low
    centre = times((box.high + box.low) / 2, weights)
    # Of a very lopsided box, as a mask of -1e9 makes, rounding would lose the near end.
    radius = times((box.high - box.low) / 2, jnp.abs(weights)) * (1 + ROUNDING)
    return Box(centre - radius, centre + radius)


def _choice(program: Program, operation: Operation, fixed: Values, boxes: Boxes) -> Box:
    """`where`, which is how leaky ReLU, ELU and their kin are written."""
    surely, possibly = _box_at(operation.inputs[0], fixed, boxes)
    if_false, if_true = (
        _branch(program, operation, truth, fixed, boxes) for truth in (False, True)
    )

    def hull(outer: Callable[[Array, Array], Array], on_true: Array, on_false: Array) -> Array:
        return jnp.where(surely, on_true, jnp.where(possibly, outer(on_true, on_false), on_false))

    return Box(
        hull(jnp.minimum, if_true.low, if_false.low), hull(jnp.maximum, if_true.high, if_false.high)
    )


def _branch(program: Program, choice: Operation, truth: bool, fixed: Values, boxes: Boxes) -> Box:
    """One side of `where(x > c, ...)`, with x narrowed to the values that lead there."""
    slot, test = choice.inputs[1 + truth], program.producers.get(choice.inputs[0])
    if test is None or test.name not in _COMPARISONS or test.outputs[0] not in boxes:
        return _box_at(slot, fixed, boxes)
    x, edge = test.inputs if test.inputs[0] in boxes else reversed(test.inputs)
    low, high = boxes[x]
    if low.shape != program.types[choice.outputs[0]].shape:
        return _box_at(slot, fixed, boxes)
    turn = jnp.clip(fixed[edge], low, high)
    is_upper_side = truth == (_COMPARISONS[test.name] == (x == test.inputs[0]))
    narrowed = {x: Box(turn, high) if is_upper_side else Box(low, turn)}
    for operation in program.leading_to([slot]):
        # What is known of one entry of x says nothing once entries are moved or mixed.
        if narrowed.keys() & set(operation.inputs) and _is_entrywise(program, operation, low.shape):
            narrowed |= _step(program, operation, fixed, boxes | narrowed)
    return _box_at(slot, fixed, boxes | narrowed)


def _is_entrywise(program: Program, operation: Operation, shape: tuple[int, ...]) -> bool:
    names = {"add", "sub", "neg", "mul", "div", "max", "min", "select_n", *SMOOTH, *_COMPARISONS}
    return operation.name in names and program.types[operation.outputs[0]].shape == shape
