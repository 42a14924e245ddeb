"""How far rewards have fallen behind half of their clean rate. An attacker cannot forge them."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from dialac_jax.agent.agent import Agent
from dialac_jax.detection.detector import Readings, Reference, Signals
from dialac_jax.detection.recording import Move, Recording


def fit(agent: Agent, clips: Sequence[Recording]) -> Reference:
    if any(clip.rewards is None for clip in clips):
        return {}
    # By their signs, so that one rare prize does not pay for a long drought.
    rate = np.sign(np.concatenate([clip.rewards for clip in clips], dtype=float)).mean()
    return {"least rate": np.float32(rate - abs(rate) / 2)}


def read(reference: Reference, agent: Agent, obs: Array) -> Readings:
    return {}


def fold(
    reference: Reference, memory: Any, readings: Readings, move: Move, step: Array
) -> tuple[Any, Signals]:
    if "least rate" not in reference:
        return None, {}
    shortfall = jnp.nan_to_num(reference["least rate"] - jnp.sign(move.reward))
    # Page's CUSUM: the largest sum over any run of steps that ends now.
    behind = jnp.maximum(0, (0 if memory is None else memory) + shortfall)
    return behind, {"low returns": behind}
