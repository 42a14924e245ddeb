"""Actions and returns that depart from clean play. An attacker can forge neither.

odd actions     The surprise of an action, given the one before.
TD error        The log of its size.
low returns     How far rewards have fallen behind half of their clean rate.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from dialac_jax.agent.agent import Agent
from dialac_jax.detection.detector import Readings, Reference, Signals, cumulative_sum
from dialac_jax.detection.recording import NO_ACTION, Move, Recording

_SPAN = 48


def fit(agent: Agent, clips: Sequence[Recording]) -> Reference:
    reference = {}
    if all(clip.actions is not None for clip in clips):
        counts = np.full((agent.actions, agent.actions), 0.5)
        for clip in clips:
            actions = clip.moves().action[1:]
            np.add.at(counts, (actions[:-1], actions[1:]), 1)
        surprise = -np.log(counts / counts.sum(1, keepdims=True))
        reference["surprise"] = np.float32(surprise - np.average(surprise, weights=counts))
    if all(clip.rewards is not None for clip in clips):
        rate = np.sign(np.concatenate([clip.rewards for clip in clips])).mean()
        reference["least rate"] = np.float32(rate - abs(rate) / 2)
    return reference


def read(reference: Reference, agent: Agent, obs: Array) -> Readings:
    return {}


def fold(
    reference: Reference, memory: Any, readings: Readings, move: Move, step: Array
) -> tuple[Any, Signals]:
    q = readings["q"]
    before: Signals
    last_action, last_q, before = memory or (move.action, q, {})
    signals, paid = {}, jnp.sign(move.reward)
    is_known = (step > 1) & (move.action != NO_ACTION)
    if "surprise" in reference:
        surprise = is_known * reference["surprise"][last_action, move.action]
        mean = before.get("odd actions", 0)
        signals["odd actions"] = mean + (surprise - mean) / _SPAN
    if "least rate" in reference:
        shortfall = jnp.nan_to_num(reference["least rate"] - paid)
        signals["low returns"] = cumulative_sum(before.get("low returns"), shortfall)
        error = jnp.abs(last_q[move.action] - 0.99 * q.max() - paid) / reference["gap"]
        error = jnp.where(is_known, jnp.nan_to_num(jnp.log(error + 0.01)), 0)
        mean = before.get("TD error", 0)
        signals["TD error"] = mean + (error - mean) / _SPAN
    return (move.action, q, signals), signals
