"""Traces a function afresh, which gives the present value of all that it closes over."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import jax
from flax import struct
from jax import Array

from dialac_jax import sources
from dialac_jax.agent.program import Flattener, Program


class Traced(struct.PyTreeNode):
    """A function with its constants as leaves. It takes arguments like those it was traced on."""

    program: Program = struct.field(pytree_node=False)
    result_tree: Any = struct.field(pytree_node=False)
    constants: tuple[Any, ...]

    @property
    def result_type(self) -> Any:
        types = [self.program.types[slot] for slot in self.program.outputs]
        return self.result_tree.unflatten([jax.ShapeDtypeStruct(t.shape, t.dtype) for t in types])

    def __call__(self, *arguments: Any) -> Any:
        values = self.program.run(self.constants, jax.tree.leaves(arguments))
        return self.result_tree.unflatten([values[slot] for slot in self.program.outputs])


def trace(
    function: Any, *examples: Any, keep: Callable[[dict[str, Any]], bool] | None = None
) -> Traced:
    """Traces a function, or a callable pytree, on arguments shaped like the examples.

    Args:
        keep: picks the calls with a custom derivative that stay whole, by their parameters.
            By default all do.
    """
    leaves, tree = jax.tree.flatten(function)
    # As arguments, even scalar weights stay out of the program's text.
    arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, Array | jax.ShapeDtypeStruct)}

    # JAX remembers a trace by the function object. This one is new, so its trace is never stale.
    def fresh(weights: dict[int, Array], *arguments: Any) -> Any:
        return jax.tree.unflatten(tree, [weights.get(i, x) for i, x in enumerate(leaves)])(
            *arguments
        )

    jaxpr, result = jax.make_jaxpr(fresh, return_shape=True)(arrays, *examples)
    program, constants = Flattener(keep).flatten(jaxpr, list(arrays.values()))
    return Traced(program, jax.tree.structure(result), constants)


def is_ours(function: Any) -> bool:
    if isinstance(function, jax.tree_util.Partial):
        return is_ours(function.func)
    if isinstance(function, FunctionType):  # Its name and its module may be borrowed.
        return sources.is_ours(function.__code__.co_filename)
    return type(function).__module__.startswith("dialac_jax.")


def with_current_constants(function: Any, *examples: Any) -> Any:
    """A function as an argument for `jit`, which would freeze whatever it closes over."""
    if not is_ours(function):
        return trace(function, *examples)
    # Ours close over nothing that changes, and some take long to trace.
    is_pytree = not jax.tree_util.all_leaves([function])
    return function if is_pytree else jax.tree_util.Partial(function)
