"""A JAX function as data: a flat list of operations, apart from the arrays that it reads.

Two programs are equal when they compute the same way, so `jit` compiles nothing anew for new
weights or a new closure.
"""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

Slot = int  # Names one value of a program.
Values = dict[Slot, Any]

# Operations that only call another function, and the parameter that holds it.
CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "remat2": "jaxpr"}
CUSTOM_DERIVATIVES = {"custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}


class Operation(NamedTuple):
    """One primitive. `scope` names the layers and functions around it, for messages."""

    primitive: core.Primitive
    params: dict[str, Any]
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    scope: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.primitive.name

    def bind(self, *operands: Any) -> list[Any]:
        result = self.primitive.bind(*operands, **self.primitive.get_bind_params(self.params))
        return list(result) if self.primitive.multiple_results else [result]


# Computes an operation another way: (operation, *operands) -> results.
Rule = Callable[..., list[Any]]


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """`constants` are the slots of the arrays that it reads, in the order of their first use."""

    operations: tuple[Operation, ...]
    types: tuple[jax.ShapeDtypeStruct, ...]
    literals: Values
    constants: tuple[Slot, ...]
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]

    def __call__(self, constants: Sequence[Any], *inputs: Any) -> Any:
        """Its first output, so that it can be an agent's `apply`."""
        return self.run(constants, inputs)[self.outputs[0]]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self.signature == other.signature

    def __hash__(self) -> int:
        return hash(self.signature)

    def __repr__(self) -> str:
        return f"Program({len(self.operations)} operations, {self.signature[:8]})"

    @functools.cached_property
    def signature(self) -> str:
        return _signature(self, with_derivatives=True)

    @functools.cached_property
    def producers(self) -> dict[Slot, Operation]:
        return {slot: operation for operation in self.operations for slot in operation.outputs}

    @functools.cached_property
    def varying(self) -> frozenset[Slot]:
        """The slots that depend on an input."""
        found = set(self.inputs)
        for operation in self.operations:
            if found.intersection(operation.inputs):
                found.update(operation.outputs)
        return frozenset(found)

    def leading_to(self, slots: Iterable[Slot]) -> tuple[Operation, ...]:
        return _needed(self.operations, slots)

    def start(self, constants: Sequence[Any]) -> Values:
        return self.literals | dict(zip(self.constants, constants, strict=True))

    def run(
        self, constants: Sequence[Any], inputs: Sequence[Any], rules: Mapping[str, Rule] = {}
    ) -> Values:
        """The value of every slot. `rules` replace primitives, by name."""
        values = self.start(constants) | dict(zip(self.inputs, inputs, strict=True))
        for operation in self.operations:
            rule = rules.get(operation.name, Operation.bind)
            with jax.named_scope("/".join(operation.scope)):
                results = rule(operation, *(values[slot] for slot in operation.inputs))
            values.update(zip(operation.outputs, results, strict=True))
        return values


def digest(program: Program, constants: Iterable[Any]) -> str:
    """Identifies what a function computes, whatever it is called and wherever its weights live."""
    return _hash([program.signature, *map(_array_text, constants)])[:16]


def is_jax_function(custom_call: dict[str, Any], name: str) -> bool:
    """Whether a call with a custom derivative is JAX's own, and no namesake or wrapper of it."""
    jaxpr, _ = _opened(custom_call["call_jaxpr"])
    source = jaxpr.debug_info.func_src_info
    is_wrapper = any(equation.primitive.name in CUSTOM_DERIVATIVES for equation in jaxpr.eqns)
    return source.startswith(f"{name} at {jax.__path__[0]}") and not is_wrapper


