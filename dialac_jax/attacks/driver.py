"""Attacks many states at once, and spends no iterations on those that have converged.

Under `vmap` a loop runs until its slowest state is done. Here each state holds a slot only as long
as it needs one: after each short scan, finished states leave and waiting ones take their place.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from dialac_jax.agent.agent import Agent, AgentLike, agent_for
from dialac_jax.attacks.base import Attack, Search, Target, select
from dialac_jax.batch_sizes import batch_sizes
from dialac_jax.batching import default_batch_size, first_state, map_states, pad_rows
from dialac_jax.devices import replicated, spread, whole_shares
from dialac_jax.keys import key_from_words, threefry
from dialac_jax.perturbation import Perturbation, Perturbed, perturb, prepared


class _Slots(NamedTuple):
    targets: Target
    searches: Search


def run(
    attack: Perturbation,
    key: Array,
    q_fn: AgentLike,
    states: Any,
    *,
    batch_size: int | None = None,
    progress: Callable[[int], object] = lambda finished: None,
) -> Perturbed:
    """Applies an attack or a shift to each state, and stacks the results on the host.

    State i gets the key `jax.random.split(key, len(states))[i]`, and the result that calling the
    attack on it alone would give. `progress` hears how many more states have finished.
    """
    agent = agent_for(q_fn, first_state(states), batched=True, bounded=True)
    key_words, attack = words_for_each(key, len(states)), prepared(attack, agent)
    return run_prepared(attack, key_words, agent, states, batch_size, progress)


def words_for_each(key: Array, count: int) -> np.ndarray:
    return np.asarray(jax.random.key_data(jax.random.split(threefry(key), count)))


def run_prepared(
    attack: Perturbation,
    key_words: np.ndarray,
    agent: Agent,
    states: Any,
    batch_size: int | None = None,
    progress: Callable[[int], object] = lambda finished: None,
) -> Perturbed:
    """`run` for a `prepared` attack, with the two words of a key for each state."""
    size = whole_shares(batch_size or batch_size_for(attack, len(states)))
    if not needs_slots(attack):
        each = Partial(_perturb, attack)
        return map_states(each, agent, states, key_words, batch_size=size, progress=progress)
    agent = replicated(agent)
    found = _search_in_slots(attack, key_words, agent, states, size, progress)
    return map_states(Partial(_conclude, attack), agent, states, key_words, *found, batch_size=size)


def needs_slots(attack: object) -> TypeGuard[Attack]:
    return isinstance(attack, Attack) and attack.stops_early


def batch_size_for(attack: Perturbation, count: int) -> int:
    size = default_batch_size(count)
    return min(size, batch_sizes().attacked) if isinstance(attack, Attack) else size


def _perturb(attack: Perturbation, agent: Agent, obs: Array, key_words: Array) -> Perturbed:
    return perturb(attack, agent, obs, key_from_words(key_words))


def _conclude(attack: Attack, agent: Agent, obs: Array, words: Array, *found: Array) -> Perturbed:
    return attack.conclude(agent, obs, key_from_words(words), *found)


def _search_in_slots(
    attack: Attack,
    key_words: np.ndarray,
    agent: Agent,
    states: Any,
    size: int,
    progress: Callable[[int], object],
) -> tuple[np.ndarray, np.ndarray]:
    """The best point of each state's search, and whether that had a gradient."""

    def start(first: int) -> _Slots:
        words, batch = (pad_rows(rows[first : first + size], size) for rows in (key_words, states))
        agent.spec.check(batch, batched=True)
        return _start(attack, agent, words, batch)

    count, admitted = len(states), 0
    fewest = batch_sizes().fewest_attacked
    slots = fresh = start(0)
    bests = np.empty((count, *agent.spec.shape), agent.dtype)
    had_gradient = np.empty(count, bool)
    owner = np.full(size, -1)  # The state in each slot, or -1.
    while admitted < count or (owner >= 0).any():
        # States are started a batch at a time, and wait in `fresh` for a slot.
        while admitted < count and (owner < 0).any():
            if admitted and admitted % size == 0:
                fresh = start(admitted)
            free = np.flatnonzero(owner < 0)[: min(size - admitted % size, count - admitted)]
            owner[free] = admitted + np.arange(len(free))
            slots = _refill(slots, fresh, np.isin(np.arange(size), free), owner % size)
            admitted += len(free)
        needed = max((owner >= 0).sum(), fewest)
        while needed <= whole_shares(len(owner) // 2) < len(owner):
            keep = np.argsort(owner < 0, kind="stable")[: whole_shares(len(owner) // 2)]
            slots, owner = _take(slots, keep), owner[keep]
        slots = slots._replace(searches=_advance(attack, agent, slots.targets, slots.searches))
        finished = np.asarray(slots.searches.done) & (owner >= 0)
        if finished.any():
            bests[owner[finished]] = np.asarray(slots.searches.best.obs)[finished]
            had_gradient[owner[finished]] = np.asarray(slots.searches.had_gradient)[finished]
            owner[finished] = -1
            progress(int(finished.sum()))
    return bests, had_gradient


@jax.jit
def _start(attack: Attack, agent: Agent, key_words: Array, states: Array) -> _Slots:
    start = jax.vmap(functools.partial(attack.start, agent))
    return spread(_Slots(*start(key_from_words(key_words), spread(states))))


@functools.partial(jax.jit, donate_argnames="searches")
def _advance(attack: Attack, agent: Agent, targets: Target, searches: Search) -> Search:
    return spread(jax.vmap(functools.partial(attack.advance, agent))(targets, searches))


@jax.jit
def _take(slots: _Slots, rows: np.ndarray) -> _Slots:
    return spread(jax.tree.map(lambda leaf: leaf[rows], slots))


@jax.jit
def _refill(slots: _Slots, fresh: _Slots, replace: np.ndarray, rows: np.ndarray) -> _Slots:
    return spread(jax.vmap(select)(jnp.asarray(replace), _take(fresh, rows), slots))
