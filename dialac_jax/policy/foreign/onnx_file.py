"""Reads an ONNX model into a `Graph`: checked, with its constants folded, and within limits."""

import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import onnx
from jax.extend import core
from onnx import external_data_helper, numpy_helper

from dialac_jax.errors import DialacError, unknown
from dialac_jax.policy.foreign.limits import check_size
from dialac_jax.policy.graph import INPUT, Graph, Literal, Node, Weight
from dialac_jax.policy.operators import OPERATORS, element_type

FIRST_OPSET, LAST_OPSET = 9, 29
MOST_NODES = 1_000  # Besides constants. An Impala network has about fifty.
MOST_OPERATIONS = 10**10  # For one observation. The Nature network takes 10 million.
_MOST_OPERANDS, _MOST_AXES, _MOST_LITERAL_ENTRIES = 64, 8, 1 << 16

_TRAINED_OPERANDS = {"Conv", "Gemm", "MatMul", "Add", "PRelu"}
_OF_SHAPES = ("Shape", "Size")
_WINDOWS = ("reduce_window_max", "reduce_window_sum")


class Source(NamedTuple):
    """The model's one input. A side that the file leaves open is None."""

    name: str
    sides: tuple[int | None, ...]
    is_bytes: bool


def open_model(path: Path) -> onnx.ModelProto:
    model = onnx.load_model_from_string(path.read_bytes())
    opset = opset_of(model)
    if not FIRST_OPSET <= opset <= LAST_OPSET:
        raise DialacError(f"it has opset {opset}, and we read {FIRST_OPSET} to {LAST_OPSET}")
    outside, total = _external_tensors(model), 0
    for place in map(external_data_helper.ExternalDataInfo, outside):
        file = _in_folder(path, place.location)
        total += place.length or file.stat().st_size
    check_size("its weights", total)
    for tensor in outside:
        external_data_helper.load_external_data_for_tensor(tensor, str(path.parent))
        tensor.data_location = onnx.TensorProto.DEFAULT
    return model


def external_files(path: Path) -> list[Path]:
    """Those that hold a model's weights beside it. Refuses any that lies elsewhere."""
    outside = _external_tensors(onnx.load_model_from_string(path.read_bytes()))
    names = {external_data_helper.ExternalDataInfo(tensor).location for tensor in outside}
    return [_in_folder(path, name) for name in sorted(names)]


def opset_of(model: onnx.ModelProto) -> int:
    versions = [each.version for each in model.opset_import if each.domain in ("", "ai.onnx")]
    if not versions or not model.graph.output:
        raise DialacError("it is truncated or damaged: it has no opset, or no output")
    return versions[0]


def source_of(model: onnx.ModelProto) -> Source:
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [each for each in model.graph.input if each.name not in weights]
    if len(inputs) != 1:
        raise DialacError(
            f"it has the inputs {[each.name for each in inputs]}, and a policy has one observation"
        )
    tensor = inputs[0].type.tensor_type
    sides = tuple(side.dim_value if side.dim_value > 0 else None for side in tensor.shape.dim)
    return Source(inputs[0].name, sides, tensor.elem_type == onnx.TensorProto.UINT8)


def choose_output(model: onnx.ModelProto, name: str | None) -> str:
    """Of several, the only one that has a float for each of two or more actions."""
    outputs = {each.name: each.type.tensor_type for each in model.graph.output}
    if name is not None and name not in outputs:
        raise unknown("output", name, outputs)

    def could_be(tensor: Any) -> bool:
        is_float = element_type(tensor.elem_type) is np.float32
        return is_float and bool(tensor.shape.dim) and tensor.shape.dim[-1].dim_value > 1

    fitting = [key for key, tensor in outputs.items() if len(outputs) == 1 or could_be(tensor)]
    if name is None and len(fitting) != 1:
        raise DialacError(
            f"its outputs are {list(outputs)}. Give the one with a value for each action as output"
        )
    return name or fitting[0]


def before_final_softmax(model: onnx.ModelProto, output: str) -> str | None:
    """The logits, where the output is no more than their softmax."""
    for node in reversed(model.graph.node):
        if output in node.output:
            if node.op_type in ("Softmax", "LogSoftmax"):
                return node.input[0]
            if node.op_type not in ("Identity", "Squeeze", "Reshape", "Cast"):
                return None
            output = node.input[0]
    return None


