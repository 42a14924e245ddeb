"""Submits a sweep's unfinished jobs through submitit. This process never takes a device."""

import contextlib
import math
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
from dialac_jax.results.manifest import DONE, FAILED, WAITING
from dialac_jax.results.workdir import CONFIG
from dialac_jax.sweep.plan import Job, Plan
from dialac_jax.sweep.worker import Allocation, Task, allocations
from dialac_jax.terminal import duration, say

LOGS = "logs"
_SLURM = {"job_name": "dialac", "time": 240, "cpus_per_task": 2}
_MOST_REQUEUES = 100  # After a time limit. submitit's own default is three.
_NO_LIMIT_MINUTES = 10**7
_JOB_BYTES = 3e9  # Besides replay.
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
    waiting = _begin(plan, folder, jobs)
    free = allocations(workers, len(waiting), _most_bytes(waiting))
    if waiting:
        say(f"Running {len(waiting)} jobs, {len(free)} at a time. Progress is in {folder / LOGS}.")
    executor = submitit.LocalExecutor(folder.resolve() / LOGS)
    executor.update_parameters(timeout_min=_NO_LIMIT_MINUTES, stderr_to_stdout=True)
    running: list[_Running] = []
    with _cancelling(running):
        while waiting or running:
            if waiting and free:
                job = waiting.pop(0)
                if _unfinished(folder, [job]):  # Another launcher may have taken it meanwhile.
                    allocation = free.pop(0)
                    with _pinned(allocation.cores), _errors_to(folder / LOGS / "errors.log"):
                        handle = executor.submit(_task(job, folder, allocation.environment))
                    running.append(_Running(job, allocation, handle))
                    _note_submission(folder, job, handle)
            for ended in [each for each in running if each.handle.done()]:
                running.remove(ended)
                free.append(ended.allocation)
                (status,) = manifest.statuses(folder, [ended.job.entry])
                outcome = status.detail or f"It took {duration(status.seconds)}."
                say(f"{status.entry.name}: {status.state}. {outcome}")
            time.sleep(_POLL_SECONDS * bool(running))


def submit_to_slurm(plan: Plan, folder: Path) -> None:
    """Submits one array and returns. Jobs that are done, queued or running are left alone."""
    options: dict[str, Any] = _SLURM | {"stderr_to_stdout": True} | plan.slurm
    if not any(name.startswith("mem") for name in options):
        options["mem"] = f"{math.ceil(_most_bytes(plan.jobs) / 1e9) + 1}G"
    options["additional_parameters"] = {"requeue": True} | options.get("additional_parameters", {})
    try:
        executor = submitit.SlurmExecutor(folder.resolve() / LOGS, _MOST_REQUEUES)
        executor.update_parameters(**options)
    except RuntimeError as error:
        raise DialacError("There is no Slurm here: `srun` is not on the PATH.") from error
    except ValueError as error:
        raise DialacError(f"sweep.slurm: {str(error).splitlines()[0]}") from error
    jobs = _begin(plan, folder, plan.jobs)
    try:
        submitted = executor.submit_array([_task(job, folder, {}) for job in jobs]) if jobs else []
    except submitit.core.utils.FailedJobError as error:
        raise DialacError(f"Slurm refused the jobs: {' '.join(str(error).split())}") from error
    for job, handle in zip(jobs, submitted, strict=True):
        _note_submission(folder, job, handle, slurm_id=handle.job_id)
    say(f"Submitted {len(jobs)} jobs. `dialac status --workdir {folder}` shows where they stand.")


def _most_bytes(jobs: list[Job]) -> float:
    """The memory that the hungriest job needs."""
    return _JOB_BYTES + max((job.replay_bytes for job in jobs), default=0)


def _begin(plan: Plan, folder: Path, jobs: list[Job]) -> list[Job]:
    if (folder / CONFIG).exists():
        raise DialacError(f"{folder} holds one run. Choose another work directory for a sweep.")
    manifest.read_note(folder / manifest.MANIFEST)  # Refuses another program's file of that name.
    manifest.write_manifest(folder, [job.entry for job in plan.jobs])
    now = manifest.statuses(folder, [job.entry for job in jobs])
    for job, status in zip(jobs, now, strict=True):
        # Its weights may have changed behind the same name. If not, it reuses all its traces.
        if job.runs_users_code and status.state == DONE:
            _task(job, folder, {}).note(WAITING)
    return _unfinished(folder, jobs)


def _unfinished(folder: Path, jobs: list[Job]) -> list[Job]:
    now = manifest.statuses(folder, [job.entry for job in jobs])
    return [job for job, status in zip(jobs, now, strict=True) if status.state in (WAITING, FAILED)]


def _task(job: Job, folder: Path, environment: dict[str, str]) -> Task:
    own = folder.resolve() / job.entry.name
    task = Task(own, job.entry.inputs, job.config, job.overrides, environment)
    task.note(manifest.QUEUED)
    return task


def _note_submission(folder: Path, job: Job, submitted: Any, **more: str) -> None:
    log = f"{LOGS}/{submitted.paths.stdout.name}"
    manifest.write_note(folder / job.entry.name / manifest.SUBMISSION, {"log": log, **more})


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
    path.parent.mkdir(exist_ok=True)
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
