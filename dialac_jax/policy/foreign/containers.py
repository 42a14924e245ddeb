"""Recognises a checkpoint's container by its content, and opens it."""

import io
import json
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
from flax import serialization

from dialac_jax.errors import DialacError
from dialac_jax.files import HEADER_KEY
from dialac_jax.policy.foreign import torch_file

_PICKLE = b"\x80"
_MSGPACK_MAPS = range(0x81, 0x90)


class Container(NamedTuple):
    kind: str  # "ours", "sb3", "torch" or "flax"
    content: Any = None
    settings: Any = None


def open_container(path: Path) -> Container:
    torch_file.check_size("the file", path.stat().st_size)
    with path.open("rb") as file:
        start = file.read(16)
        file.seek(0)
        if start.startswith(b"PK"):
            archive = _bounded_zip(file)
            if "policy.pth" not in archive.namelist():
                return Container("torch", torch_file.read_zip(archive))
            weights = _open_torch(io.BytesIO(archive.read("policy.pth")))
            return Container("sb3", weights, json.loads(archive.read("data")))
        if torch_file.LEGACY_MAGIC in start:
            return Container("torch", torch_file.read_legacy(file))
        if start[8:9] == b"{":
            return _open_safetensors(path)
        if start.startswith(_PICKLE) and b"online_params" in file.read():
            raise DialacError("it is a Dopamine checkpoint, whose padded convolutions we lack")
        if start and start[0] in _MSGPACK_MAPS:
            return Container("flax", serialization.msgpack_restore(file.read()))
    raise DialacError(
        "it is empty, truncated, or none of: a dialac_jax policy, a Stable-Baselines3 zip, "
        "a PyTorch state dict, a Flax msgpack file"
    )


def _open_torch(file: io.BytesIO) -> Any:
    if file.getvalue().startswith(b"PK"):
        return torch_file.read_zip(_bounded_zip(file))
    return torch_file.read_legacy(file)


def _bounded_zip(file: Any) -> zipfile.ZipFile:
    archive = zipfile.ZipFile(file)
    # With its own index cut off, an archive would open as the last one stored inside it.
    if all(member.header_offset for member in archive.infolist()):
        raise DialacError("it is truncated")
    torch_file.check_size("the unpacked archive", sum(m.file_size for m in archive.infolist()))
    return archive


def _open_safetensors(path: Path) -> Container:
    with safetensors.safe_open(path, "numpy") as file:
        if HEADER_KEY in (file.metadata() or {}):
            return Container("ours")
        if "CNN_0,Conv_0,kernel" in file.keys():  # noqa: SIM118
            raise DialacError("it is a PQN checkpoint, whose layer normalisation we lack")
    raise DialacError("it is a safetensors file that dialac_jax did not write")
