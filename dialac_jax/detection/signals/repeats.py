"""A feed that shows the very same frames again.

frozen      For how many steps the frame has not changed, beyond a game's usual pause.
repeats     For how many changes it has followed an earlier run of frames.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dialac_jax.agent.agent import Agent
from dialac_jax.detection.detector import Readings, Reference, Signals
from dialac_jax.detection.recording import Move, Recording

STACKED = "stacked"  # A reference has this entry where each step renews one frame of a stack.
_REMEMBERED_FRAMES = 512
# A second of Atari. Games pause that long between scenes, some too seldom for calibration to see.
_USUAL_PAUSE = 15


def fit(agent: Agent, clips: Sequence[Recording]) -> Reference:
    is_stack = len(agent.spec.shape) > 2 and agent.spec.shape[0] > 1
    overlaps = (np.array_equal(clip.obs[:-1, 1:], clip.obs[1:, :-1]) for clip in clips)
    return {STACKED: np.ones((), np.uint8)} if is_stack and all(overlaps) else {}


def read(reference: Reference, agent: Agent, obs: Array) -> Readings:
    frame = (obs[-1] if STACKED in reference else obs).ravel()
    bits = lax.bitcast_convert_type(frame.astype(jnp.float32), jnp.uint32)
    odd = np.random.default_rng(0).integers(1 << 32, size=frame.size, dtype=np.uint32) | 1
    # A round number has no low bits, and a product moves bits only upwards.
    return {"checksum": jnp.sum((bits ^ bits >> 16) * odd, dtype=jnp.uint32) + 1}


def fold(
    reference: Reference, memory: Any, readings: Readings, move: Move, step: Array
) -> tuple[Any, Signals]:
    checksum = readings["checksum"]
    earlier, runs = memory or jnp.zeros((2, _REMEMBERED_FRAMES), jnp.uint32)
    is_frozen = checksum == earlier[0]
    counts = ~is_frozen | (jnp.arange(_REMEMBERED_FRAMES) == 0)
    runs = jnp.where(earlier == checksum, runs + counts, 0)
    pause = _USUAL_PAUSE if STACKED in reference else 0
    frozen = jnp.maximum(runs[0].astype(float) - pause, 0)
    signals = {"frozen": frozen, "repeats": runs[1:].max().astype(float)}
    return (jnp.concatenate([checksum[None], earlier[:-1]]), runs), signals
