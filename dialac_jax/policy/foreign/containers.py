"""Recognises a checkpoint's container by its content, and opens it."""

import io
import json
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.numpy
from flax import serialization

from dialac_jax.errors import DialacError
from dialac_jax.files import HEADER_KEY
from dialac_jax.policy.foreign import exporting, torch_file
from dialac_jax.policy.foreign.exporting import export_instead
from dialac_jax.policy.foreign.limits import check_size
from dialac_jax.policy.foreign.pickles import InertUnpickler, with_arrays

_PICKLE, _ONNX = b"\x80", b"\x08"
_MSGPACK_MAPS = range(0x81, 0x90)

# What we name and do not read: by a file's first bytes, a member of its zip, or a folder's file.
_BY_BYTES = {
    (0, b"\x89HDF"): ("an HDF5 file, as Keras writes", exporting.KERAS),
    (4, b"TFL3"): ("a TensorFlow Lite model", exporting.TFLITE),
    (0, b"\x08\x01\x12"): ("a TensorFlow SavedModel", exporting.SAVED_MODEL),
}
_BY_MEMBER = {
    "model.weights.h5": ("a Keras model", exporting.KERAS),
    "constants.pkl": ("a TorchScript program", exporting.TORCHSCRIPT),
    "archive_format": ("a program from torch.export", exporting.TORCH_EXPORT),
    "saved_model.pb": ("a TensorFlow SavedModel", exporting.SAVED_MODEL),
    "_CHECKPOINT_METADATA": ("an Orbax checkpoint", exporting.FLAX),
    "_METADATA": ("an Orbax checkpoint", exporting.FLAX),
}


class Container(NamedTuple):
    """`kind` is "ours", "onnx", "sb3", "torch", "safetensors", "msgpack" or "pickle"."""

    kind: str
    content: Any = None
    settings: Any = None


def open_container(path: Path) -> Container:
    if path.is_dir():
        _refuse_by_member([each.name for each in (*path.glob("*"), *path.glob("*/_*METADATA"))])
        raise DialacError("it is a folder with no policy.safetensors in it")
    check_size("the file", path.stat().st_size)
    with path.open("rb") as file:
        start = file.read(16)
        file.seek(0)
        # It starts with its header's length, which can spell any other format's first bytes.
        if start[8:10] == b'{"' and int.from_bytes(start[:8], "little") < 1 << 32:
            return _open_safetensors(path)
        for (at, magic), (name, lines) in _BY_BYTES.items():
            if start[at:].startswith(magic):
                raise export_instead(f"it is {name}", lines)
        if start.startswith(b"PK"):
            return _open_zip(_bounded_zip(file))
        if torch_file.LEGACY_MAGIC in start:
            return Container("torch", torch_file.read_legacy(io.BytesIO(file.read())))
        if start.startswith(_PICKLE):
            return Container("pickle", with_arrays(InertUnpickler(io.BytesIO(file.read())).load()))
        if start.startswith(_ONNX):
            return Container("onnx")
        if start and start[0] in _MSGPACK_MAPS:
            return Container("msgpack", serialization.msgpack_restore(file.read()))
    if start.startswith(b"version https://"):
        raise DialacError(
            "it is only Git LFS's pointer to the file. Fetch that with `git lfs pull`"
        )
    raise DialacError(
        "it is empty, truncated, or none of: a dialac_jax policy, an ONNX model, a "
        "Stable-Baselines3 zip, a PyTorch state dict, a Flax msgpack file"
    )


def is_onnx(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(1) == _ONNX and open_container(path).kind == "onnx"


def _open_zip(archive: zipfile.ZipFile) -> Container:
    names = archive.namelist()
    _refuse_by_member([name.rpartition("/")[2] for name in names])
    if "policy.pth" in names:
        weights = _open_torch(io.BytesIO(archive.read("policy.pth")))
        return Container("sb3", weights, json.loads(archive.read("data")))
    if not any(name.endswith("/data.pkl") for name in names):
        raise DialacError(f"it is a zip of {', '.join(names[:3])}, and no checkpoint that we know")
    return Container("torch", torch_file.read_zip(archive))


def _refuse_by_member(names: list[str]) -> None:
    for member, (name, lines) in _BY_MEMBER.items():
        if member in names:
            raise export_instead(f"it is {name}", lines)


def _open_torch(file: io.BytesIO) -> Any:
    if file.getvalue().startswith(b"PK"):
        return torch_file.read_zip(_bounded_zip(file))
    return torch_file.read_legacy(file)


def _bounded_zip(file: Any) -> zipfile.ZipFile:
    archive = zipfile.ZipFile(file)
    # With its own index cut off, an archive would open as the last one stored inside it.
    if all(member.header_offset for member in archive.infolist()):
        raise DialacError("it is truncated")
    check_size("the unpacked archive", sum(m.file_size for m in archive.infolist()))
    return archive


def _open_safetensors(path: Path) -> Container:
    with safetensors.safe_open(path, "numpy") as file:
        if HEADER_KEY in (file.metadata() or {}):
            return Container("ours")
    return Container("safetensors", safetensors.numpy.load_file(path))
