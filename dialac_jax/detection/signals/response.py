"""How the policy responds to one observation, from its forward pass alone.

channel drift   The Mahalanobis distance of the layers' channel means, or else of the Q-values.
                On pixels it follows the scenery and catches nothing, so there it is left out.
near tie        How small the action gap is: a minimal attack ends on a decision boundary.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from dialac_jax.agent.agent import Agent
from dialac_jax.batching import map_states
from dialac_jax.detection.detector import (
    Readings,
    Reference,
    channel_means,
    fit_gaussian,
    log_mahalanobis,
)
from dialac_jax.geometry.quantities import allowed, margin

_SMALLEST_GAP = 1e-3  # Of the usual one.
_MASKED = -1e30  # In place of -inf, since a reading must be finite.


def _response(agent: Agent, obs: Array) -> tuple[Array, Array, Array]:
    passed = agent.activations(obs)
    q = passed.q
    features = channel_means(passed) or [jnp.where(allowed(q), q, q.max())]
    return q, jnp.concatenate(features), -margin(q, jnp.argmax(q))


def fit(agent: Agent, states: np.ndarray) -> Reference:
    _, features, gaps = map_states(_response, agent, states)
    usual_gap = np.float32(np.median(gaps) + 1e-12)
    nearness = np.mean(_nearness(gaps / usual_gap))
    drift = {} if agent.spec.is_pixels else fit_gaussian("channels", features)
    return {"gap": usual_gap, "nearness": nearness, **drift}


def read(reference: Reference, agent: Agent, obs: Array) -> Readings:
    q, features, gap = _response(agent, obs)
    nearness = _nearness(gap / reference["gap"]) - reference["nearness"]
    readings = {"q": jnp.maximum(q, _MASKED), "near tie": nearness}
    if "channels/mean" in reference:
        readings["channel drift"] = log_mahalanobis(reference, "channels", features)
    return readings


def _nearness(relative_gap: Array) -> Array:
    return -jnp.log(jnp.clip(relative_gap, _SMALLEST_GAP, 1 / _SMALLEST_GAP))
