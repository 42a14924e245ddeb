"""An agent's own values, with gradients that pass through its flat steps (Athalye et al., 2018).

Rounding gives a gradient of zero, and whole numbers have none. So each such value gets a smooth
double: what the same arithmetic would give without the rounding. Values are always the agent's
own, and only the gradient is the double's.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from dialac_jax.agent import convolution
from dialac_jax.agent.agent import Agent
from dialac_jax.agent.layers import read_activations
from dialac_jax.agent.program import Operation, Program

_FLAT = ("round", "floor", "ceil", "reduce_precision", "stop_gradient")
_OPAQUE = ("pure_callback", "io_callback", "while")  # JAX cannot differentiate these in reverse.
# These mean the same for floats as for whole numbers.
_ALIKE = (
    *("add", "sub", "mul", "div", "neg", "max", "min", "clamp", "reduce_sum", "reduce_max"),
    *("reshape", "transpose", "squeeze", "broadcast_in_dim", "slice", "concatenate", "rev", "pad"),
    *("copy", "sort"),
)
_DOUBLES: dict[str, Callable[..., Array]] = {
    "convert_element_type": lambda x: x,
    "shift_left": lambda x, bits: x * 2**bits,
    "shift_right_logical": lambda x, bits: x / 2**bits,
    "shift_right_arithmetic": lambda x, bits: x / 2**bits,
    "and": lambda x, y: x + y,  # With a constant it clears the low bits.
    **dict.fromkeys(("gt", "ge"), lambda x, y: x - y),
    **dict.fromkeys(("lt", "le"), lambda x, y: y - x),
}


class _Whole(NamedTuple):
    """Whole numbers or truth values that follow from the observation."""

    value: Array
    double: Array


def preferences(agent: Agent, obs: Array) -> Array:
    """`agent.preferences`, with straight-through gradients."""
    program = agent.program
    rules = dict.fromkeys((op.name for op in program.operations), functools.partial(_run, program))
    inputs = (obs, agent.key) if agent.stochastic else (obs,)
    values = program.run(agent.params, inputs, rules)
    return read_activations(program, {slot: _value(x) for slot, x in values.items()}).preferences


def _run(program: Program, operation: Operation, *operands: Any) -> list[Any]:
    name, values = operation.name, list(map(_value, operands))
    varies = [slot in program.varying for slot in operation.inputs]
    if name in _OPAQUE:
        read = [x for x, is_varying in zip(operands, varies, strict=True) if is_varying]
        results = operation.bind(*map(lax.stop_gradient, values))
        return [_like_its_input(result, read) for result in results]
    results = convolution.RULES.get(name, Operation.bind)(operation, *values)
    if not any(varies) or len(results) != 1:
        return results
    (result,) = results
    if name == "select_n" and isinstance(operands[0], _Whole) and not any(varies[1:]):
        threshold, *levels = map(_double, operands)  # A ReLU has a varying side, and needs no help.
        return [_with_double(result, threshold * (levels[-1] - levels[0]))]
    has_doubles = any(isinstance(x, _Whole) for x in operands)
    if name in _FLAT or (name == "convert_element_type" and has_doubles):
        return [_with_double(result, _double(operands[0]))]
    if _is_float(result) or not (has_doubles or any(map(_is_float, values))):
        return results
    if name in _DOUBLES:
        doubles = (
            _double(x) if is_varying or name != "and" else jnp.zeros(jnp.shape(_value(x)))
            for x, is_varying in zip(operands, varies, strict=True)
        )
        return [_with_double(result, _DOUBLES[name](*doubles))]
    if name == "select_n":
        return [_with_double(result, lax.select_n(values[0], *map(_double, operands[1:])))]
    if name in _ALIKE:
        return [_with_double(result, operation.bind(*map(_double, operands))[0])]
    return results


def _like_its_input(result: Array, operands: list[Any]) -> Any:
    """A step that we cannot see into, such as a JPEG library's, is taken to change little."""
    alike = [x for x in operands if jnp.ndim(result) and jnp.shape(_value(x)) == result.shape]
    return _with_double(result, _double(alike[0])) if alike else result


def _with_double(value: Array, double: Array) -> Any:
    """`value`, with the gradient of `double`."""
    tied = _tied(lax.stop_gradient(_double(value)), jnp.broadcast_to(double, value.shape))
    return tied.astype(value.dtype) if _is_float(value) else _Whole(value, tied)


@jax.custom_jvp
def _tied(value: Array, double: Array) -> Array:
    return value


_tied.defjvps(None, lambda tangent, out, value, double: tangent.astype(out.dtype))


def _value(x: Any) -> Any:
    return x.value if isinstance(x, _Whole) else x


def _double(x: Any) -> Array:
    if isinstance(x, _Whole):
        return x.double
    return jnp.asarray(x).astype(jnp.promote_types(jnp.result_type(x), jnp.float32))


def _is_float(x: Any) -> bool:
    return jnp.issubdtype(jax.typeof(x).dtype, jnp.floating)
