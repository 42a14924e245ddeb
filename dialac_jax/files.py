"""Atomic writes, and the safetensors container that all our stored arrays share."""

import csv
import hashlib
import io
import json
import os
import secrets
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import ArrayLike

from dialac_jax.errors import DialacError

PathLike = str | os.PathLike[str]
Json = dict[str, Any]
Arrays = dict[str, np.ndarray]

# A reader opens every version of its format up to this one.
FORMAT_VERSIONS = {"policy": 2, "checkpoint": 1, "trace": 2, "monitor": 2, "workdir": 2, "sweep": 1}
HEADER_KEY = "dialac_jax"
PARTIAL = ".dialac-partial"


class Damaged(DialacError):
    """A file that is not as it was written. What can be made again is."""


def write_atomically(path: PathLike, content: bytes | str) -> None:
    """A reader sees the old file or the whole new one, whenever this process dies."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{secrets.token_hex(8)}{PARTIAL}")  # Two writers never share one.
    try:
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:  # A full disk's error names no file.
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def stamped(kind: str, header: Json) -> Json:
    return {"format": kind, "format_version": FORMAT_VERSIONS[kind], **header}


def check_stamp(path: PathLike, kind: str, header: Json) -> Json:
    if header.get("format") != kind:
        raise DialacError(f"{path} is not a dialac_jax {kind} file.")
    if not isinstance(header.get("format_version"), int):
        raise Damaged(f"{path} is damaged: it has no format_version.")
    if header["format_version"] > FORMAT_VERSIONS[kind]:
        raise DialacError(f"{path} was written by a newer dialac_jax. Upgrade to open it.")
    return header


def save_arrays(path: PathLike, kind: str, arrays: Mapping[str, ArrayLike], header: Json) -> None:
    """Stores host copies, so the file opens on any device."""
    tensors = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    metadata = {HEADER_KEY: json.dumps(stamped(kind, header) | {"checksum": _checksum(tensors)})}
    write_atomically(path, safetensors.numpy.save(tensors, metadata))


def load_header(path: PathLike, kind: str) -> Json:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = json.loads((file.metadata() or {}).get(HEADER_KEY, "{}"))
    except (safetensors.SafetensorError, ValueError) as error:
        raise Damaged(f"{path} is truncated or damaged ({error}).") from error
    return check_stamp(path, kind, header)


def load_arrays(path: PathLike, kind: str) -> tuple[dict[str, np.ndarray], Json]:
    header, arrays = load_header(path, kind), safetensors.numpy.load_file(path)
    if "checksum" in header and header["checksum"] != _checksum(arrays):
        raise Damaged(f"{path} is damaged: its arrays do not match their checksum.")
    return arrays, header


def _checksum(arrays: Arrays) -> str:
    total = hashlib.sha256()
    for name in sorted(arrays):
        total.update(f"{name} {arrays[name].dtype} {arrays[name].shape}".encode())
        total.update(arrays[name].tobytes())
    return total.hexdigest()[:16]


def as_record[T](path: PathLike, content: Any, record: type[T]) -> T:
    """What a file holds as a typed record, with every field checked."""
    try:
        return msgspec.convert(content, record)
    except msgspec.ValidationError as error:
        raise Damaged(f"{path} is damaged: {error}.") from error


def write_json(path: PathLike, content: Any) -> None:
    write_atomically(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def read_json(path: PathLike) -> Any:
    try:
        return json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise Damaged(f"{path} is not valid JSON ({error}).") from error


def read_stamped(path: PathLike, kind: str) -> Json:
    content = read_json(path)
    return check_stamp(path, kind, content if isinstance(content, dict) else {})


def write_csv(path: PathLike, rows: Iterable[Mapping[str, Any]]) -> None:
    write_atomically(path, as_csv(rows))


def as_csv(rows: Iterable[Mapping[str, Any]]) -> str:
    """Rows that share their keys. None and NaN become empty cells."""
    cells = [{name: _cell(value) for name, value in row.items()} for row in rows]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(cells[0]) if cells else [], lineterminator="\n")
    writer.writeheader()
    writer.writerows(cells)
    return text.getvalue()


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        # A spreadsheet would run such a cell as a formula.
        return f"'{value}" if value.startswith(("=", "+", "-", "@", "\t", "\r")) else value
    if isinstance(value, float | np.floating):
        return "" if np.isnan(value) else f"{value:.8g}"
    return value
