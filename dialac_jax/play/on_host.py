"""Plays a wave of episodes in an environment that is stepped from Python."""

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import jax
import numpy as np
from jax.tree_util import Partial

from dialac_jax.agent.agent import Agent
from dialac_jax.attacks.driver import run_prepared
from dialac_jax.batching import map_rows
from dialac_jax.devices import on_cpu
from dialac_jax.envs.interface import Environment
from dialac_jax.play.episode import Cues, Script
from dialac_jax.play.step import Decision, View, background_words, decide, refuse_nan
from dialac_jax.play.trace import Effect, Moves, Played

T = TypeVar("T")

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
    with env.open(script.emulator_seeds, int(script.limits.max())) as pool:
        obs = pool.first_obs
        for t, all_cues in enumerate(_cues(script)):
            cues = _rows(all_cues, live)
            perturbed, effect = _see(agent, views, view_of[live], obs, cues)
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
            live, obs = live[~ended], step.obs[~ended]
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


def _rows(tree: T, rows: np.ndarray) -> T:
    return jax.tree.map(operator.itemgetter(rows), tree)


def _batch_size(views: Sequence[View]) -> int:
    """It stays the same as episodes end, so that each function compiles once."""
    return min(_CPU_BATCH if on_cpu() else wave_size(), sum(len(view.rows) for view in views))


def _see(
    agent: Agent, views: Sequence[View], view_of: np.ndarray, obs: np.ndarray, cues: Cues
) -> tuple[np.ndarray, Effect]:
    """Floats in the rows whose view is not clean. The others hold nothing."""
    seen = np.empty(obs.shape, agent.dtype)
    flipped, (l1, l2, linf, regret) = np.zeros(len(obs), bool), np.zeros((4, len(obs)), np.float32)
    for number, view in enumerate(views):
        rows, size = view_of == number, _batch_size([view])
        if view.is_clean or not rows.any():
            continue
        hit, spared = rows & cues.perturb, rows & ~cues.perturb
        seen[spared] = agent.spec.floats(obs[spared], agent.dtype)
        if view.perturbation is not None and hit.any():
            out = run_prepared(view.perturbation, cues.key_words[hit], agent, obs[hit], size)
            seen[hit], flipped[hit] = out.obs, out.flipped
            l1[hit], l2[hit], linf[hit], regret[hit] = out.l1, out.l2, out.linf, out.regret
        if view.background is not None:
            words = background_words(cues.key_words[rows])
            seen[rows] = run_prepared(view.background, words, agent, seen[rows], size).obs
    return seen, Effect(cues.perturb, flipped, l1, l2, linf, regret)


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
