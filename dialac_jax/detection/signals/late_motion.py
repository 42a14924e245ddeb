"""Motion on the screen that fits an older action better than the last one.

A sprite has a grey level of its own, so the way in which each level's pixels have moved says which
action was taken. A linear model of that is learned from clean play.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dialac_jax.agent.agent import Agent
from dialac_jax.batching import map_states
from dialac_jax.detection.detector import Readings, Reference, Signals, cumulative_sum, fit_linear
from dialac_jax.detection.recording import NO_ACTION, Move, Recording
from dialac_jax.detection.signals import repeats

_BANDS = 64  # Of grey levels.
_LEAST_MOVE, _MOST_MOVE = 0.2, 8  # In pixels. A longer one is another sprite.
_SHORTEST_LAG, _LONGEST_LAG = 3, 10
_TRUST = 0.8  # The rest of the model's belief is the actions' usual shares.


def _motion(agent: Agent, obs: Array) -> Array:
    """For each band, the direction from the pixels that left it to those that joined it."""
    old, new = agent.floats(obs[-2:]).reshape(2, -1)
    places = np.float32([np.ones(old.size), *np.indices(obs.shape[1:]).reshape(2, -1)]).T

    def centres(frame: Array) -> tuple[Array, Array]:
        bands = jnp.clip(frame * _BANDS, 0, _BANDS - 1).astype(jnp.int32)
        sums = jax.ops.segment_sum(places, jnp.where(old != new, bands, _BANDS), _BANDS)
        return sums[:, :1], sums[:, 1:] / jnp.maximum(sums[:, :1], 1)

    (left, start), (joined, end) = centres(old), centres(new)
    distance = jnp.abs(end - start)
    is_move = (left * joined > 0) & (distance > _LEAST_MOVE) & (distance < _MOST_MOVE)
    return jnp.sign(jnp.hstack([is_move * (end - start), joined - left])).ravel()


def fit(agent: Agent, clips: Sequence[Recording]) -> Reference:
    is_film = agent.spec.is_pixels and agent.spec.layout == "chw" and repeats.fit(agent, clips)
    if not is_film or any(clip.actions is None for clip in clips):
        return {}
    motion = map_states(_motion, agent, np.concatenate([clip.obs[1:] for clip in clips]))
    actions = np.concatenate([clip.moves().action[1:] for clip in clips])
    taken = np.eye(agent.actions)[actions]
    weights, bias = fit_linear(motion, taken, ridge=0.1)
    usual = np.float32((taken.sum(0) + 1) / (len(taken) + agent.actions))
    return {"motion/weights": weights, "motion/bias": bias, "motion/usual": usual}


def read(reference: Reference, agent: Agent, obs: Array) -> Readings:
    """The log of how much likelier the motion makes each action."""
    if "motion/weights" not in reference:
        return {}
    belief = _motion(agent, obs) @ reference["motion/weights"] + reference["motion/bias"]
    belief = jnp.maximum(belief, 0) / jnp.maximum(belief, 0).sum()
    return {"evidence": jnp.log(_TRUST * belief / reference["motion/usual"] + 1 - _TRUST)}


def fold(
    reference: Reference, memory: Any, readings: Readings, move: Move, step: Array
) -> tuple[Any, Signals]:
    if "evidence" not in readings:
        return None, {}
    earlier, sums = memory or (jnp.zeros(_LONGEST_LAG, jnp.int32), None)
    actions = jnp.concatenate([move.action[None], earlier])
    evidence = readings["evidence"][actions]
    is_known = (step > _LONGEST_LAG) & jnp.all(actions != NO_ACTION)
    sums = cumulative_sum(sums, is_known * (evidence[_SHORTEST_LAG:] - evidence[0]))
    return (actions[:-1], sums), {"late motion": sums.max()}
