"""Plays a wave of episodes in an environment that is stepped from Python."""

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
from jax import Array
from jax.tree_util import Partial

from dialac_jax.agent.agent import Agent
from dialac_jax.attacks.driver import run_prepared
from dialac_jax.batching import map_rows
from dialac_jax.devices import on_cpu
from dialac_jax.envs.interface import Environment
from dialac_jax.keys import key_from_words
from dialac_jax.perturbation import Perturbation, perturb, unperturbed
from dialac_jax.play.episode import Cues, Script
from dialac_jax.play.step import Decision, View, background_words, decide, refuse_nan
from dialac_jax.play.threats import OnNewestFrame, Timing, check_stacked, pushed, timed
from dialac_jax.play.trace import Effect, Moves, Played, effect_of

_BLOCK_STEPS = 256
_CPU_BATCH = 8  # Small, because the last episodes of a wave play on with the rest as padding.


def wave_size() -> int:
    return 32 if on_cpu() else 256


def play_wave(
    agent: Agent,
    env: Environment,
    script: Script,
    views: Sequence[View],
    progress: Callable[[int], object],
) -> list[Played]:
    """Plays one episode in each environment. One that has ended is never stepped again."""
    count = len(script.episodes)
    live, capped = np.arange(count), np.zeros(count, bool)
    kept: list[list[np.ndarray]] = [[] for _ in live]
    moves, owners = [], []
    view_of = np.empty(count, int)
    for number, view in enumerate(views):
        view_of[view.rows] = number
    timing = Timing.start(script.timed_shares)
    holds_frames = any(isinstance(view.perturbation, OnNewestFrame) for view in views)
    with env.open(script.emulator_seeds, int(script.limits.max())) as pool:
        obs = pool.first_obs
        held = agent.spec.floats(obs, agent.dtype) if holds_frames else None
        for t, all_cues in enumerate(_cues(script)):
            cues = _rows(all_cues, live)
            if timing is not None:
                arrays = obs, timing, cues.perturb
                timing, strikes = map_rows(Partial(timed), (agent,), arrays, _batch_size(views))
                cues = cues._replace(perturb=strikes)
            attacked, effect = _see(agent, views, view_of[live], obs, held, cues)
            perturbed = _with_backgrounds(agent, views, view_of[live], attacked, cues)
            decision = _decide(agent, views, view_of[live], obs, perturbed, cues)
            pool.send(decision.action, live)
            for i in np.flatnonzero(cues.keep).tolist():
                seen = obs if views[view_of[live[i]]].is_clean else perturbed
                kept[live[i]].append(seen[i].copy())
            step = pool.receive()
            moves.append(
                Moves(
                    actions=decision.action,
                    rewards=step.reward,
                    life_lost=step.life_lost,
                    greedy=decision.greedy,
                    measured=decision.measured,
                    effect=effect,
                )
            )
            owners.append(live)
            capped[live] = ~step.game_over & (cues.is_last | step.out_of_time)
            ended = step.game_over | capped[live]
            progress(int(np.where(ended, script.limits[live] - t, 1).sum()))
            if held is not None:
                check_stacked(obs[~ended], step.obs[~ended])
                held = pushed(attacked, agent.spec.floats(step.obs, agent.dtype))
            live, obs, held, timing = _rows((live, step.obs, held, timing), ~ended)
            if not len(live):
                break
    owner, joined = np.concatenate(owners), jax.tree.map(lambda *x: np.concatenate(x), *moves)
    played = []
    for i, episode in enumerate(script.episodes):
        frames = np.array(kept.pop(0), env.dtype if episode.is_clean else agent.dtype)
        frames = frames.reshape(-1, *env.obs.shape)
        played.append(Played(episode, _rows(joined, owner == i), bool(capped[i]), frames))
    return played


def _cues(script: Script) -> Iterator[Cues]:
    for first in itertools.count(0, _BLOCK_STEPS):
        yield from map(Cues, *script.draw(first, _BLOCK_STEPS))


def _rows[T](tree: T, rows: np.ndarray) -> T:
    return jax.tree.map(operator.itemgetter(rows), tree)


def _batch_size(views: Sequence[View]) -> int:
    """It stays the same as episodes end, so that each function compiles once."""
    return min(_CPU_BATCH if on_cpu() else wave_size(), sum(len(view.rows) for view in views))


def _see(
    agent: Agent,
    views: Sequence[View],
    view_of: np.ndarray,
    obs: np.ndarray,
    held: np.ndarray | None,
    cues: Cues,
) -> tuple[np.ndarray, Effect]:
    """Floats in the rows whose view is not clean. The others hold nothing.

    Args:
        held: the stacks with their older frames as they were perturbed.
    """
    seen = np.empty(obs.shape, agent.dtype)
    result = unperturbed(seen)
    for number, view in enumerate(views):
        rows, size = view_of == number, _batch_size([view])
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
        for whole, part in zip(result, out, strict=True):
            whole[hit] = part  # type: ignore[index]
    return seen, effect_of(cues.perturb, result)


def _with_backgrounds(
    agent: Agent, views: Sequence[View], view_of: np.ndarray, seen: np.ndarray, cues: Cues
) -> np.ndarray:
    if all(view.background is None for view in views):
        return seen
    seen = seen.copy()
    for number, view in enumerate(views):
        if view.background is not None and (rows := view_of == number).any():
            words, size = background_words(cues.key_words[rows]), _batch_size([view])
            background = Partial(_perturbed_obs, view.background)
            seen[rows] = map_rows(background, (agent,), (seen[rows], words), size)
    return seen


def _perturbed_obs(perturbation: Perturbation, agent: Agent, obs: Array, words: Array) -> Array:
    """Without the verdict on it, so that XLA drops the two forward passes that this takes."""
    return perturb(perturbation, agent, obs, key_from_words(words)).obs


def _decide(
    agent: Agent,
    views: Sequence[View],
    view_of: np.ndarray,
    obs: np.ndarray,
    perturbed: np.ndarray,
    cues: Cues,
) -> Decision:
    """One call for all clean rows, which stay bytes, and one for all the others."""
    is_clean = np.array([view.is_clean for view in views])[view_of]
    parts, order = [], []
    for clean, seen in ((True, obs), (False, perturbed)):
        rows = np.flatnonzero(is_clean == clean)
        if len(rows):
            alike = [view for view in views if view.is_clean == clean]
            arrays = [seen, cues.key_words, cues.fixed_action, cues.rank]
            arrays = arrays if len(rows) == len(obs) else [array[rows] for array in arrays]
            function = Partial(decide, alike[0].measure)
            parts.append(map_rows(function, (agent,), arrays, _batch_size(alike)))
            order.append(rows)
    decision = parts[0]
    if len(parts) > 1:
        joined = jax.tree.map(lambda *x: np.concatenate(x), *parts)
        decision = _rows(joined, np.argsort(np.concatenate(order)))
    if decision.has_nan.any():
        agent.spec.check(obs, batched=True)
    refuse_nan(decision.has_nan)
    return decision
