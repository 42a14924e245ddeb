"""Reads what `torch.save` wrote, without PyTorch and without running anything from the file."""

import functools
import io
import math
import zipfile
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from dialac_jax.errors import DialacError
from dialac_jax.policy.foreign.limits import check_size
from dialac_jax.policy.foreign.pickles import InertUnpickler, Pickled, with_arrays

LEGACY_MAGIC = bytes.fromhex("8a0a6cfc9c46f9206aa85019")

_BIG_ENDIAN = "it was written on a big-endian machine. Load it in PyTorch and save it again"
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


def read_zip(archive: zipfile.ZipFile) -> Any:
    """PyTorch's format since 1.6: a pickle, and one member for each storage."""
    (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
    folder = name.removesuffix("data.pkl")
    if (
        f"{folder}byteorder" in archive.namelist()
        and archive.read(f"{folder}byteorder") != b"little"
    ):
        raise DialacError(_BIG_ENDIAN)
    unpickler = InertUnpickler(io.BytesIO(archive.read(name)))
    read = functools.cache(lambda key: archive.read(f"{folder}data/{key}"))
    return with_arrays(unpickler.load(), functools.partial(_tensor, unpickler, read))


def read_legacy(file: io.BytesIO) -> Any:
    """The older format: five pickles, then each storage behind its length."""
    _magic, _protocol, system = (InertUnpickler(file).load() for _ in range(3))
    if not system["little_endian"]:
        raise DialacError(_BIG_ENDIAN)
    unpickler = InertUnpickler(file)
    content, storages = unpickler.load(), {}
    for key in InertUnpickler(file).load():
        size = int.from_bytes(file.read(8), "little") * _dtype(unpickler.storages[key]).itemsize
        storages[key] = file.read(check_size("a tensor", size))
        if len(storages[key]) != size:
            raise EOFError("the file ends inside a tensor")
    return with_arrays(content, functools.partial(_tensor, unpickler, storages.__getitem__))


def _dtype(storage_class: type[Pickled]) -> np.dtype:
    return np.dtype(_DTYPES[storage_class.origin.rpartition(".")[2].removesuffix("Storage")])


def _tensor(
    unpickler: InertUnpickler,
    read: Callable[[str], bytes],
    key: str,
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
) -> np.ndarray:
    dtype = _dtype(unpickler.storages[key])
    check_size("a tensor", math.prod(shape) * dtype.itemsize)
    # NumPy checks that the offset, shape and strides stay inside the buffer.
    steps = [stride * dtype.itemsize for stride in strides]
    return np.ndarray(shape, dtype, read(key), offset * dtype.itemsize, steps)
