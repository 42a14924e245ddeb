"""A vector that does not follow from the one before and the action, by a linear model."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dialac_jax.agent.agent import Agent
from dialac_jax.detection.detector import (
    Readings,
    Reference,
    Signals,
    fit_gaussian,
    log_mahalanobis,
    running_means,
)
from dialac_jax.detection.recording import NO_ACTION, Move, Recording

_LONGEST_VECTOR = 256
_RIDGE = 1e-5


def fit(agent: Agent, clips: Sequence[Recording]) -> Reference:
    is_short = not agent.spec.is_pixels and np.prod(agent.spec.shape) <= _LONGEST_VECTOR
    if not is_short or any(clip.actions is None for clip in clips):
        return {}
    causes, effects = [], []
    for clip in clips:
        vectors = np.reshape(clip.obs, (clip.steps, -1))
        causes.append(np.hstack([vectors[:-1], np.eye(agent.actions)[clip.moves().action[1:]]]))
        effects.append(vectors[1:])
    before, after = np.concatenate(causes), np.concatenate(effects)
    if len(before) <= before.shape[1]:
        return {}
    weights, bias = _fit_linear(before, after)
    errors = fit_gaussian("dynamics", after - before @ weights - bias)
    return {"dynamics/weights": weights, "dynamics/bias": bias, **errors}


def _fit_linear(inputs: np.ndarray, outputs: np.ndarray) -> tuple[Any, Any]:
    """The weights and the bias of a ridge regression. The inputs' units do not matter."""
    mean, deviation = inputs.mean(0), inputs.std(0)
    deviation = deviation + _RIDGE * np.median(deviation) + 1e-6
    x = np.float64((inputs - mean) / deviation)
    gram = x.T @ x + _RIDGE * len(x) * np.eye(len(mean))
    weights = np.linalg.solve(gram, x.T @ outputs) / deviation[:, None]
    return np.float32(weights), np.float32(outputs.mean(0) - mean @ weights)


def read(reference: Reference, agent: Agent, obs: Array) -> Readings:
    return {"vector": obs.ravel()} if "dynamics/weights" in reference else {}


def fold(
    reference: Reference, memory: Any, readings: Readings, move: Move, step: Array
) -> tuple[Any, Signals]:
    if "vector" not in readings:
        return None, {}
    vector = readings["vector"]
    before, means = memory or (vector, None)
    causes = jnp.concatenate([before, jax.nn.one_hot(move.action, len(readings["q"]))])
    error = vector - causes @ reference["dynamics/weights"] - reference["dynamics/bias"]
    distance = log_mahalanobis(reference, "dynamics", error)
    is_known = (step > 0) & (move.action != NO_ACTION)
    means, signals = running_means(means, {"dynamics": jnp.where(is_known, distance, 0)}, step)
    return (vector, means), signals
