"""Runs a sweep's unfinished jobs on this machine. This process itself never takes a device."""

import contextlib
import os
import re
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import submitit

from dialac_jax.errors import DialacError, check_range
from dialac_jax.host import usable_cores
from dialac_jax.results import manifest
from dialac_jax.sweep.allocation import Allocation, allocations
from dialac_jax.sweep.plan import Job, Plan
from dialac_jax.sweep.submission import (
    begin,
    most_bytes,
    new_log_folder,
    note_submission,
    task_for,
    unfinished,
)
from dialac_jax.terminal import duration, say

_NO_LIMIT_MINUTES = 10**7
_POLL_SECONDS = 0.2
_STDERR = 2


class _Running(NamedTuple):
    job: Job
    allocation: Allocation
    handle: Any


def shard_of(jobs: list[Job], shard: str) -> list[Job]:
    """Every n-th job from the i-th, for "i/n"."""
    if not (parts := re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", shard)):
        raise DialacError(f"A shard is written i/n, such as 0/4, not {shard!r}.")
    index, count = map(int, parts.groups())
    if index >= count:
        raise DialacError(f"Shards count from 0, so i must be less than n in {shard!r}.")
    return jobs[index::count]


def run_locally(plan: Plan, folder: Path, jobs: list[Job], workers: int | None = None) -> None:
    """Returns when each of `jobs` has ended. One that fails does not stop the others."""
    if workers is not None:
        check_range("workers", workers, 1, whole=True)
    waiting, logs = begin(plan, folder, jobs), new_log_folder(folder)
    free = allocations(workers, len(waiting), most_bytes(waiting))
    if not waiting:
        return
    say(f"Running {len(waiting)} jobs, {len(free)} at a time. Progress is in {logs}.")
    executor = submitit.LocalExecutor(logs)
    executor.update_parameters(timeout_min=_NO_LIMIT_MINUTES, stderr_to_stdout=True)
    running: list[_Running] = []
    with _cancelling(running):
        while waiting or running:
            if waiting and free:
                job = waiting.pop(0)
                if unfinished(folder, [job]):  # Another launcher may have taken it meanwhile.
                    allocation = free.pop(0)
                    task = task_for(job, folder, allocation.environment)
                    task.note(manifest.QUEUED)
                    with _pinned(allocation.cores), _errors_to(logs / "errors.log"):
                        handle = executor.submit(task)
                    running.append(_Running(job, allocation, handle))
                    note_submission(folder, job, handle)
            for ended in [each for each in running if each.handle.done()]:
                running.remove(ended)
                free.append(ended.allocation)
                (status,) = manifest.statuses(folder, [ended.job.entry])
                outcome = status.detail or f"It took {duration(status.seconds)}."
                say(f"{status.entry.name}: {status.state}. {outcome}")
            time.sleep(_POLL_SECONDS * bool(running))


@contextlib.contextmanager
def _pinned(cores: list[int]) -> Iterator[None]:
    """A child inherits these cores, and XLA and the emulator size their thread pools by them."""
    pin, before = getattr(os, "sched_setaffinity", lambda *_: None), usable_cores()
    pin(0, cores)
    try:
        yield
    finally:
        pin(0, before)


@contextlib.contextmanager
def _errors_to(path: Path) -> Iterator[None]:
    """A child inherits this too. submitit's supervisor answers Ctrl-C with a traceback."""
    with path.open("a") as log, os.fdopen(os.dup(_STDERR), "w") as before:
        os.dup2(log.fileno(), _STDERR)
        try:
            yield
        finally:
            os.dup2(before.fileno(), _STDERR)


@contextlib.contextmanager
def _cancelling(running: list[_Running]) -> Iterator[None]:
    """Stops the workers when the launcher stops. SIGTERM, as Kubernetes sends, acts as Ctrl-C."""
    # Workers are cancelled by SIGINT, which they would ignore under a shell's background job.
    stops = signal.SIGTERM, signal.SIGINT
    previous = {number: signal.signal(number, signal.default_int_handler) for number in stops}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        for each in running:
            each.handle.cancel()
        while not all(each.handle.done() for each in running):
            time.sleep(_POLL_SECONDS)