def read_graph(
    model: onnx.ModelProto, output: str, obs: jax.ShapeDtypeStruct, first: Sequence[Node]
) -> tuple[Graph, dict[str, np.ndarray], jax.ShapeDtypeStruct]:
    """The graph, its weights, and the type of its output.

    Args:
        first: the nodes that make the model's input of `INPUT`, which is an observation.
    """
    folder = _Folder(opset_of(model), obs)
    needed = _needed(model.graph.node, output)
    used = {output, *(name for node in needed for name in node.input)}
    for tensor in model.graph.initializer:
        if tensor.name in used:
            folder.values[_own(tensor.name)] = _array(tensor)
    for node in first:
        folder.add(node)
    for proto in needed:
        try:
            folder.add_onnx(proto, used)
        except (DialacError, TypeError, ValueError, KeyError, IndexError) as error:
            cause = str(error).splitlines()[0].rstrip(".")[:200]
            raise DialacError(f"its {proto.op_type} node {proto.name!r} fails: {cause}") from error
    result = folder.values[_own(output)]
    if isinstance(result, np.ndarray):
        raise DialacError("its output does not depend on its input")
    return *folder.finish(_own(output)), result


def model_input(model: onnx.ModelProto) -> str:
    """Its name among the values of our graph."""
    return _own(source_of(model).name)


def _own(name: str) -> str:
    """Keeps the file's names apart from those that we add."""
    return name and f"/{name}"


class _Folder:
    """Follows the nodes in order. A value is an array where it is constant, and else its type."""

    def __init__(self, opset: int, obs: jax.ShapeDtypeStruct) -> None:
        self.opset, self.nodes = opset, list[Node]()
        self.values: dict[str, Any] = {"": None, INPUT: obs}
        self._operations = self._bytes = 0

    def add_onnx(self, proto: onnx.NodeProto, used: set[str]) -> None:
        attributes = {each.name: _attribute(each) for each in proto.attribute}
        outputs = tuple(map(_own, proto.output))
        if proto.op_type == "Constant":
            (value,) = attributes.values()
            self.values[outputs[0]] = _narrowed(np.asarray(value))
            return
        if proto.op_type == "Split":
            attributes["num_outputs"] = len(outputs)
        elif extra := used.intersection(proto.output[1:]) - {""}:
            raise DialacError(f"we give only its first output, and not {extra.pop()!r}")
        elif proto.op_type == "BatchNormalization" and self.opset < 14 and outputs[1:]:
            attributes["training_mode"] = 1  # That was how it showed then.
        kept = outputs if proto.op_type == "Split" else outputs[:1]
        self.add(
            Node(proto.op_type, tuple(map(_own, proto.input)), kept, tuple(attributes.items()))
        )

    def add(self, node: Node) -> None:
        operands = [self.values[name] for name in node.inputs]
        if node.operator in _OF_SHAPES:
            self.values[node.outputs[0]] = node.run(self.opset, *operands)[0]
            return
        types = self._check(node, operands)
        if node.operator == "CastLike" and isinstance(operands[0], np.ndarray):
            operands[1] = np.zeros((), operands[1].dtype)
        if any(isinstance(operand, jax.ShapeDtypeStruct) for operand in operands):
            self.nodes.append(node)
            self.values.update(zip(node.outputs, types, strict=True))
        else:
            results = (_narrowed(np.asarray(x)) for x in node.run(self.opset, *operands))
            self.values.update(zip(node.outputs, results, strict=True))

    def _check(self, node: Node, operands: list[Any]) -> list[jax.ShapeDtypeStruct]:
        """Traces it without running it, and adds what it would take to the totals."""
        traced = {i: x for i, x in enumerate(operands) if not (x is None or _is_literal(x))}

        def run(tracers: dict[int, Any]) -> list[Any]:
            return node.run(self.opset, *(tracers.get(i, x) for i, x in enumerate(operands)))

        jaxpr, types = jax.make_jaxpr(run, return_shape=True)(traced)
        for equation in _equations(jaxpr.jaxpr):
            self._operations += _operations(equation)
            self._bytes += sum(4 * math.prod(var.aval.shape) for var in equation.outvars)
        check_size("what it computes for one observation", self._bytes)
        if self._operations > MOST_OPERATIONS or any(x.ndim > _MOST_AXES for x in types):
            raise DialacError(
                f"the limit is {MOST_OPERATIONS:,} operations for one observation, on arrays "
                f"of {_MOST_AXES} axes"
            )
        return [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in types]

    def finish(self, output: str) -> tuple[Graph, dict[str, np.ndarray]]:
        """Numbers the values, since a file's own names need not be fit for anything."""
        names, literals, weights, arrays = {"": "", INPUT: INPUT}, [], [], {}
        trained = {name for node in self.nodes for name in _trained_operands(node)}
        for name in itertools.chain(*(node.inputs + node.outputs for node in self.nodes)):
            if name not in names:
                value, names[name] = self.values[name], f"v{len(names)}"
                if _is_literal(value):
                    literals.append(_literal(names[name], value))
                elif isinstance(value, np.ndarray):
                    weights.append(Weight(names[name], value.shape, name not in trained))
                    arrays[names[name]] = value

        def renamed(node: Node) -> Node:
            inputs, outputs = (
                tuple(names[x] for x in side) for side in (node.inputs, node.outputs)
            )
            return Node(node.operator, inputs, outputs, node.attributes)

        nodes = tuple(map(renamed, self.nodes))
        return Graph(self.opset, nodes, tuple(literals), tuple(weights), names[output]), arrays


