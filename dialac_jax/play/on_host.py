"""Plays a wave of episodes in an environment that is stepped from Python."""

import itertools
import math
from collections.abc import Callable, Generator, Iterator, Sequence

import numpy as np
from jax.tree_util import Partial

from dialac_jax.agent.agent import Agent
from dialac_jax.batching import join_rows, map_rows, take_rows
from dialac_jax.envs.interface import Environment
from dialac_jax.host import usable_cores
from dialac_jax.play.acting import act, batch_size
from dialac_jax.play.episode import Cues, Episode, Script
from dialac_jax.play.step import View
from dialac_jax.play.threats import OnNewestFrame, Timing, check_stacked, pushed, timed
from dialac_jax.play.trace import Moves, Played

_BLOCK_STEPS = 256

# It pauses whenever its emulators are running, and returns its episodes.
Lane = Generator[None, None, list[Played]]


def play_wave(
    agent: Agent,
    env: Environment,
    episodes: Sequence[Episode],
    views: Sequence[View],
    progress: Callable[[int], object],
) -> list[Played]:
    view_of, size = np.empty(len(episodes), int), len(episodes)
    for number, view in enumerate(views):
        view_of[view.rows] = number
    # Two lanes, of whole batches. On one core nothing overlaps, and each would pad its last batch.
    if env.runs_in_background and len(usable_cores()) > 1:
        size = math.ceil(size / batch_size(views) / 2) * batch_size(views)
    lanes = []
    for first in range(0, len(episodes), size):
        script = Script(episodes[first : first + size], env.actions, env.max_steps)
        lanes.append(_lane(agent, env, script, views, view_of[first : first + size], progress))
    return _in_turns(lanes)


def _in_turns(lanes: Sequence[Lane]) -> list[Played]:
    """While one lane's emulators run, the network works for the next."""
    ended: dict[int, list[Played]] = {}
    try:
        while len(ended) < len(lanes):
            for number, lane in enumerate(lanes):
                try:
                    if number not in ended:
                        next(lane)
                except StopIteration as end:
                    ended[number] = end.value
    finally:
        for lane in lanes:
            lane.close()
    return [played for number in sorted(ended) for played in ended[number]]


def _lane(
    agent: Agent,
    env: Environment,
    script: Script,
    views: Sequence[View],
    view_of: np.ndarray,
    progress: Callable[[int], object],
) -> Lane:
    """Plays one episode in each environment. One that has ended is never stepped again."""
    count = len(script.episodes)
    live, capped = np.arange(count), np.zeros(count, bool)
    kept: list[list[np.ndarray]] = [[] for _ in live]
    moves, owners = [], []
    timing = Timing.start(script.timed_shares)
    holds_frames = any(isinstance(views[i].perturbation, OnNewestFrame) for i in set(view_of))
    with env.open(script.emulator_seeds, int(script.limits.max())) as pool:
        obs = pool.first_obs
        held = agent.spec.floats(obs, agent.dtype) if holds_frames else None
        for t, all_cues in enumerate(_cues(script)):
            cues = take_rows(all_cues, live)
            if timing is not None:
                arrays = obs, timing, cues.perturb
                timing, strikes = map_rows(Partial(timed), (agent,), arrays, batch_size(views))
                cues = cues._replace(perturb=strikes)
            decision, effect, attacked, perturbed = act(
                agent, views, view_of[live], obs, held, cues
            )
            pool.send(decision.action, live)
            for i in np.flatnonzero(cues.keep).tolist():
                seen = obs if views[view_of[live[i]]].is_clean else perturbed
                kept[live[i]].append(seen[i].copy())
            yield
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
            obs = step.obs
            if ended.any():
                live, obs, held, timing = take_rows((live, obs, held, timing), ~ended)
            if not len(live):
                break
    owner, joined = np.concatenate(owners), join_rows(moves)
    played = []
    for i, episode in enumerate(script.episodes):
        frames = np.array(kept.pop(0), env.dtype if episode.is_clean else agent.dtype)
        frames = frames.reshape(-1, *env.obs.shape)
        played.append(Played(episode, take_rows(joined, owner == i), bool(capped[i]), frames))
    return played


def _cues(script: Script) -> Iterator[Cues]:
    for first in itertools.count(0, _BLOCK_STEPS):
        yield from map(Cues, *script.draw(first, _BLOCK_STEPS))
