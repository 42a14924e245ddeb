"""The one loop that plays episodes, for evaluation and for every study."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from dialac_jax.agent.agent import Agent
from dialac_jax.agent.tracing import with_current_constants
from dialac_jax.batch_sizes import batch_sizes
from dialac_jax.devices import replicated
from dialac_jax.envs.gymnax import GymnaxEnv
from dialac_jax.envs.interface import Environment
from dialac_jax.geometry.quantities import probe
from dialac_jax.perturbation import prepared
from dialac_jax.play import on_device, on_host
from dialac_jax.play.episode import Episode
from dialac_jax.play.step import Measure, View
from dialac_jax.play.threats import NEWEST_FRAME, OnNewestFrame
from dialac_jax.play.trace import Played


def play(
    agent: Agent,
    env: Environment,
    episodes: Sequence[Episode],
    measure: Measure | None = probe,
    progress: Callable[[int], object] = lambda steps: None,
) -> Iterator[Played]:
    """Plays any mix of episodes in waves, and yields them in order as each wave ends.

    Each has an environment of its own, so short ones are never favoured. `progress` hears how many
    of the steps that their limits allow are newly behind.
    """
    agent, sizes, is_jax = replicated(agent), batch_sizes(), isinstance(env, GymnaxEnv)
    loop: Any = on_device if is_jax else on_host
    for wave in itertools.batched(episodes, sizes.device_episodes if is_jax else sizes.episodes):
        yield from loop.play_wave(agent, env, wave, _views(agent, env, wave, measure), progress)


def _views(
    agent: Agent, env: Environment, wave: Sequence[Episode], measure: Measure | None
) -> list[View]:
    """Groups the episodes that see their game through the same perturbations."""
    raw, floats = (jax.ShapeDtypeStruct(env.obs.shape, dtype) for dtype in (env.dtype, agent.dtype))
    groups = collections.defaultdict(list)
    for row, episode in enumerate(wave):
        groups[id(episode.perturbation), id(episode.background), episode.threat].append(row)

    @functools.cache
    def measure_on(obs: jax.ShapeDtypeStruct) -> Measure | None:
        return None if measure is None else with_current_constants(measure, agent, obs)

    def view(episode: Episode, rows: list[int]) -> View:
        perturbation, background = episode.perturbation, episode.background
        prepare = OnNewestFrame.prepared if episode.threat == NEWEST_FRAME else prepared
        return View(
            None if perturbation is None else prepare(perturbation, agent),
            None if background is None else prepared(background, agent),
            measure_on(raw if episode.is_clean else floats),
            np.array(rows),
        )

    return [view(wave[rows[0]], rows) for rows in groups.values()]