def _needed(nodes: Sequence[onnx.NodeProto], output: str) -> list[onnx.NodeProto]:
    """Those that lead to the output. A critic or a sampler beside it may hold anything."""
    wanted, kept = {output}, []
    for node in reversed(nodes):
        if wanted.intersection(node.output):
            wanted.update(filter(None, node.input))
            kept.append(node)
    computing = [node for node in kept if node.op_type != "Constant"]
    named = {
        n.op_type if n.domain in ("", "ai.onnx") else f"{n.domain}.{n.op_type}" for n in computing
    }
    if strangers := sorted(named - OPERATORS.keys()):
        raise DialacError(f"we have no match for the ONNX operator {', '.join(strangers[:5])}")
    widest = max((len(node.input) + len(node.output) for node in kept), default=0)
    if len(computing) > MOST_NODES or widest > _MOST_OPERANDS:
        raise DialacError(f"the limit is {MOST_NODES:,} nodes, each of {_MOST_OPERANDS} operands")
    return kept[::-1]


def _external_tensors(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    attributes = (each for node in model.graph.node for each in node.attribute)
    tensors = *model.graph.initializer, *(each.t for each in attributes if each.HasField("t"))
    return list(filter(external_data_helper.uses_external_data, tensors))


def _in_folder(model: Path, name: str) -> Path:
    path = (model.parent / name).resolve()
    if not (path.is_relative_to(model.parent.resolve()) and path.is_file()):
        raise DialacError(f"its weights are in {name!r}, which is no file in its folder")
    return path


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return _array(value)
    if isinstance(value, bytes):
        return value.decode()
    return tuple(value) if isinstance(value, list) else value


def _array(tensor: onnx.TensorProto) -> np.ndarray:
    check_size("a tensor", 4 * math.prod(tensor.dims))
    dtype, array = element_type(tensor.data_type), numpy_helper.to_array(tensor)
    return _narrowed(array).astype(dtype)


def _narrowed(array: np.ndarray) -> np.ndarray:
    """To 32 bits, as JAX computes. The largest int64, as a slice's end, stays past the end."""
    if array.dtype == np.int64:
        return np.clip(array, -(2**31) + 1, 2**31 - 1).astype(np.int32)
    return array.astype(np.float32) if array.dtype == np.float64 else array


def _is_literal(value: Any) -> bool:
    """A mask of infinities is no weight, since weights must be finite."""
    if not isinstance(value, np.ndarray):
        return False
    return value.dtype != np.float32 or value.size <= 1 or bool(np.isinf(value).any())


def _literal(name: str, value: np.ndarray) -> Literal:
    if value.size > _MOST_LITERAL_ENTRIES:
        raise DialacError(
            f"it holds {value.size:,} values of {value.dtype}, as quantised weights are"
        )
    return Literal(name, value.dtype.name, value.shape, tuple(value.ravel().tolist()))


def _trained_operands(node: Node) -> tuple[str, ...]:
    if node.operator.endswith("Normalization"):
        return node.inputs[:3]  # A batch norm's statistics come after its scale and bias.
    return node.inputs if node.operator in _TRAINED_OPERANDS else ()


def _equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        inner = list(core.jaxprs_in_params(equation.params))
        yield from itertools.chain(*map(_equations, inner)) if inner else [equation]


def _operations(equation: Any) -> int:
    """Roughly: the entries of its result, times those that go into each."""
    name, params = equation.primitive.name, equation.params
    shapes, each = [var.aval.shape for var in equation.invars], 1
    if name == "conv_general_dilated":
        each = math.prod(shapes[1][1:])
    elif name == "dot_general":
        each = math.prod(shapes[0][axis] for axis in params["dimension_numbers"][0][0])
    elif name in _WINDOWS:
        each = math.prod(params["window_dimensions"])
    padded = 0
    if "padding" in params:  # Padding is written out before the window slides.
        sides = shapes[0][-len(params["padding"]) :]
        grown = (side + sum(pad) for side, pad in zip(sides, params["padding"], strict=True))
        padded = check_size("a padded array", 4 * math.prod((*shapes[0][: -len(sides)], *grown)))
    return padded + each * sum(math.prod(var.aval.shape) for var in equation.outvars)
