"""Runs a function of one state over many, in batches of one size so that it compiles once."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from dialac_jax.agent.agent import AgentLike, agent_for
from dialac_jax.agent.tracing import with_current_constants
from dialac_jax.batch_sizes import batch_sizes
from dialac_jax.devices import replicated, spread, whole_shares
from dialac_jax.errors import DialacError


def default_batch_size(count: int) -> int:
    return min(batch_sizes().states, 1 << (count - 1).bit_length())


def map_states(
    function: Callable[..., Any],
    q_fn: AgentLike,
    *arrays: Any,
    shared: tuple[Any, ...] = (),
    batch_size: int | None = None,
    progress: Callable[[int], object] = lambda finished: None,
) -> Any:
    """`function(agent, *shared, *row)` for each row of the arrays, stacked on the host.

    The first array holds the states. Each batch is spread over all local devices. Only two are on
    them at a time, so the arrays may be memory-mapped.

        p = map_states(probe, policy, states)
    """
    agent = agent_for(q_fn, first_state(arrays[0]), batched=True)
    function = with_current_constants(function, agent, *shared, *map(row_type, arrays))
    return map_rows(
        function,
        (agent, *shared),
        arrays,
        batch_size,
        check=functools.partial(agent.spec.check, batched=True),
        progress=progress,
    )


def map_rows(
    function: Callable[..., Any],
    shared: tuple[Any, ...],
    arrays: Sequence[Any],
    batch_size: int | None = None,
    check: Callable[[Any], object] = lambda batch: None,
    progress: Callable[[int], object] = lambda finished: None,
) -> Any:
    """`map_states` for a function that is a pytree. `check` sees each batch of the first array."""
    count = len(arrays[0])
    size = whole_shares(batch_size or default_batch_size(count))
    function, shared = replicated((function, shared))
    results: list[Any] = []
    for start in range(0, count, size):
        rows = jax.tree.map(lambda x, first=start: pad_rows(x[first : first + size], size), arrays)
        check(rows[0])
        results.append(_map_batch(function, shared, *rows))
        if len(results) > 1:  # Fetch the previous batch while this one runs.
            results[-2] = jax.tree.map(np.asarray, results[-2])
            progress(size)
    joined = take_rows(join_rows(results), slice(count))
    progress(count - size * (len(results) - 1))
    return joined


def first_state(states: Any) -> Any:
    """As a batch of one. A dict goes on whole, to be refused by name."""
    if len(states) == 0:
        raise DialacError("There are no states to work on.")
    return states if isinstance(states, dict) else states[:1]


def row_type(array: Any) -> jax.ShapeDtypeStruct:
    rows = array[:1]
    return jax.ShapeDtypeStruct(rows.shape[1:], jax.dtypes.canonicalize_dtype(rows.dtype, True))


def take_rows[T](tree: T, rows: Any) -> T:
    return jax.tree.map(lambda array: array[rows], tree)


def join_rows[T](trees: Sequence[T]) -> T:
    """Concatenates pytrees of one structure, on the host."""
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *trees)


def pad_rows(array: Any, size: int) -> Any:
    """Repeats the last row up to `size`. A real state keeps the spare rows' arithmetic finite."""
    return array if len(array) == size else array[np.minimum(np.arange(size), len(array) - 1)]


@jax.jit
def _map_batch[T](function: Callable[..., T], shared: tuple[Any, ...], *rows: Any) -> T:
    return spread(jax.vmap(lambda *row: function(*shared, *row))(*spread(rows)))


def stack_padded[T](episodes: Sequence[T]) -> T:
    """Stacks pytrees of (steps, ...) arrays into (episodes, longest, ...), padded with zeros."""

    def stack(*parts: np.ndarray) -> np.ndarray:
        out = np.zeros((len(parts), max(map(len, parts)), *parts[0].shape[1:]), parts[0].dtype)
        for row, part in zip(out, parts, strict=True):
            row[: len(part)] = part
        return out

    return jax.tree.map(stack, *episodes)
