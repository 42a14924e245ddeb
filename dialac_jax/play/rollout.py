"""The public ways to play: episodes that are all alike, or any list of them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dialac_jax.agent.agent import AgentLike, declared
from dialac_jax.agent.preprocessing import Preprocessing
from dialac_jax.envs.resolve import EnvLike, pair_up
from dialac_jax.errors import DialacError, check_range
from dialac_jax.geometry.quantities import probe
from dialac_jax.perturbation import Perturbation
from dialac_jax.play.episode import Episode
from dialac_jax.play.loop import play
from dialac_jax.play.step import Measure
from dialac_jax.play.threats import WHOLE
from dialac_jax.play.trace import Trace, join

MOST_EPISODES = 1_000_000


def play_episodes(
    policy: AgentLike,
    game: EnvLike | None,
    episodes: Sequence[Episode],
    *,
    measure: Measure | None = probe,
    preprocessing: Preprocessing | None = None,
    progress: Callable[[int], object] = lambda steps: None,
) -> Trace:
    """Plays any mix of conditions in one batch. See `rollout` for the arguments."""
    check_range("episodes", len(episodes), 1, MOST_EPISODES)
    agent, env = pair_up(policy, game, preprocessing)
    return join(list(play(agent, env, episodes, measure, progress)))


def rollout(
    policy: AgentLike,
    game: EnvLike | None = None,
    *,
    episodes: int = 8,
    max_steps: int | np.ndarray | None = None,
    seed: int = 0,
    epsilon: float = 0.01,
    perturbation: Perturbation | None = None,
    start_step: int | np.ndarray = 0,
    share: float = 1.0,
    threat: str = WHOLE,
    background: Perturbation | None = None,
    modify: str = "second",
    modify_share: float | np.ndarray = 0.0,
    replay: np.ndarray | None = None,
    keep_obs: bool | np.ndarray = False,
    measure: Measure | None = probe,
    purpose: str = "evaluation",
    first_episode: int = 0,
    sticky_probability: float | None = None,
    preprocessing: Preprocessing | None = None,
    progress: Callable[[int], object] = lambda steps: None,
) -> Trace:
    """Plays episodes that differ only in their luck. `Episode` explains most of the arguments.

    Args:
        policy: an `Agent`, a `Policy`, or any function from a float observation to Q-values.
        game: a task of EnvPool in any usual spelling, a function that makes a Gymnasium
            environment, or the pair from `gymnax.make`. By default the policy's own.
        episodes: how many. Episode i is the same however many follow it.
        max_steps, start_step, modify_share: for all episodes, or one for each.
        replay: actions of (episodes, steps).
        keep_obs: 28 KB a step of Atari, or 113 KB as floats. An array of (episodes, steps) picks
            the steps to keep.
        measure: a function of the agent and one observation, or None to play only.
        first_episode: the index of the first episode, to go on where another call stopped.
        preprocessing: of an Atari game. By default the policy's own.
        sticky_probability: changes that one field of it.
        progress: hears how many of the steps that `max_steps` allows are newly behind.
    """
    check_range("episodes", episodes, 1, MOST_EPISODES, whole=True)
    if sticky_probability is not None:
        own = preprocessing or declared(policy).preprocessing
        preprocessing = dataclasses.replace(own, sticky_probability=sticky_probability)
    limits = _for_each("max_steps", max_steps, episodes)
    starts = _for_each("start_step", start_step, episodes)
    modified = _for_each("modify_share", modify_share, episodes)
    replays = _for_each("replay", replay, episodes, per_step=True)
    keeps = _for_each("keep_obs", keep_obs, episodes, per_step=True)
    listed = [
        Episode(
            seed=seed,
            purpose=purpose,
            index=first_episode + i,
            max_steps=limits[i],
            epsilon=epsilon,
            perturbation=perturbation,
            start_step=starts[i],
            share=share,
            threat=threat,
            background=background,
            modify=modify,
            modify_share=modified[i],
            replay=replays[i],
            keep_obs=keeps[i],
        )
        for i in range(episodes)
    ]
    return play_episodes(
        policy, game, listed, measure=measure, preprocessing=preprocessing, progress=progress
    )


def _for_each(name: str, given: Any, episodes: int, per_step: bool = False) -> list[Any]:
    if np.ndim(given) == 0:
        return [np.asarray(given).item()] * episodes
    shape = (episodes, np.shape(given)[-1]) if per_step else (episodes,)
    try:
        rows = np.broadcast_to(given, shape)
    except ValueError:
        raise DialacError(
            f"{name} must hold {episodes} episodes, not shape {np.shape(given)}."
        ) from None
    return list(rows) if per_step else rows.tolist()
