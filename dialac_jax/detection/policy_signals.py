"""A detector that reads one forward and one backward pass of the policy, and nothing else.

    faint change      Much of a game's screen is still, so most positions of the first layer repeat
                      one value exactly. Sprites move them a lot; tampering moves them a little.
    unfamiliar        Positions that moved further than they ever did in clean play, but not far
                      enough to be a sprite or a new screen.
    channel drift     The Mahalanobis distance of the layers' channel means.
    near boundary     log(G / action gap): a minimal attack leaves the state on a decision boundary.
    value drift       The Mahalanobis distance of Q, Ω and log G.
    no gradient       States whose gradient is exactly zero.
    frozen            How long the Q-values have not changed.

The first two need pixels and a first layer that is a convolution, and the third a hidden layer.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dialac_jax.agent.agent import Agent
from dialac_jax.agent.layers import Activations, kernel_of, layers_of, signal_of
from dialac_jax.agent.pixels import GREY_LEVELS
from dialac_jax.batching import map_states
from dialac_jax.detection.detector import (
    SLOW,
    Detector,
    Readings,
    Reference,
    Signals,
    channel_means,
    fit_gaussian,
    log_mahalanobis,
    running_means,
)
from dialac_jax.geometry.quantities import margin, probe_with_activations
from dialac_jax.keys import key_from_seed

# Changes at a position of the first layer, in units of its response to ±1/255 noise.
_ROUNDING, _FAINT, _SPRITE = 1 / 64, 2.0, 32.0
_HISTOGRAM_EDGES = 2.0 ** np.arange(-6, 5.5, 0.5)
_SELDOM = 0.01
_TINY = 1e-12
_ALARMING = (
    "faint change",
    "unfamiliar",
    "channel drift",
    "near boundary",
    "value drift",
    "no gradient",
)


def first_layer(agent: Agent, passed: Activations) -> Array:
    """(positions, channels), in units of the layer's response to ±1/255 noise."""
    assert passed.first is not None
    return passed.first.reshape(-1, passed.first.shape[-1]) / _grey_level_response(agent)


def _grey_level_response(agent: Agent) -> Array:
    """The norm of the change at one position of the first layer under ±1/255 noise."""
    layer = layers_of(agent.program).weighted[0]
    signal, kernel = signal_of(agent.program, layer), kernel_of(agent.program, layer)
    # What comes before the layer may round, and so have no gradient. Turning every pixel of a
    # speckled image from black to white, or back, still shows its gain.
    speckles = np.random.default_rng(0).integers(2, size=agent.spec.shape).astype(np.float32)
    before, after = agent.run(speckles), agent.run(1 - speckles)
    gain = jnp.sqrt(jnp.mean(jnp.square(after[signal] - before[signal]).astype(jnp.float32)))
    return jnp.linalg.norm(before[kernel].ravel().astype(jnp.float32)) * gain / GREY_LEVELS


def _moved(reference: Reference, first: Array) -> Array:
    """How far each position is from its usual value. The product is XLA's fastest such sum."""
    return jnp.sqrt(jnp.square(first - reference["first/usual"]) @ jnp.ones(first.shape[-1]))


def _blind_spots(reference: Reference, agent: Agent, obs: Array) -> Array:
    """The pixels that no position sees at which one grey level could count."""
    if "first/usual" not in reference:
        return jnp.ones(obs.shape, bool)
    first, pullback = jax.vjp(lambda s: first_layer(agent, agent.activations(s)), obs)
    moved, reach = _moved(reference, first), 1.5
    faint = (moved - reach < _FAINT) & (reference["first/faint"] < _SELDOM)
    watched = faint | ((moved + reach > reference["first/furthest"]) & (moved - reach < _SPRITE))
    return pullback(watched[:, None] * jax.random.normal(key_from_seed(0), first.shape))[0] == 0


def _features(agent: Agent, obs: Array) -> dict[str, Array]:
    p, passed = probe_with_activations(agent, agent.floats(obs))
    log_grad = jnp.log(p.grad_norm + _TINY)
    features = {
        "values": jnp.concatenate([p.q, jnp.stack([p.advantage, jnp.maximum(log_grad, -12)])]),
        "nearness": jnp.clip(log_grad - jnp.log(_TINY - margin(p.q, p.action)), -12, 12),
        "flat": (p.grad_norm == 0).astype(p.q.dtype),
    }
    if passed.hidden:
        features["channels"] = jnp.concatenate(channel_means(passed))
    if passed.first is not None and agent.spec.is_pixels:
        features["first"] = first_layer(agent, passed)
    return features


def _fit(agent: Agent, states: np.ndarray) -> Reference:
    features = map_states(_features, agent, states)
    reference = {
        "nearness": np.float32(np.mean(features["nearness"])),
        **fit_gaussian("values", features["values"]),
    }
    if "channels" in features:
        reference |= fit_gaussian("channels", features["channels"])
    if "first" in features:
        usual = np.median(features["first"][::4], axis=0)
        moved = np.linalg.norm(features["first"] - usual, axis=-1)
        reference |= {"first/usual": usual, "first/furthest": moved.max(0)}
        reference["first/faint"] = np.float32(
            np.mean((moved > _ROUNDING) & (moved < _FAINT), axis=0)
        )
    return reference


def _read(reference: Reference, agent: Agent, obs: Array) -> Readings:
    features = _features(agent, obs)
    readings = {
        "near boundary": features["nearness"] - reference["nearness"],
        "value drift": log_mahalanobis(reference, "values", features["values"]),
        "no gradient": features["flat"],
        "values": features["values"],
    }
    if "channels/mean" in reference:
        readings["channel drift"] = log_mahalanobis(reference, "channels", features["channels"])
    if "first/usual" in reference:
        moved = _moved(reference, features["first"])
        # Only positions where clean play seldom makes a faint change can speak of one.
        faint = (moved > _ROUNDING) & (moved < _FAINT) & (reference["first/faint"] < _SELDOM)
        unfamiliar = (moved > reference["first/furthest"] + _ROUNDING) & (moved < _SPRITE)
        readings |= {"faint change": faint.mean(), "unfamiliar": unfamiliar.mean()}
        readings["histogram"] = jnp.mean(moved[:, None] < _HISTOGRAM_EDGES[None], axis=0)
    return readings


def _fold(memory: Any, readings: Readings, step: Array) -> tuple[Any, Signals]:
    means, last_values, frozen = memory or (None, jnp.nan, 0.0)
    means, signals = running_means(
        means, {k: v for k, v in readings.items() if k in _ALARMING}, step
    )
    # The last entry, log G, is rounding noise where the gradient vanishes.
    values = readings["values"][:-1]
    same = jnp.all(jnp.abs(values - last_values) <= 1e-6 * jnp.abs(values).max())
    frozen = jnp.where(same, frozen + 1, 0.0)
    return (means, values, frozen), {**signals, "frozen": frozen}


def _least_spread(signal: str) -> float:
    """For signals that the fitting episodes may never raise at all."""
    floors = {"faint change": 0.004, "unfamiliar": 0.02, "no gradient": 0.25, "frozen": 16.0}
    return floors.get(signal.removesuffix(SLOW), 0.1)


def _clear_rise(signal: str) -> float:
    return 256.0 if signal == "frozen" else 0.0


POLICY_SIGNALS = Detector(
    _fit, _read, _fold, _least_spread, clear_rise=_clear_rise, blind_spots=_blind_spots
)
