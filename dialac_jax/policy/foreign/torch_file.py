"""Reads what `torch.save` wrote, without PyTorch and without running anything from the file."""

import collections
import io
import math
import pickle
import zipfile
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple

import ml_dtypes
import numpy as np

from dialac_jax.errors import DialacError

MAX_BYTES = 1 << 30  # A Rainbow checkpoint with its optimizer is under a fifth of this.
LEGACY_MAGIC = bytes.fromhex("8a0a6cfc9c46f9206aa85019")

_DTYPES = {
    "Double": np.float64,
    "Float": np.float32,
    "Half": np.float16,
    "BFloat16": ml_dtypes.bfloat16,
    "Long": np.int64,
    "Int": np.int32,
    "Short": np.int16,
    "Char": np.int8,
    "Byte": np.uint8,
    "Bool": np.bool_,
}


class _Storage(NamedTuple):
    key: str
    dtype: np.dtype


class _Tensor(NamedTuple):
    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    """Builds containers and descriptions of tensors, and refuses every other name."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        self.dtypes: dict[str, np.dtype] = {}

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name.removesuffix("Storage") in _DTYPES:
            return np.dtype(_DTYPES[name.removesuffix("Storage")])
        allowed = {
            ("collections", "OrderedDict"): collections.OrderedDict,
            ("torch._utils", "_rebuild_tensor_v2"): lambda *args: _Tensor(*args[:4]),
            ("torch._utils", "_rebuild_parameter"): lambda tensor, *_: tensor,
        }
        if (module, name) not in allowed:
            raise DialacError(
                f"it pickles a Python object ({module}.{name}), and we load only weights. "
                "Save the network with torch.save(model.state_dict(), path)"
            )
        return allowed[module, name]

    def persistent_load(self, reference: Any) -> _Storage:
        _, dtype, key, *_ = reference
        self.dtypes[key] = dtype
        return _Storage(key, dtype)


def read_zip(archive: zipfile.ZipFile) -> Any:
    """PyTorch's format since 1.6: a pickle, and one member for each storage."""
    (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
    folder = name.removesuffix("data.pkl")
    content = _Unpickler(io.BytesIO(archive.read(name))).load()
    return _with_arrays(content, lambda key: archive.read(f"{folder}data/{key}"))


def read_legacy(file: BinaryIO) -> Any:
    """The older format: five pickles, then each storage behind its length."""
    for _ in ("magic number", "protocol", "system"):
        _Unpickler(file).load()
    unpickler = _Unpickler(file)
    content, storages = unpickler.load(), {}
    for key in _Unpickler(file).load():
        size = int.from_bytes(file.read(8), "little") * unpickler.dtypes[key].itemsize
        storages[key] = file.read(check_size("a tensor", size))
        if len(storages[key]) != size:
            raise EOFError("the file ends inside a tensor")
    return _with_arrays(content, storages.__getitem__)


def check_size(what: str, size: int) -> int:
    if size > MAX_BYTES:
        raise DialacError(f"{what} takes {size:,} bytes, and the limit is {MAX_BYTES:,}")
    return size


def _with_arrays(content: Any, read: Callable[[str], bytes]) -> Any:
    """Replaces the tensors in nested dicts by read-only arrays. Lists hold no weights."""
    if isinstance(content, dict):
        return {key: _with_arrays(value, read) for key, value in content.items()}
    if not isinstance(content, _Tensor):
        return content
    dtype, size = content.storage.dtype, content.storage.dtype.itemsize
    check_size("a tensor", math.prod(content.shape) * size)
    # NumPy checks that the offset, shape and strides stay inside the buffer.
    strides = [stride * size for stride in content.strides]
    return np.ndarray(
        content.shape, dtype, read(content.storage.key), content.offset * size, strides
    )
