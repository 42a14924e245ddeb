"""Runs a function of one state over many, in batches of one size so that it compiles once."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from dialac_jax.devices import on_cpu, replicated, spread, whole_shares
from dialac_jax.errors import DialacError
from dialac_jax.qfunction import QFunction, as_pytree, check_input

T = TypeVar("T")


def largest_batch_size() -> int:
    """Fits the cache of a CPU, or fills each accelerator."""
    return 32 if on_cpu() else 1024 * jax.local_device_count()


def default_batch_size(count: int) -> int:
    return min(largest_batch_size(), 1 << (count - 1).bit_length())


def map_states(
    function: Callable[..., Any],
    q_fn: QFunction,
    *arrays: Any,
    shared: tuple[Any, ...] = (),
    batch_size: int | None = None,
) -> Any:
    """`function(q_fn, *shared, *row)` for each row of the arrays, stacked on the host.

    Each batch is spread over all local devices. Only two are on them at a time, so the arrays
    may be memory-mapped.

        p = map_states(probe, policy, states)
    """
    count = len(arrays[0])
    if count == 0:
        raise DialacError("There are no states to work on.")
    size = whole_shares(batch_size or default_batch_size(count))
    constants = replicated((as_pytree(q_fn), *shared))
    results: list[Any] = []
    for start in range(0, count, size):
        rows = [pad_rows(array[start : start + size], size) for array in arrays]
        check_input(q_fn, rows[0], batched=True)
        results.append(_map_batch(function, constants, *rows))
        if len(results) > 1:  # Fetch the previous batch while this one runs.
            results[-2] = jax.tree.map(np.asarray, results[-2])
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *results)


def pad_rows(array: Any, size: int) -> Any:
    """Repeats the last row up to `size`. A real state keeps the spare rows' arithmetic finite."""
    return array if len(array) == size else array[np.minimum(np.arange(size), len(array) - 1)]


@functools.partial(jax.jit, static_argnums=0)
def _map_batch(function: Callable[..., T], shared: tuple[Any, ...], *rows: Any) -> T:
    return spread(jax.vmap(functools.partial(function, *shared))(*spread(rows)))


def stack_padded(episodes: Sequence[T]) -> T:
    """Stacks pytrees of (steps, ...) arrays into (episodes, longest, ...), padded with zeros."""

    def stack(*parts: np.ndarray) -> np.ndarray:
        out = np.zeros((len(parts), max(map(len, parts)), *parts[0].shape[1:]), parts[0].dtype)
        for row, part in zip(out, parts, strict=True):
            row[: len(part)] = part
        return out

    return jax.tree.map(stack, *episodes)
