"""The one store of traces. Each carries its provenance, what made it, and a checksum."""

import dataclasses
import functools
import hashlib
import importlib.metadata
import platform
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import traverse_util

import dialac_jax
from dialac_jax import files, sources
from dialac_jax.errors import DialacError
from dialac_jax.files import Arrays, Damaged, Json
from dialac_jax.provenance import Provenance, digest
from dialac_jax.results import version1
from dialac_jax.results.records import Receipt

COMMIT = "commit"
_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "envpool", "numpy", "scipy")


class Stored(NamedTuple):
    """`made_by` has one entry for each set of versions that made some of the episodes."""

    arrays: Arrays
    provenance: Provenance
    made_by: list[Json]


class Store(NamedTuple):
    folder: Path

    def path(self, name: str) -> Path:
        return self.folder / f"{file_stem(name)}.safetensors"

    def missing(self, name: str, wanted: Provenance) -> range:
        """The episodes that are still to make. A trace that has none counts as one."""
        held = self._start_of(name, wanted)
        if held and held.provenance.covers(wanted):
            return range(0)
        return range(held.provenance.amount or 0 if held else 0, wanted.amount or 1)

    def add(self, name: str, wanted: Provenance, record: Any) -> None:
        """Stores the `missing` episodes, after any that are there."""
        arrays, made_by = as_arrays(record), [this_maker()]
        if held := self._start_of(name, wanted):
            arrays = _joined([held.arrays, arrays])
            made_by = [*(maker for maker in held.made_by if maker != this_maker()), this_maker()]
        header = {"provenance": wanted._asdict(), "made_by": made_by}
        files.save_arrays(self.path(name), "trace", arrays, header)

    def open(self, name: str, receipt: Receipt) -> Stored:
        """The episodes that the receipt stands for. Refuses a trace that is no longer those."""
        stored = self._read(name)
        has_enough = (stored.provenance.amount or 0) >= (receipt.episodes or 0)
        if receipt.key and not (stored.provenance.key == receipt.key and has_enough):
            raise Damaged(f"{self.path(name)} is not the trace that these results came from.")
        if receipt.episodes is None:
            return stored
        return stored._replace(arrays={k: x[: receipt.episodes] for k, x in stored.arrays.items()})

    def load[T](self, name: str, receipt: Receipt, record: type[T]) -> T:
        return from_arrays(self.open(name, receipt).arrays, record, self.path(name))

    def _start_of(self, name: str, wanted: Provenance) -> Stored | None:
        """What is there and whole of this very recipe."""
        try:
            held = self._read(name)
        except DialacError:
            return None
        return held if held.provenance.key == wanted.key else None

    def _read(self, name: str) -> Stored:
        if not (path := self.path(name)).is_file():
            raise Damaged(f"{path} is missing.")
        arrays, header = files.load_arrays(path, "trace")
        if header["format_version"] == 1:
            return Stored(version1.trace(path, arrays), Provenance(header["inputs"]), [])
        try:
            return Stored(arrays, Provenance(**header["provenance"]), header["made_by"])
        except (KeyError, TypeError) as error:
            raise Damaged(f"{path} is damaged: it does not say what made it.") from error


def receipt_for(provenance: Provenance) -> Receipt:
    return Receipt(provenance.key, provenance.amount)


def as_arrays(record: Any) -> Arrays:
    flat = traverse_util.flatten_dict(dataclasses.asdict(record), sep="/")
    return {name: np.asarray(array) for name, array in flat.items() if array is not None}


def from_arrays[T](arrays: Arrays, record: type[T], origin: files.PathLike = "A trace") -> T:
    return files.as_record(origin, traverse_util.unflatten_dict(arrays, sep="/"), record)


def stacked[T](episodes: Sequence[T]) -> T:
    """One record of all, from a record for each episode."""
    rows = [{name: x[None] for name, x in as_arrays(each).items()} for each in episodes]
    return from_arrays(_joined(rows), type(episodes[0]))


def _joined(parts: list[Arrays]) -> Arrays:
    def join(*arrays: np.ndarray) -> np.ndarray:
        shape = np.max([x.shape for x in arrays], axis=0)
        gaps = ([(0, 0), *((0, n) for n in shape[1:] - x.shape[1:])] for x in arrays)
        return np.concatenate([np.pad(x, gap) for x, gap in zip(arrays, gaps, strict=True)])

    return jax.tree.map(join, *parts)


@functools.cache
def this_maker() -> Json:
    """`source` tells two checkouts of one version apart."""
    code = b"".join(path.read_bytes() for path in sorted(sources.PACKAGE.rglob("*.py")))
    return {
        "dialac_jax": dialac_jax.__version__,
        "source": hashlib.sha256(code).hexdigest()[:8],
        **({COMMIT: commit} if (commit := _commit()) else {}),
        "python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in _LIBRARIES},
        "device": jax.devices()[0].device_kind,
    }


def _commit() -> str | None:
    """Of the clone that the package runs from. An installed copy has only its `source`."""
    if not (sources.PACKAGE.parent / ".git").exists():
        return None
    command = ["git", "describe", "--always", "--abbrev=12", "--exclude=*", "--dirty=-modified"]
    try:
        answer = subprocess.run(command, cwd=sources.PACKAGE, capture_output=True, text=True)
    except OSError:
        return None
    return answer.stdout.strip() or None


def file_stem(name: str) -> str:
    """A user's name for a condition, made safe for any file system and still its own."""
    safe = re.sub(r"[^a-z0-9_.-]", "_", name.lower())[:80]
    return safe if safe == name else f"{safe}-{digest(name)[:6]}"
