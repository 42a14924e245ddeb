"""Published and naive detectors, behind the same calibration and the same running means as ours."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dialac_jax.agent.agent import Agent, compiled
from dialac_jax.batching import map_states
from dialac_jax.detection.detector import (
    Detector,
    History,
    Readings,
    Reference,
    Signals,
    channel_means,
    fit_gaussian,
    log_mahalanobis,
    no_signals,
    nothing_to_fit,
    running_means,
)
from dialac_jax.detection.recording import Move, Recording
from dialac_jax.errors import DialacError
from dialac_jax.geometry.quantities import cross_entropy, l2_norm, probe
from dialac_jax.statistics.correlation import spearman

WINDOW = 64
_AD3_SPAN = 128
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
    moments = log_mahalanobis(reference, "moments", _pixel_moments(agent, obs))
    return {
        "pixel moments": moments,
        "pixels out of range": jnp.mean(~_within_range(reference, agent, obs)),
    }


def _within_range(reference: Reference, agent: Agent, obs: Array) -> Array:
    return jnp.maximum(reference["low"] - obs, obs - reference["high"]) <= 1e-6


def _read_greedy(reference: Reference, agent: Agent, obs: Array) -> Readings:
    return {"greedy": jnp.argmax(agent(obs))}


def _fit_action_pairs(agent: Agent, clips: Sequence[Recording]) -> Reference:
    counts = np.ones((agent.actions, agent.actions), np.float32)
    states = np.concatenate([clip.obs for clip in clips])
    greedy = map_states(functools.partial(_read_greedy, {}), agent, states)["greedy"]
    for actions in np.split(greedy, np.cumsum([clip.steps for clip in clips])[:-1]):
        np.add.at(counts, (actions[:-1], actions[1:]), 1)
    return {"pairs": counts / counts.sum()}


def _fold_action_pairs(
    reference: Reference, memory: Any, readings: Readings, move: Move, step: Array
) -> tuple[Any, Signals]:
    """AD3 (Tekgul et al., 2022): how far pairs of consecutive actions are from their clean shares.

    Its shares run over the whole episode so far. Here old pairs fade, or a late onset could not
    move them in time.
    """
    clean, action = reference["pairs"], readings["greedy"]
    drift, before = memory or (jnp.zeros_like(clean), action)
    pair = jnp.zeros_like(clean).at[before, action].set(1)
    drift += (step > 0) * (pair - clean - drift) / _AD3_SPAN
    shares = jnp.maximum(clean + drift, 0)
    return (drift, action), {"action pairs": jax.scipy.special.rel_entr(shares, clean).sum()}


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
    "windowed_algorithm1": Detector(nothing_to_fit, _read_pair, _fold_window),
    "ad3": Detector(
        nothing_to_fit,
        _read_greedy,
        no_signals,
        history=History(_fit_action_pairs, _fold_action_pairs),
    ),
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
        blind_spots=_within_range,
    ),
}
