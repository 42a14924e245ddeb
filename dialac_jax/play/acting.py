"""One step of episodes that are played from Python: what each sees, and what it then does."""

import collections
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from dialac_jax.agent.agent import Agent
from dialac_jax.attacks.driver import needs_slots, run_prepared
from dialac_jax.batch_sizes import batch_sizes
from dialac_jax.batching import join_rows, map_rows, stack_padded, take_rows
from dialac_jax.keys import key_from_words
from dialac_jax.perturbation import Perturbation, Perturbed, perturb, unperturbed
from dialac_jax.play.episode import BY_POLICY, Cues
from dialac_jax.play.step import Decision, Measure, View, background_words, decide, refuse_nan
from dialac_jax.play.threats import OnNewestFrame
from dialac_jax.play.trace import Effect, effect_of


class Acted(NamedTuple):
    """A row for each episode. The observations are there only where the host has a use for them.

    Attributes:
        attacked, perturbed: before and after any background.
    """

    decision: Decision
    effect: Effect
    attacked: np.ndarray
    perturbed: np.ndarray


def batch_size(views: Sequence[View]) -> int:
    """It stays the same as episodes end, so that each function compiles once."""
    return min(batch_sizes().acting, sum(len(view.rows) for view in views))


def act(
    agent: Agent,
    views: Sequence[View],
    view_of: np.ndarray,
    obs: np.ndarray,
    held: np.ndarray | None,
    cues: Cues,
) -> Acted:
    """`held` has the stacks with their older frames as they were perturbed."""
    # These are perturbed, measured and acted on in one call, and their floats stay on the device.
    is_fused = np.array(list(map(_can_fuse, views)))[view_of] & cues.perturb & ~cues.keep
    result = _see(agent, views, np.where(is_fused, -1, view_of), obs, held, cues)
    perturbed = _with_backgrounds(agent, views, view_of, result.obs, cues)
    is_known = cues.known_action != BY_POLICY
    if is_known.all() and not cues.perturb.any() and views[0].measure is None:
        no = np.zeros(len(obs), bool)
        decision = Decision(cues.known_action, greedy=no, has_nan=no, measured=None)
        return Acted(decision, effect_of(cues.perturb, result), np.asarray(result.obs), perturbed)

    is_clean = np.array([view.is_clean for view in views])[view_of]
    parts, order = [], []
    # One call serves all clean rows, which stay bytes, and one all that the host has perturbed.
    for clean, seen in ((True, obs), (False, perturbed)):
        if (rows := (is_clean == clean) & ~is_fused).any():
            alike = [view for view in views if view.is_clean == clean]
            arrays = seen, cues.key_words, cues.fixed_action, cues.rank
            arrays = arrays if rows.all() else take_rows(arrays, rows)
            function = Partial(decide, alike[0].measure)
            parts.append(map_rows(function, (agent,), arrays, batch_size(alike)))
            order.append(np.flatnonzero(rows))
    for numbers in _fused_together(views) if is_fused.any() else ():
        columns = [np.flatnonzero(is_fused & (view_of == number)) for number in numbers]
        if any(map(len, columns)):
            rows, decision, judged = _fused(agent, [views[n] for n in numbers], columns, obs, cues)
            _write(result[1:], rows, judged)
            order.append(rows)
            parts.append(decision)

    decision, places = parts[0], np.concatenate(order)
    if len(parts) > 1 or np.any(np.diff(places) < 0):
        decision = take_rows(join_rows(parts), np.argsort(places))
    if decision.has_nan.any():
        agent.spec.check(obs, batched=True)
    refuse_nan(decision.has_nan)
    return Acted(decision, effect_of(cues.perturb, result), np.asarray(result.obs), perturbed)


def _can_fuse(view: View) -> bool:
    is_one_call = not isinstance(view.perturbation, OnNewestFrame | None)
    return is_one_call and not needs_slots(view.perturbation) and view.background is None