class Flattener:
    """Inlines calls, and lifts the arrays that they close over."""

    def __init__(self, keep: Callable[[dict[str, Any]], bool] | None = None) -> None:
        self._keep = keep or (lambda custom_call: True)
        self._operations: list[Operation] = []
        self._types: list[jax.ShapeDtypeStruct] = []
        self._literals: Values = {}
        self._arrays: Values = {}

    def flatten(self, jaxpr: Any, weights: Sequence[Any] = ()) -> tuple[Program, tuple[Any, ...]]:
        """`weights` are the values of the first arguments, which count as constants."""
        arguments = [self._new_slot(variable) for variable in _opened(jaxpr)[0].invars]
        self._arrays.update(zip(arguments, weights, strict=False))
        outputs = self._inline(jaxpr, arguments, ())
        operations = _needed(self._operations, outputs)
        inputs = arguments[len(weights) :]
        # Numbering the slots by first use makes equal programs alike in every part.
        used = itertools.chain(inputs, *(op.inputs + op.outputs for op in operations), outputs)
        numbers = {slot: number for number, slot in enumerate(dict.fromkeys(used))}
        constants = [slot for slot in numbers if slot in self._arrays]

        def renumbered(slots: Iterable[Slot]) -> tuple[Slot, ...]:
            return tuple(numbers[slot] for slot in slots)

        program = Program(
            operations=tuple(
                op._replace(inputs=renumbered(op.inputs), outputs=renumbered(op.outputs))
                for op in operations
            ),
            types=tuple(self._types[slot] for slot in numbers),
            literals={numbers[s]: value for s, value in self._literals.items() if s in numbers},
            constants=renumbered(constants),
            inputs=renumbered(inputs),
            outputs=renumbered(outputs),
        )
        return program, tuple(self._arrays[slot] for slot in constants)

    def _inline(self, called: Any, arguments: Sequence[Slot], scope: tuple[str, ...]) -> list[Slot]:
        jaxpr, closed_over = _opened(called)
        slots = dict(zip(jaxpr.invars, arguments, strict=True))
        for variable, array in zip(jaxpr.constvars, closed_over, strict=True):
            slots[variable] = self._new_slot(variable)
            self._arrays[slots[variable]] = array

        def slot_of(atom: Any) -> Slot:
            if not isinstance(atom, core.Literal):
                return slots[atom]
            slot = self._new_slot(atom)
            (self._arrays if self._types[slot].shape else self._literals)[slot] = atom.val
            return slot

        for equation in jaxpr.eqns:
            name, inputs = equation.primitive.name, tuple(map(slot_of, equation.invars))
            here = (*scope, *filter(None, str(equation.source_info.name_stack).split("/")))
            if name in CALLS or (name in CUSTOM_DERIVATIVES and not self._keep(equation.params)):
                inner = equation.params[(CALLS | CUSTOM_DERIVATIVES)[name]]
                outputs = self._inline(inner, inputs, (*here, *_name(equation)))
            else:
                outputs = [self._new_slot(variable) for variable in equation.outvars]
                self._operations.append(
                    Operation(equation.primitive, equation.params, inputs, tuple(outputs), here)
                )
            slots.update(zip(equation.outvars, outputs, strict=True))
        return [slot_of(atom) for atom in jaxpr.outvars]

    def _new_slot(self, atom: Any) -> Slot:
        self._types.append(atom.aval)
        return len(self._types) - 1


def _name(equation: Any) -> tuple[str, ...]:
    """Of the function that it calls, unless that is private or has none."""
    name = equation.params.get("name", "")
    return (name,) if name[:1].isalpha() else ()


def _opened(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    return (jaxpr.jaxpr, jaxpr.consts) if isinstance(jaxpr, core.ClosedJaxpr) else (jaxpr, ())


def _needed(operations: Sequence[Operation], slots: Iterable[Slot]) -> tuple[Operation, ...]:
    wanted, kept = set(slots), []
    for operation in reversed(operations):
        if wanted.intersection(operation.outputs):
            wanted.update(operation.inputs)
            kept.append(operation)
    return tuple(reversed(kept))


def _signature(program: Program, with_derivatives: bool) -> str:
    lines = [f"{each.dtype}{each.shape}" for each in program.types]
    lines += [f"{slot}={_array_text(value)}" for slot, value in sorted(program.literals.items())]
    for operation in program.operations:
        lines.append(f"{operation.outputs}={operation.name}{operation.inputs}")
        params = operation.params
        if operation.name in CUSTOM_DERIVATIVES:
            # Its other parameters are Python functions, which say nothing of what they do.
            params = {"call": params[CUSTOM_DERIVATIVES[operation.name]]}
            # Nearly every network has a ReLU, and its derivative would double the time to trace.
            if with_derivatives and not is_jax_function(operation.params, "relu"):
                lines.append(_derivative_text(program, operation))
        lines += [
            f"{name}={_param_text(value, with_derivatives)}"
            for name, value in sorted(params.items())
            if value is not None
        ]
    return _hash([*lines, f"{program.inputs}->{program.outputs}"])


def _derivative_text(program: Program, operation: Operation) -> str:
    """Tells rounding from rounding that passes its gradient straight through."""

    def pull_back(operands: list[Array]) -> Any:
        def floats_out(*operands: Array) -> list[Array]:
            return [x for x in operation.bind(*operands) if jnp.issubdtype(x.dtype, jnp.floating)]

        results, pullback = jax.vjp(floats_out, *operands)
        return [x for x in pullback(results) if x.dtype != jax.dtypes.float0]

    types = [program.types[slot] for slot in operation.inputs]
    operands = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in types]
    try:
        derivative = jax.make_jaxpr(pull_back)(operands)
    except Exception as error:  # The user's rule raises this again if a gradient is ever asked for.
        return repr(error)
    # A derivative calls its own function, so its derivatives would have no end.
    return _param_text(derivative, with_derivatives=False)


def _param_text(value: Any, with_derivatives: bool) -> str:
    if isinstance(value, core.ClosedJaxpr | core.Jaxpr):
        program, constants = Flattener().flatten(value)
        return _hash([_signature(program, with_derivatives), *map(_array_text, constants)])
    if type(value) in (tuple, list):
        return str([_param_text(item, with_derivatives) for item in value])
    return _array_text(value) if isinstance(value, np.ndarray) else str(value)


def _array_text(array: Any) -> str:
    if isinstance(array, jax.core.Tracer):
        return f"traced {id(array)}"
    if isinstance(array, Array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        with jax.ensure_compile_time_eval():
            array = jax.random.key_data(array)
    host = np.asarray(array)
    return f"{host.dtype}{host.shape}{hashlib.sha256(host.tobytes()).hexdigest()}"


def _hash(lines: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()
