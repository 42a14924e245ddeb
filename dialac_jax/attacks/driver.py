"""Attacks many states at once, and spends no iterations on those that have converged.

Under `vmap` a loop runs until its slowest state is done. Here each state holds a slot only as long
as it needs one: after each short scan, finished states leave and waiting ones take their place.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dialac_jax.attacks.base import Attack, Search, Target, select
from dialac_jax.batching import default_batch_size, map_states, pad_rows
from dialac_jax.devices import on_cpu, replicated, spread, whole_shares
from dialac_jax.perturbation import Perturbation, Perturbed
from dialac_jax.qfunction import QFunction, as_pytree, check_input

Slots = tuple[Target, Search]

_CPU_SLOTS = 16
# Each halving of the slots compiles anew, and an accelerator is no faster on fewer than this.
_FEWEST_CPU_SLOTS, _FEWEST_ACCELERATOR_SLOTS = 4, 128


def run(
    attack: Perturbation,
    key: Array,
    q_fn: QFunction,
    states: Any,
    *,
    batch_size: int | None = None,
    progress: Callable[[int], object] = lambda finished: None,
) -> Perturbed:
    """Applies an attack or a shift to each state, and stacks the results on the host.

    State i gets the key `jax.random.split(key, len(states))[i]`, and the result that calling the
    attack on it alone would give. `progress` hears how many more states have finished.
    """
    keys = jax.random.key_data(jax.random.split(key, len(states)))
    return run_keyed(attack, np.asarray(keys), q_fn, states, batch_size, progress)


def run_keyed(
    attack: Perturbation,
    key_data: np.ndarray,
    q_fn: QFunction,
    states: Any,
    batch_size: int | None = None,
    progress: Callable[[int], object] = lambda finished: None,
) -> Perturbed:
    """`run` with the raw words of a key for each state."""
    size = whole_shares(batch_size or batch_size_for(attack, len(states)))
    if not (isinstance(attack, Attack) and attack.stops_early and len(states)):
        results = map_states(_keyed(attack), q_fn, states, key_data, batch_size=size)
        progress(len(states))
        return results
    q_fn = replicated(as_pytree(q_fn))
    bests = _search_in_slots(attack, key_data, q_fn, states, size, progress)
    return map_states(attack.conclude, q_fn, states, bests, batch_size=size)


def batch_size_for(attack: Perturbation, count: int) -> int:
    """An iterative attack carries several images for each state, so fewer fit a CPU's cache."""
    size = default_batch_size(count)
    return min(size, _CPU_SLOTS) if isinstance(attack, Attack) and on_cpu() else size


@functools.lru_cache(maxsize=64)
def _keyed(attack: Perturbation) -> Callable[[QFunction, Array, Array], Perturbed]:
    """Cached so that `jit` meets the same function again."""
    return lambda q_fn, obs, words: attack(jax.random.wrap_key_data(words), q_fn, obs)


def _search_in_slots(
    attack: Attack,
    key_data: np.ndarray,
    q_fn: QFunction,
    states: Any,
    size: int,
    progress: Callable[[int], object],
) -> np.ndarray:
    """The best point of each state's search."""

    def start(first: int) -> Slots:
        rows = [pad_rows(array[first : first + size], size) for array in (key_data, states)]
        check_input(q_fn, rows[1], batched=True)
        return _start(attack, q_fn, *rows)

    count, admitted = len(states), 0
    fewest = _FEWEST_CPU_SLOTS if on_cpu() else _FEWEST_ACCELERATOR_SLOTS
    slots = fresh = start(0)
    bests = np.empty((count, *states.shape[1:]), slots[0].obs.dtype)
    owner = np.full(size, -1)  # The state in each slot, or -1.
    while admitted < count or (owner >= 0).any():
        # States are started a batch at a time, and wait in `fresh` for a slot.
        while admitted < count and len(free := np.flatnonzero(owner < 0)):
            if admitted and admitted % size == 0:
                fresh = start(admitted)
            free = free[: min(size - admitted % size, count - admitted)]
            owner[free] = admitted + np.arange(len(free))
            slots = _refill(slots, fresh, np.isin(np.arange(size), free), owner % size)
            admitted += len(free)
        needed = max((owner >= 0).sum(), fewest)
        while len(owner) > (half := whole_shares(len(owner) // 2)) >= needed:
            keep = np.argsort(owner < 0, kind="stable")[:half]
            slots, owner = _take(slots, keep), owner[keep]
        slots = slots[0], _advance(attack, q_fn, *slots)
        finished = np.asarray(slots[1].done) & (owner >= 0)
        if finished.any():
            bests[owner[finished]] = np.asarray(slots[1].best.obs)[finished]
            owner[finished] = -1
            progress(int(finished.sum()))
    return bests


@functools.partial(jax.jit, static_argnums=0)
def _start(attack: Attack, q_fn: QFunction, key_data: Array, states: Array) -> Slots:
    keys = jax.random.wrap_key_data(key_data)
    return spread(jax.vmap(functools.partial(attack.start, q_fn))(keys, spread(states)))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=3)
def _advance(attack: Attack, q_fn: QFunction, target: Target, search: Search) -> Search:
    return spread(jax.vmap(functools.partial(attack.advance, q_fn))(target, search))


@jax.jit
def _take(slots: Slots, rows: np.ndarray) -> Slots:
    return spread(jax.tree.map(lambda leaf: leaf[rows], slots))


@jax.jit
def _refill(slots: Slots, fresh: Slots, replace: np.ndarray, rows: np.ndarray) -> Slots:
    return spread(jax.vmap(select)(jnp.asarray(replace), _take(fresh, rows), slots))
