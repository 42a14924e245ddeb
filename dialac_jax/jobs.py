"""Runs independent jobs side by side, since one alone leaves cores idle.

XLA and EnvPool split a small batch poorly, and compiling takes one core. Both release Python's
lock, so threads are enough, and an agent need not be picklable.
"""

import contextlib
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from typing import NamedTuple

import jax

from dialac_jax.batch_sizes import batch_sizes
from dialac_jax.terminal import progress_bar

Advance = Callable[[int], object]


class Job(NamedTuple):
    """`work` tells its argument how many more of the `total` steps or episodes are behind it."""

    title: str
    total: int
    work: Callable[[Advance], object]


def run_jobs(jobs: Sequence[Job], side_by_side: bool) -> None:
    """Starts them in order. After an error or Ctrl-C, each of the others stops at its next step."""
    stopping = threading.Event()
    # JAX keeps these for each thread.
    device, is_double = jax.default_device.value, jax.enable_x64.value

    def run(job: Job) -> None:
        with progress_bar(job.title, job.total) as bar:

            def advance(count: int) -> None:
                if stopping.is_set():
                    raise CancelledError
                bar.update(count)

            with jax.default_device(device), jax.enable_x64(is_double):
                job.work(advance)
            bar.update(job.total - bar.n)

    at_once = min(len(jobs), batch_sizes().jobs) if side_by_side else 1
    if at_once <= 1:
        for job in jobs:
            run(job)
        return
    with contextlib.ExitStack() as on_leaving:
        pool = ThreadPoolExecutor(at_once)
        on_leaving.callback(pool.shutdown, cancel_futures=True)
        on_leaving.callback(stopping.set)
        for finished in as_completed([pool.submit(run, job) for job in jobs]):
            finished.result()
