"""Reads a pickle without importing or calling anything that it names.

Every class and function becomes an inert `Pickled` that only notes what it was given. Those that
describe an array are then turned into one.
"""

import io
import math
import pickle
import pickletools
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from dialac_jax.errors import DialacError
from dialac_jax.policy.foreign.limits import check_size


class Pickled:
    """What the file would have built: `origin(*arguments)`, and then given `state`."""

    origin: ClassVar[str]
    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: Any, **named: Any) -> "Pickled":
        made = super().__new__(cls)
        made.arguments = arguments
        return made

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        """Its items and those of `append` hold no weights."""

    def append(self, item: Any) -> None:
        pass

    @property
    def name(self) -> str:
        return self.origin.rpartition(".")[2]


class _Mapping(dict[Any, Any]):
    """An OrderedDict. PyTorch gives it attributes, which a plain dict would refuse."""


class InertUnpickler(pickle.Unpickler):
    """`storages` are PyTorch's, by key, each with the stand-in for its class."""

    def __init__(self, file: io.BytesIO) -> None:
        # Python would set aside whatever memory a damaged length or index asks for. Stepping
        # through the opcodes first checks each length against the bytes that are there.
        start = file.tell()
        for count, (opcode, argument, _) in enumerate(pickletools.genops(file)):
            if opcode.name.endswith("PUT") and int(argument or 0) > count + 1:
                raise pickle.UnpicklingError("it refers to more objects than it holds")
        file.seek(start)
        super().__init__(file)
        self.storages: dict[str, type[Pickled]] = {}

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return type(name, (_Mapping,), {})
        return type("Pickled", (Pickled,), {"origin": f"{module}.{name}"})

    def persistent_load(self, reference: Any) -> Any:
        kind, storage_class, key, *_ = reference
        if kind == "module":  # The older format refers so to a whole model's classes.
            return storage_class
        self.storages[key] = storage_class
        return key


def with_arrays(content: Any, tensor: Callable[..., np.ndarray] | None = None) -> Any:
    """Puts arrays in place of their descriptions, in nested dicts. Lists hold no weights.

    Args:
        tensor: builds one of PyTorch's from its storage's key, its offset, shape and strides.
    """
    done: dict[int, Any] = {}  # A pickle can refer to one dict more often than it has bytes.

    def convert(value: Any) -> Any:
        if id(value) not in done:
            done[id(value)] = converted(value)
        return done[id(value)]

    def converted(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: convert(item) for key, item in value.items()}
        if not isinstance(value, Pickled):
            return value
        if value.name == "_rebuild_tensor_v2" and tensor:
            return tensor(*value.arguments[:4])
        if value.name in ("_rebuild_parameter", "FrozenDict") and value.arguments:
            return convert(value.arguments[0])
        return _as_numpy(value) if value.origin.startswith(("numpy.", "jax.")) else value

    return convert(content)


def _as_numpy(value: Pickled) -> Any:
    if value.name == "scalar":
        return _array((), value.arguments[0], False, value.arguments[1]).item()
    if value.name == "_frombuffer":
        data, dtype, shape, order, *_ = value.arguments
        return _array(shape, dtype, order == "F", data)
    if value.name == "_reconstruct":
        return _array(*value.state[1:])
    if value.name in ("_reconstruct_array", "reconstruct_device_array"):
        return _array(*value.arguments[2][1:])
    return value


def _array(shape: tuple[int, ...], dtype: Pickled, is_fortran: bool, data: Any) -> np.ndarray:
    code, byte_order = dtype.arguments[0], dtype.state[1]
    if (kind := np.dtype(f"{byte_order}{code}")).kind not in "biuf":
        raise DialacError(f"it holds an array of {kind}, and we load only numbers")
    check_size("an array", math.prod(shape) * kind.itemsize)
    if isinstance(data, Pickled):  # Protocol 2 has no bytes, and writes them as text.
        data = data.arguments[0].encode("latin-1") if data.arguments else b""
    return np.frombuffer(data, kind).reshape(shape, order="F" if is_fortran else "C")
