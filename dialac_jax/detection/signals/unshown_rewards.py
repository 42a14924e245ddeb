"""Rewards that the screen does not show. A game's score changes when it pays, and a late feed's
does not. Where the score is drawn is learned from clean play.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from dialac_jax.agent.agent import Agent
from dialac_jax.agent.pixels import GREY_LEVELS
from dialac_jax.detection.detector import Readings, Reference, Signals
from dialac_jax.detection.recording import Move, Recording

_PIXELS = 64
_VISIBLE = 4.5 / GREY_LEVELS
_FEWEST_REWARDS = 8
_PRIOR_MISSES = 3  # Keeps a pixel that changed once, by luck at a reward, from looking perfect.


def fit(agent: Agent, clips: Sequence[Recording]) -> Reference:
    if not agent.spec.is_pixels or any(clip.rewards is None for clip in clips):
        return {}
    hits, changes = np.zeros((2, _newest(agent, clips[0].obs)[0].size), int)
    rewards = 0
    for clip in clips:
        frames = agent.spec.floats(_newest(agent, clip.obs)).reshape(clip.steps, -1)
        changed = np.abs(np.diff(frames, axis=0)) > _VISIBLE
        is_paid = clip.rewards[: clip.steps - 1] != 0
        follows_pay = is_paid | np.concatenate([[False], is_paid[:-1]])
        hits += changed[follows_pay].sum(0)
        changes += changed.sum(0)
        rewards += is_paid.sum()
    if rewards < _FEWEST_REWARDS:
        return {}
    precision = hits / (changes + _PRIOR_MISSES)
    best = np.argsort(-precision, kind="stable")[:_PIXELS]
    chosen = np.where(precision[best] > precision.max() / 2, best, best[0])
    return {"score/pixels": chosen.astype(np.int32)}


def _newest(agent: Agent, obs: Any) -> Any:
    """Of a batch."""
    return obs[:, -1] if agent.spec.layout == "chw" else obs


def read(reference: Reference, agent: Agent, obs: Array) -> Readings:
    if "score/pixels" not in reference:
        return {}
    return {"score": _newest(agent, obs[None]).ravel()[reference["score/pixels"]]}


def fold(
    reference: Reference, memory: Any, readings: Readings, move: Move, step: Array
) -> tuple[Any, Signals]:
    """A reward has two steps to show. Each that does not adds one, and each that does halves."""
    if "score" not in readings:
        return None, {}
    score = readings["score"]
    before, was_paid, was_shown, unshown = memory or (score, False, False, 0.0)
    is_shown = jnp.any(jnp.abs(score - before) > _VISIBLE)
    settled = jnp.where(was_shown | is_shown, unshown / 2, unshown + 1)
    unshown = jnp.where(was_paid, settled, unshown)
    return (score, jnp.abs(move.reward) > 0, is_shown, unshown), {"unshown rewards": unshown}
