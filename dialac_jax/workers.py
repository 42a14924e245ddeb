"""Runs independent errands side by side, since one alone leaves cores idle.

XLA and EnvPool split a small batch poorly, and compiling takes one core. Both release Python's
lock, so threads are enough, and an agent need not be picklable.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from typing import NamedTuple

import jax

from dialac_jax.batch_sizes import batch_sizes
from dialac_jax.terminal import progress_bar

Advance = Callable[[int], object]


class Errand(NamedTuple):
    """`work` tells its argument how many more of the `total` steps or episodes are behind it."""

    title: str
    total: int
    work: Callable[[Advance], object]


def run_errands(errands: Sequence[Errand], side_by_side: bool) -> None:
    """Starts them in order. After an error or Ctrl-C, each of the others stops at its next step."""
    stopping = threading.Event()
    # JAX keeps these for each thread.
    device, is_double = jax.default_device.value, jax.enable_x64.value

    def run(errand: Errand) -> None:
        with progress_bar(errand.title, errand.total) as bar:

            def advance(count: int) -> None:
                if stopping.is_set():
                    raise CancelledError
                bar.update(count)

            with jax.default_device(device), jax.enable_x64(is_double):
                errand.work(advance)
            bar.update(errand.total - bar.n)

    at_once = min(len(errands), batch_sizes().workers) if side_by_side else 1
    if at_once <= 1:
        for errand in errands:
            run(errand)
        return
    pool = ThreadPoolExecutor(at_once)
    try:
        for finished in as_completed([pool.submit(run, errand) for errand in errands]):
            finished.result()
    finally:
        stopping.set()
        pool.shutdown(cancel_futures=True)
