"""Published and naive detectors, behind the same calibration and the same running means as ours."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dialac_jax.agent.agent import Agent, compiled
from dialac_jax.batching import map_states
from dialac_jax.detection.detector import (
    Detector,
    Readings,
    Reference,
    Signals,
    channel_means,
    fit_gaussian,
    log_mahalanobis,
    running_means,
)
from dialac_jax.errors import DialacError
from dialac_jax.geometry.quantities import cross_entropy, l2_norm, probe
from dialac_jax.statistics.correlation import spearman

WINDOW = 64
_SECOND_ORDER_STEP = 1e-4


def _two_sided(name: str, statistic: Callable[[Agent, Array], Array]) -> Detector:
    """Alarms when the running mean of one statistic leaves its clean range on either side."""

    def fit(agent: Agent, states: np.ndarray) -> Reference:
        return {"mean": np.float32(np.mean(map_states(statistic, agent, states)))}

    def read(reference: Reference, agent: Agent, obs: Array) -> Readings:
        excess = statistic(agent, obs) - reference["mean"]
        return {f"high {name}": excess, f"low {name}": -excess}

    return Detector(fit, read, running_means)


def _entropy(agent: Agent, obs: Array) -> Array:
    return jax.scipy.special.entr(jax.nn.softmax(agent.preferences(obs))).sum()


@compiled
def second_order(agent: Agent, obs: Array) -> Array:
    """Korkmaz and Brown-Cohen (2023): J(s + η) - J(s) - ∇J·η, with η = ε·sign(∇J) / ‖∇J‖₂."""
    action = jnp.argmax(agent(obs))

    def loss(s: Array) -> Array:
        return cross_entropy(agent.preferences(s), action)

    value, gradient = jax.value_and_grad(loss)(obs)
    eta = _SECOND_ORDER_STEP * jnp.sign(gradient) / jnp.maximum(l2_norm(gradient), 1e-6)
    return loss(obs + eta) - value - jnp.sum(gradient * eta)


def _tamed_second_order(agent: Agent, obs: Array) -> Array:
    """It spans many orders of magnitude, so a few states would swamp a mean of it."""
    return jnp.arcsinh(second_order(agent, obs) / 1e-6)


def _channel_means(agent: Agent, obs: Array) -> list[Array]:
    if not (means := channel_means(agent.activations(obs))):
        raise DialacError("The mahalanobis detector needs a network with a hidden layer.")
    return means


def _fit_channels(agent: Agent, states: np.ndarray) -> Reference:
    layers = map_states(_channel_means, agent, states)
    return {
        k: v for i, layer in enumerate(layers) for k, v in fit_gaussian(f"layer {i}", layer).items()
    }


def _read_channels(reference: Reference, agent: Agent, obs: Array) -> Readings:
    """Lee et al. (2018): the Mahalanobis distance of each layer's channel means."""
    layers = enumerate(_channel_means(agent, obs))
    return {f"layer {i}": log_mahalanobis(reference, f"layer {i}", means) for i, means in layers}


def _pixel_moments(agent: Agent, obs: Array) -> Array:
    s = agent.spec.planes(agent.floats(obs)) if agent.spec.is_image else agent.floats(obs)
    steps = jnp.abs(jnp.diff(s, axis=-1))
    return jnp.stack([s.mean(), s.std(), steps.mean(), jnp.mean(steps == 0), jnp.mean(s == 0)])


def _fit_pixels(agent: Agent, states: np.ndarray) -> Reference:
    limits = {"low": agent.floats(states.min(0)), "high": agent.floats(states.max(0))}
    return limits | fit_gaussian("moments", map_states(_pixel_moments, agent, states))


def _read_pixels(reference: Reference, agent: Agent, obs: Array) -> Readings:
    """Ignores the policy: a few image statistics, and pixels outside their clean range."""
    outside = jnp.maximum(reference["low"] - obs, obs - reference["high"])
    moments = log_mahalanobis(reference, "moments", _pixel_moments(agent, obs))
    return {"pixel moments": moments, "pixels out of range": jnp.mean(outside > 1e-6)}


def _read_pair(reference: Reference, agent: Agent, obs: Array) -> Readings:
    p = probe(agent, obs)
    return {"pair": jnp.stack([p.advantage, p.grad_norm])}


def _fold_window(memory: Any, readings: Readings, step: Array) -> tuple[Array, Signals]:
    """Algorithm 1's ρ over the last `WINDOW` steps. It is silent where ρ is undetermined."""
    pairs = (
        (jnp.zeros((WINDOW, 2)) if memory is None else memory)
        .at[step % WINDOW]
        .set(readings["pair"])
    )
    rho = jnp.where(step + 1 >= WINDOW, spearman(pairs[:, 0], pairs[:, 1]), jnp.nan)
    return pairs, {"high ρ": jnp.nan_to_num(1 + rho), "low ρ": jnp.nan_to_num(1 - rho)}


BASELINES = {
    "windowed_algorithm1": Detector(lambda agent, states: {}, _read_pair, _fold_window),
    "entropy": _two_sided("entropy", _entropy),
    "mahalanobis": Detector(
        _fit_channels, _read_channels, running_means, suits=lambda agent: agent.has_hidden_layers
    ),
    "second_order": _two_sided("curvature", _tamed_second_order),
    "pixels": Detector(
        _fit_pixels,
        _read_pixels,
        running_means,
        least_spread=lambda signal: 1e-3,
        suits=lambda agent: agent.spec.is_pixels,
    ),
}
