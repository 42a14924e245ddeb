"""Walks back from a program's output, and holds each step between two linear functions (CROWN)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array

from dialac_jax.agent.program import Operation, Program, Slot, Values
from dialac_jax.geometry.boxes import (
    PRODUCTS,
    REARRANGING,
    ROUNDING,
    SMOOTH,
    SUMS,
    Box,
    Boxes,
    apply,
)

_LINEAR = (REARRANGING - {"stop_gradient"}) | SUMS | PRODUCTS | {"neg", "sub"}
_HUGE = 1e30  # Stands in for infinity, which a weight of zero would turn into NaN.


class _Line(NamedTuple):
    """`slope * x + intercept`, entry by entry."""

    slope: Any
    intercept: Any


class _Restated(NamedTuple):
    """Upper bounds in an operation's operands: `offsets` plus each of `weights` times its slot."""

    weights: list[tuple[Slot, Array]]
    offsets: Any


def upper_bounds(
    program: Program, fixed: Values, boxes: Boxes, output: Slot, rows: Array, relax: bool
) -> Array:
    """The most that each of `rows` times the output can be.

    Args:
        relax: whether to go on through activations. Without it, each is taken at its box.
    """
    chex.assert_rank(rows, 2)
    if output not in boxes:
        return _dot(rows, fixed[output])
    pending = {output: rows.reshape(len(rows), *program.types[output].shape)}
    total = jnp.zeros(len(rows), rows.dtype)
    for operation in reversed(program.operations):
        weights = {slot: pending.pop(slot) for slot in operation.outputs if slot in pending}
        if not weights:
            continue
        restated = _restate(program, operation, weights, fixed, boxes, relax)
        total += restated.offsets
        for slot, more in restated.weights:
            pending[slot] = pending[slot] + more if slot in pending else more
    total += sum(_highest(weights, boxes[slot]) for slot, weights in pending.items())
    # Where huge terms cancel, the allowance for their rounding leaves the output's box tighter.
    total = jnp.minimum(total, _highest(rows, boxes[output]))
    return jnp.where(total > ROUNDING * _HUGE, jnp.inf, total)


def _restate(
    program: Program,
    operation: Operation,
    weights: dict[Slot, Array],
    fixed: Values,
    boxes: Boxes,
    relax: bool,
) -> _Restated:
    name, varying = operation.name, [slot for slot in operation.inputs if slot in boxes]
    types = [program.types[slot] for slot in (*varying, *operation.outputs)]
    is_masking = name == "select_n" and operation.inputs[0] not in boxes
    if (name in _LINEAR or is_masking) and all(
        jnp.issubdtype(t.dtype, jnp.floating) for t in types
    ):
        return _through_linear(operation, weights, fixed, boxes)
    if relax and name == "select_n":
        return _through_choice(operation, weights[operation.outputs[0]], boxes)
    is_entrywise = len(varying) == 1 and types[0].shape == types[-1].shape
    if relax and is_entrywise and (name in SMOOTH or name in ("max", "min")):

        def activation(x: Array) -> Array:
            return apply(operation, *(fixed.get(slot, x) for slot in operation.inputs))[0]

        box = boxes[varying[0]]
        if name in SMOOTH:
            below, above = _smooth_lines(activation, box)
        else:
            corner = next(fixed[slot] for slot in operation.inputs if slot in fixed)
            below, above = _corner_lines(name, corner, box)
        return _between_lines(weights[operation.outputs[0]], varying[0], below, above)
    return _Restated([], sum(_highest(rows, boxes[slot]) for slot, rows in weights.items()))


def _through_linear(
    operation: Operation, weights: dict[Slot, Array], fixed: Values, boxes: Boxes
) -> _Restated:
    varying = list(dict.fromkeys(slot for slot in operation.inputs if slot in boxes))

    def function(*operands: Array) -> list[Array]:
        given = fixed | dict(zip(varying, operands, strict=True))
        return apply(operation, *(given[slot] for slot in operation.inputs))

    at_zero, pullback = jax.vjp(function, *(jnp.zeros_like(boxes[slot].low) for slot in varying))
    count = len(next(iter(weights.values())))
    rows = [
        weights[slot].astype(out.dtype)
        if slot in weights
        else jnp.zeros((count, *out.shape), out.dtype)
        for slot, out in zip(operation.outputs, at_zero, strict=True)
    ]
    adds_constant = operation.name not in PRODUCTS and set(operation.inputs) - set(varying)
    offsets = sum(map(_dot, rows, at_zero)) if adds_constant else 0
    return _Restated(list(zip(varying, jax.vmap(pullback)(rows), strict=True)), offsets)


def _through_choice(operation: Operation, weights: Array, boxes: Boxes) -> _Restated:
    """An entry that surely takes one branch follows it. The others are taken at their box."""
    condition, *branches = operation.inputs
    surely, possibly = boxes[condition]
    followed, left = [], weights
    for slot, taken in zip(branches, (~possibly, surely), strict=True):
        if slot in boxes:
            taken = jnp.broadcast_to(taken, weights.shape)
            followed.append((slot, jnp.where(taken, weights, 0)))
            left = jnp.where(taken, 0, left)
    return _Restated(followed, _highest(left, boxes[operation.outputs[0]]))


def _corner_lines(name: str, corner: Array, box: Box) -> tuple[_Line, _Line]:
    """Above a ReLU lies its chord. Below it lie 0 and x, of which we take the nearer."""
    if name == "min":  # min(x, c) is -max(-x, -c).
        below, above = _corner_lines("max", -corner, Box(-box.high, -box.low))
        return _Line(above.slope, -above.intercept), _Line(below.slope, -below.intercept)
    corner = jnp.maximum(corner, box.low)  # The same function on this box, and never infinite.
    low, high = box.low, jnp.maximum(box.high, corner)
    chord = (high - corner) / jnp.where(high > low, high - low, 1)
    below = _Line((chord > 0.5).astype(chord.dtype), jnp.where(chord > 0.5, 0, corner))
    return below, _Line(chord, corner - chord * low)


def _smooth_lines(activation: Callable[[Array], Array], box: Box) -> tuple[_Line, _Line]:
    """Less its least slope times x, it still rises, so the ends give both intercepts."""
    (at_low, slope_at_low), (at_high, slope_at_high) = (
        jax.jvp(activation, (end,), (jnp.ones_like(end),)) for end in box
    )
    slope = jnp.minimum(slope_at_low, slope_at_high)
    return _Line(slope, at_low - slope * box.low), _Line(slope, at_high - slope * box.high)


def _between_lines(weights: Array, slot: Slot, below: _Line, above: _Line) -> _Restated:
    rising, falling = jnp.maximum(weights, 0), jnp.minimum(weights, 0)
    restated = rising * above.slope[None] + falling * below.slope[None]
    offsets = _highest(weights, Box(below.intercept, above.intercept))
    return _Restated([(slot, restated)], offsets)


def _highest(rows: Array, box: Box) -> Array:
    """Rounded upwards, so that a huge term cannot hide a small one."""
    rows = rows.reshape(len(rows), -1)
    low, high = (jnp.clip(jnp.ravel(end).astype(rows.dtype), -_HUGE, _HUGE) for end in box)
    low, high = low - ROUNDING * jnp.abs(low), high + ROUNDING * jnp.abs(high)
    return jnp.maximum(rows, 0) @ high + jnp.minimum(rows, 0) @ low


def _dot(rows: Array, x: Array) -> Array:
    return _highest(rows, Box(x, x))
