"""The work directory: where each stage's files lie, and how finished work is recognised."""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import platform
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import filelock
import jax

import dialac_jax
from dialac_jax import files
from dialac_jax.errors import DialacError
from dialac_jax.files import Arrays, Json

CONFIG, EVALUATION, DIAGNOSIS = "config.json", "evaluation.json", "diagnosis.json"
_MADE_BY = {CONFIG: "run", EVALUATION: "evaluate", DIAGNOSIS: "diagnose"}
_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "envpool", "numpy", "scipy")


class Workdir(NamedTuple):
    path: Path

    def read(self, name: str) -> Json:
        if not (path := self.path / name).is_file():
            raise DialacError(
                f"{self.path} has no {name} yet. Run `dialac {_MADE_BY[name]}` first."
            )
        return files.read_stamped(path, "workdir")

    def write(self, name: str, content: Json) -> None:
        files.write_json(self.path / name, files.stamped("workdir", content))

    def record_config(self, config: Json) -> None:
        versions = {name: importlib.metadata.version(name) for name in _LIBRARIES}
        versions = {
            "dialac_jax": dialac_jax.__version__,
            "source": code_digest(),
            "python": platform.python_version(),
            **versions,
        }
        machine = {"device": jax.devices()[0].device_kind, "matmul_precision": "highest"}
        self.write(CONFIG, {"config": config, "versions": versions, **machine})

    def trace_path(self, name: str) -> Path:
        return self.path / "traces" / f"{file_stem(name)}.safetensors"

    def trace(self, name: str) -> Arrays:
        return files.load_arrays(self.trace_path(name), "trace")[0]

    def holds(self, name: str, inputs: Json) -> bool:
        """Whether this trace was made, whole, from these inputs by this version."""
        try:
            return files.load_header(self.trace_path(name), "trace")["digest"] == _versioned(inputs)
        except (FileNotFoundError, DialacError):
            return False

    def make(self, name: str, inputs: Json, compute: Callable[[], Arrays]) -> None:
        header = {"inputs": inputs, "digest": _versioned(inputs)}
        files.save_arrays(self.trace_path(name), "trace", compute(), header)

    def outdate(self, *names: str) -> None:
        """Removes summaries before their traces change, so that no mix of old and new is read."""
        for name in names:
            (self.path / name).unlink(missing_ok=True)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with exclusive(self.path / ".lock"):
            for left_by_a_kill in self.path.rglob(f".*{files.PARTIAL}"):
                left_by_a_kill.unlink(missing_ok=True)
            yield


class InUse(DialacError):
    """Another process holds the lock."""


@contextlib.contextmanager
def exclusive(path: Path, patience_seconds: float = 0) -> Iterator[None]:
    """A lock that the system frees when its process dies, however that happens."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path, timeout=patience_seconds)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InUse(
            f"Another run is using {path.parent}. Wait for it, or choose another work directory."
        ) from None
    try:
        yield
    finally:
        lock.release()


@functools.cache
def code_digest() -> str:
    """Tells two checkouts of one version apart."""
    sources = sorted(Path(dialac_jax.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:8]


def digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def file_stem(name: str) -> str:
    """A user's name for a condition, made safe for any file system and still its own."""
    safe = re.sub(r"[^a-z0-9_.-]", "_", name.lower())[:80]
    return safe if safe == name else f"{safe}-{digest(name)[:6]}"


def _versioned(inputs: Json) -> str:
    return digest([dialac_jax.__version__, inputs])
