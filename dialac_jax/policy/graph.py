"""Any feed-forward network, as the graph of ONNX operators that it was imported from."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax import Array
from msgspec import Struct

from dialac_jax.policy.operators import operator_for

Attribute = int | float | str | tuple[int | float, ...]

INPUT = "observation"


class Node(Struct, frozen=True):
    """An input that is left out has an empty name."""

    operator: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: tuple[tuple[str, Attribute], ...] = ()

    def run(self, opset: int, *operands: Any) -> list[Any]:
        with jax.named_scope(self.operator):
            results = operator_for(self.operator, opset)(*operands, **dict(self.attributes))
        return results if isinstance(results, list) else [results]


class Literal(Struct, frozen=True):
    """A constant that is part of the graph's form, such as a shape or a single number."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    values: tuple[int | float | bool, ...]

    @property
    def array(self) -> np.ndarray:
        return np.array(self.values, self.dtype).reshape(self.shape)


class Weight(Struct, frozen=True):
    """One that `is_fixed` is no matter for training, as a batch norm's statistics are not."""

    name: str
    shape: tuple[int, ...]
    is_fixed: bool = False


class Graph(Struct, frozen=True):
    """It reads `INPUT`, which is one observation with no batch axis."""

    opset: int
    nodes: tuple[Node, ...]
    literals: tuple[Literal, ...]
    weights: tuple[Weight, ...]
    output: str

    def __call__(self, weights: Mapping[str, Array], obs: Array) -> Array:
        values: dict[str, Any] = {"": None, INPUT: obs}
        values |= {literal.name: literal.array for literal in self.literals}
        for weight in self.weights:
            array = weights[weight.name]
            values[weight.name] = jax.lax.stop_gradient(array) if weight.is_fixed else array
        for node in self.nodes:
            results = node.run(self.opset, *(values[name] for name in node.inputs))
            values.update(zip(node.outputs, results, strict=True))
        return values[self.output].ravel()
