"""How a host is shared among the workers of a sweep."""

import importlib.util
import os
import shutil
import subprocess
from typing import NamedTuple

from dialac_jax.host import free_memory, usable_cores

_GPU_SHARE = 0.9
_MEMORY, _OLD_MEMORY = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"

# Without these, the hosts of a TPU pod wait for each other to start one program together.
_TPU_HOST_ALONE = {
    "TPU_PROCESS_BOUNDS": "1,1,1",
    "TPU_HOST_BOUNDS": "1,1,1",
    "TPU_WORKER_ID": "0",
    "CLOUD_TPU_TASK_ID": "0",
    "TPU_WORKER_HOSTNAMES": "localhost",
}


class Allocation(NamedTuple):
    """One worker's part of the host. A variable that is None is removed."""

    cores: list[int]
    environment: dict[str, str | None]


def allocations(workers: int | None, jobs: int, job_bytes: float) -> list[Allocation]:
    """By default a worker for each GPU, one for a TPU host, or one a core as memory allows."""
    cores, gpus, has_tpu = usable_cores(), _gpus(), bool(importlib.util.find_spec("libtpu"))
    fitting = free_memory() // job_bytes
    usual = 1 if has_tpu else len(gpus) or min(len(cores), int(fitting))
    count = max(1, min(workers or usual, jobs))
    alone = _TPU_HOST_ALONE if has_tpu else {}
    return [
        Allocation(_share(cores, i, count), {**_gpu_settings(gpus, i, count), **alone})
        for i in range(count)
    ]


def _share[T](items: list[T], index: int, count: int) -> list[T]:
    return items[index % len(items) :: count]


def _gpu_settings(gpus: list[str], index: int, count: int) -> dict[str, str | None]:
    """JAX would take three quarters of every card's memory for the first process."""
    if not gpus:  # submitit hides all cards, also those that we cannot list and JAX can.
        return {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES")}
    whole = float(os.environ.get(_MEMORY) or os.environ.get(_OLD_MEMORY) or _GPU_SHARE)
    return {
        "CUDA_VISIBLE_DEVICES": ",".join(_share(gpus, index, count)),
        _MEMORY: f"{whole / -(-count // len(gpus)):.2f}",
        _OLD_MEMORY: None,  # JAX refuses to have both.
    }


def _gpus() -> list[str]:
    """The driver is asked, since WSL and some containers have no /dev/nvidia0."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in listed.split(",") if name not in ("", "-1")]
    if not shutil.which("nvidia-smi"):
        return []
    command = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
    answer = subprocess.run(command, capture_output=True, text=True)
    return [] if answer.returncode else answer.stdout.split()
