"""What runs in a job's own process, and how a host is shared among several."""

import contextlib
import dataclasses
import importlib.util
import os
import time
from pathlib import Path
from typing import NamedTuple, TypeVar

from submitit.helpers import Checkpointable

from dialac_jax.errors import DialacError
from dialac_jax.files import Json
from dialac_jax.host import free_memory, usable_cores
from dialac_jax.results import manifest
from dialac_jax.results.workdir import InUse, exclusive
from dialac_jax.stages.pipeline import run_stages

T = TypeVar("T")

_LOCK_SECONDS = 5  # A look at the status holds the lock for a moment.
_GPU_SHARE = 0.9


class Allocation(NamedTuple):
    """One worker's part of the host."""

    cores: list[int]
    environment: dict[str, str]


@dataclasses.dataclass
class Task(Checkpointable):
    """Slurm requeues it as it is, since all its progress is in its work directory."""

    folder: Path
    inputs: str
    config: Json
    overrides: Json
    environment: dict[str, str] = dataclasses.field(default_factory=dict)

    def __call__(self) -> None:
        os.environ.update(self.environment)  # JAX reads these when it first needs a device.
        with contextlib.suppress(InUse), exclusive(self.folder / manifest.JOB_LOCK, _LOCK_SECONDS):
            self._run()

    def note(
        self, state: str, cause: str = "", seconds: float = 0, core_seconds: float = 0
    ) -> None:
        before = manifest.read_note(self.folder / manifest.RECORD)
        times = {"seconds": seconds, "core_seconds": core_seconds}
        times = {name: round(before.get(name, 0) + more, 1) for name, more in times.items()}
        record = {"state": state, "cause": cause, "inputs": self.inputs, **times}
        manifest.write_note(self.folder / manifest.RECORD, record)

    def _run(self) -> None:
        from dialac_jax.report.page import write_report  # The launcher has no need of it.

        began, state, cause = time.monotonic(), manifest.FAILED, "It was stopped."
        self.note(manifest.RUNNING)
        try:
            write_report(run_stages(self.config, self.overrides, self.folder))
            state, cause = manifest.DONE, ""
        except Exception as error:
            kind = "" if isinstance(error, DialacError | OSError) else f"{type(error).__name__}: "
            cause = kind + " ".join(str(error).split())[:500]
            raise
        finally:
            self.note(state, cause, time.monotonic() - began, time.process_time())


def allocations(workers: int | None, jobs: int, job_bytes: float) -> list[Allocation]:
    """By default a worker for each GPU, one for a TPU host, or one a core as memory allows."""
    cores, gpus = usable_cores(), _gpus()
    fitting = free_memory() // job_bytes
    usual = 1 if importlib.util.find_spec("libtpu") else len(gpus) or min(len(cores), int(fitting))
    count = max(1, min(workers or usual, jobs))
    return [
        Allocation(_share(cores, i, count), _gpu_settings(gpus, i, count)) for i in range(count)
    ]


def _share(items: list[T], index: int, count: int) -> list[T]:
    return items[index % len(items) :: count]


def _gpu_settings(gpus: list[str], index: int, count: int) -> dict[str, str]:
    """JAX would take three quarters of every card's memory for the first process."""
    if not gpus:
        return {}
    return {
        "CUDA_VISIBLE_DEVICES": ",".join(_share(gpus, index, count)),
        "XLA_PYTHON_CLIENT_MEM_FRACTION": f"{_GPU_SHARE / -(-count // len(gpus)):.2f}",
    }


def _gpus() -> list[str]:
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in listed.split(",") if name not in ("", "-1")]
    return [str(i) for i, _ in enumerate(Path("/dev").glob("nvidia[0-9]*"))]
