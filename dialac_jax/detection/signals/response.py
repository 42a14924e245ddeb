"""How the policy responds to one observation, from its forward pass alone.

channel drift   The Mahalanobis distance of the layers' channel means.
value drift     That of the Q-values.
texture         That of a few image statistics, for screens where nothing holds still.
near tie        How small the action gap is: a minimal attack ends on a decision boundary.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from dialac_jax.agent.agent import Agent
from dialac_jax.batching import map_states
from dialac_jax.detection.baselines import pixel_moments
from dialac_jax.detection.detector import (
    Readings,
    Reference,
    channel_means,
    fit_gaussian,
    log_mahalanobis,
)
from dialac_jax.geometry.quantities import allowed, margin

DRIFTS = ("channel drift", "value drift", "texture")
_SMALLEST_GAP = 1e-3  # Of the usual one.
_MASKED = -1e30  # In place of -inf, since a reading must be finite.


def _features(agent: Agent, obs: Array) -> dict[str, Array]:
    passed = agent.activations(obs)
    q = passed.q
    features = {"q": q, "value drift": jnp.where(allowed(q), q, q.max())}
    features["gap"] = -margin(q, jnp.argmax(q))
    if passed.hidden:
        features["channel drift"] = jnp.concatenate(channel_means(passed))
    if agent.spec.is_pixels:
        features["texture"] = pixel_moments(agent, obs)
    return features


def fit(agent: Agent, states: np.ndarray) -> Reference:
    features = map_states(_features, agent, states)
    usual_gap = np.float32(np.median(features["gap"]) + 1e-12)
    reference = {"gap": usual_gap, "nearness": np.mean(_nearness(features["gap"], usual_gap))}
    for name in features.keys() & DRIFTS:
        reference |= fit_gaussian(name, features[name])
    return reference


def read(reference: Reference, agent: Agent, obs: Array) -> Readings:
    features = _features(agent, obs)
    drifts = {
        name: log_mahalanobis(reference, name, features[name]) for name in features.keys() & DRIFTS
    }
    nearness = _nearness(features["gap"], reference["gap"]) - reference["nearness"]
    return {"q": jnp.maximum(features["q"], _MASKED), "near tie": nearness, **drifts}


def _nearness(gap: Array, usual_gap: Array) -> Array:
    return -jnp.log(jnp.clip(gap / usual_gap, _SMALLEST_GAP, 1 / _SMALLEST_GAP))
