"""Plays a wave of episodes wholly on the device, in an environment that is a JAX function."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dialac_jax.agent.agent import Agent
from dialac_jax.batching import join_rows
from dialac_jax.envs.gymnax import Dynamics, GymnaxEnv, JaxGame, new_games
from dialac_jax.errors import DialacError
from dialac_jax.keys import key_from_words
from dialac_jax.perturbation import Perturbation, Perturbed, perturb, unperturbed
from dialac_jax.play.episode import Cues, Episode, Script
from dialac_jax.play.step import View, background_words, decide, refuse_nan
from dialac_jax.play.threats import NO_STACK, OnNewestFrame, Timing, timed
from dialac_jax.play.trace import Moves, Played, effect_of

_BLOCK_STEPS = 128  # The host looks this often whether any episode is still going.


class _Wave(NamedTuple):
    games: JaxGame
    live: Array
    capped: Array
    timing: Timing | None


class _Record(NamedTuple):
    """One step of every episode. It means nothing where the episode was no longer `live`."""

    live: Any
    moves: Moves
    has_nan: Any
    obs: Any
    seen: Any


def play_wave(
    agent: Agent,
    env: GymnaxEnv,
    episodes: Sequence[Episode],
    views: Sequence[View],
    progress: Callable[[int], object],
) -> list[Played]:
    if any(isinstance(view.perturbation, OnNewestFrame) for view in views):
        raise DialacError(NO_STACK)
    script, count = Script(episodes, env.actions, env.max_steps), len(episodes)
    games = new_games(env.dynamics, np.array(script.emulator_seeds, np.int32))
    wave = _Wave(
        games, jnp.ones(count, bool), jnp.zeros(count, bool), Timing.start(script.timed_shares)
    )
    keeps_obs = any(np.any(episode.keep_obs) for episode in script.episodes)
    kept = [
        [np.zeros((0, *env.obs.shape), env.dtype if e.is_clean else agent.dtype)]
        for e in script.episodes
    ]
    blocks, steps, reported = [], np.zeros(count, int), 0
    for first in itertools.count(0, _BLOCK_STEPS):
        cues = script.draw(first, _BLOCK_STEPS)
        wave, block = _play_block(agent, env.dynamics, tuple(views), wave, cues, keeps_obs)
        block, live = jax.device_get((block, wave.live))
        if (block.has_nan & block.live).any():
            agent.spec.check(np.asarray(games.obs), batched=True)
        refuse_nan(block.has_nan & block.live)
        for i in np.flatnonzero((cues.keep & block.live).any(0)).tolist():
            frames = block.obs if script.episodes[i].is_clean else block.seen
            kept[i].append(frames[cues.keep[:, i] & block.live[:, i], i])
        blocks.append(block.moves)
        steps += block.live.sum(0)
        behind = int(np.where(live, steps, script.limits).sum())
        progress(behind - reported)
        reported = behind
        if not live.any():
            break
    leaves, tree = jax.tree.flatten(join_rows(blocks))
    capped = np.asarray(wave.capped)
    return [
        Played(
            episode,
            jax.tree.unflatten(tree, [leaf[: steps[i], i] for leaf in leaves]),
            bool(capped[i]),
            np.concatenate(kept[i]),
        )
        for i, episode in enumerate(script.episodes)
    ]


@functools.partial(jax.jit, static_argnames="keeps_obs")
def _play_block(
    agent: Agent,
    dynamics: Dynamics,
    views: tuple[View, ...],
    wave: _Wave,
    cues: Cues,
    keeps_obs: bool,
) -> tuple[_Wave, _Record]:
    step = jax.jit(functools.partial(_step, agent, dynamics, views, keeps_obs))
    _, record = jax.eval_shape(step, wave, jax.tree.map(lambda x: x[0], cues))
    nothing = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), record)

    def step_unless_over(wave: _Wave, cues: Cues) -> tuple[_Wave, _Record]:
        return lax.cond(wave.live.any(), step, lambda wave, cues: (wave, nothing), wave, cues)

    return lax.scan(step_unless_over, wave, cues)


def _step(
    agent: Agent,
    dynamics: Dynamics,
    views: tuple[View, ...],
    keeps_obs: bool,
    wave: _Wave,
    cues: Cues,
) -> tuple[_Wave, _Record]:
    obs, applied, timing = wave.games.obs, cues.perturb & wave.live, wave.timing
    if timing is not None:
        timing, applied = jax.vmap(functools.partial(timed, agent))(obs, timing, applied)
    seen = unperturbed(agent.floats(obs))
    for view in views:
        if not view.is_clean:
            part = _see(agent, view, obs, seen, applied, cues.key_words)
            seen = jax.tree.map(lambda x, new, rows=view.rows: x.at[rows].set(new), seen, part)
    # The measure was prepared for floats unless every view is clean.
    is_clean = all(view.is_clean for view in views)
    measure = next(view.measure for view in views if view.is_clean == is_clean)
    decision = jax.vmap(functools.partial(decide, measure, agent))(
        obs if is_clean else seen.obs, cues.key_words, cues.fixed_action, cues.rank
    )
    games, step = jax.vmap(lambda *both: dynamics.step(*both))(wave.games, decision.action)
    capped = wave.live & ~step.game_over & (cues.is_last | step.out_of_time)
    moves = Moves(
        actions=decision.action,
        rewards=step.reward,
        life_lost=step.life_lost,
        greedy=decision.greedy,
        measured=decision.measured,
        effect=effect_of(applied, seen),
    )
    record = _Record(
        wave.live,
        moves,
        decision.has_nan,
        obs=obs if keeps_obs else None,
        seen=seen.obs if keeps_obs and not is_clean else None,
    )
    live = wave.live & ~step.game_over & ~capped
    return _Wave(games, live, wave.capped | capped, timing), record


def _see(
    agent: Agent, view: View, obs: Array, clean: Perturbed, applied: Array, key_words: Array
) -> Perturbed:
    """The rows of one view."""
    obs, seen, applied, key_words = jax.tree.map(
        lambda x: x[view.rows], (obs, clean, applied, key_words)
    )

    def each(perturbation: Perturbation, states: Array, words: Array) -> Perturbed:
        return jax.vmap(functools.partial(perturb, perturbation, agent))(
            states, key_from_words(words)
        )

    def where_applied(perturbation: Any) -> Perturbed:
        pick = jax.vmap(lambda hit, *both: jax.tree.map(functools.partial(jnp.where, hit), *both))
        return pick(applied, each(perturbation, obs, key_words), seen)

    if view.perturbation is not None:
        attack = functools.partial(where_applied, view.perturbation)
        seen = lax.cond(applied.any(), attack, lambda: seen)
    if view.background is not None:
        seen = seen._replace(obs=each(view.background, seen.obs, background_words(key_words)).obs)
    return seen