def _fused_together(views: Sequence[View]) -> list[list[int]]:
    """The numbers of the views that share each call. They stay the same, so it compiles once."""
    numbers = [number for number, view in enumerate(views) if _can_fuse(view)]
    if not batch_sizes().joins_conditions:
        return [[number] for number in numbers]
    # Doses of one attack share their compiled code only if they are in different calls.
    doses = collections.defaultdict(list)
    for number in numbers:
        doses[jax.tree.structure(views[number].perturbation)].append(number)
    calls = itertools.zip_longest(*doses.values())
    return [[number for number in call if number is not None] for call in calls]


def _fused(
    agent: Agent, views: list[View], columns: list[np.ndarray], obs: np.ndarray, cues: Cues
) -> tuple[np.ndarray, Decision, Sequence[Any]]:
    """Each view has a column of rows. Returns all those rows, and their results in that order."""
    table = stack_padded(columns).T
    is_real = stack_padded([np.ones(len(column), bool) for column in columns]).T
    arrays = take_rows((obs, cues.key_words, cues.fixed_action, cues.rank), table)
    function = Partial(_perturb_and_decide, [view.perturbation for view in views], views[0].measure)
    size = max(batch_size([view]) for view in views)
    decision, judged = take_rows(map_rows(function, (agent,), arrays, size), is_real)
    return table[is_real], decision, judged


def _perturb_and_decide(
    perturbations: list[Perturbation],
    measure: Measure | None,
    agent: Agent,
    obs: Array,
    key_words: Array,
    fixed_action: Array,
    rank: Array,
) -> tuple[Decision, tuple[Any, ...]]:
    """Each array has a row for each perturbation."""
    results = []
    for row, perturbation in enumerate(perturbations):
        seen, *judged = perturb(perturbation, agent, obs[row], key_from_words(key_words[row]))
        decision = decide(measure, agent, seen, key_words[row], fixed_action[row], rank[row])  # type: ignore[arg-type]
        results.append((decision, tuple(judged)))
    return jax.tree.map(lambda *rows: jnp.stack(rows), *results)


def _write(wholes: Sequence[Any], rows: np.ndarray, parts: Sequence[Any]) -> None:
    for whole, part in zip(wholes, parts, strict=True):
        whole[rows] = part


def _see(
    agent: Agent,
    views: Sequence[View],
    view_of: np.ndarray,
    obs: np.ndarray,
    held: np.ndarray | None,
    cues: Cues,
) -> Perturbed:
    """Floats in the rows that have a view which is not clean. The others hold nothing."""
    seen = np.empty(obs.shape, agent.dtype)
    result = unperturbed(seen)
    for number, view in enumerate(views):
        rows, size = view_of == number, batch_size([view])
        if view.is_clean or not rows.any():
            continue
        hit, spared = rows & cues.perturb, rows & ~cues.perturb
        source = held if held is not None and isinstance(view.perturbation, OnNewestFrame) else obs
        seen[spared] = agent.spec.floats(source[spared], agent.dtype)
        if view.perturbation is None or not hit.any():
            continue
        if isinstance(view.perturbation, OnNewestFrame):
            arrays = cues.key_words[hit], agent.spec.floats(obs[hit], agent.dtype), source[hit]
            out = map_rows(view.perturbation, (agent,), arrays, size)
        else:
            out = run_prepared(view.perturbation, cues.key_words[hit], agent, obs[hit], size)
        _write(result, hit, out)
    return result


def _with_backgrounds(
    agent: Agent, views: Sequence[View], view_of: np.ndarray, seen: Any, cues: Cues
) -> np.ndarray:
    if all(view.background is None for view in views):
        return seen
    seen = seen.copy()
    for number, view in enumerate(views):
        if view.background is not None and (rows := view_of == number).any():
            arrays = seen[rows], background_words(cues.key_words[rows])
            background = Partial(_perturbed_obs, view.background)
            seen[rows] = map_rows(background, (agent,), arrays, batch_size([view]))
    return seen


def _perturbed_obs(perturbation: Perturbation, agent: Agent, obs: Array, words: Array) -> Array:
    """Without the verdict on it, so that XLA drops the two forward passes that this takes."""
    return perturb(perturbation, agent, obs, key_from_words(words)).obs
