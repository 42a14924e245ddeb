"""What a detector is made of, and the parts that ours and the baselines share."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from dialac_jax.agent.agent import Agent
from dialac_jax.agent.layers import Activations
from dialac_jax.detection.recording import Move, Recording

Reference = dict[str, Any]  # Named arrays that describe clean play.
Readings = dict[str, Array]  # Named numbers from one observation.
Signals = dict[str, Array]  # Named numbers from the episode so far. Higher is more suspect.

SLOW = " (slow)"
_SPANS = {"": 8, SLOW: 32}  # Steps that a running mean remembers.


class History(NamedTuple):
    """The part of a detector that sees steps in their order, with actions and rewards.

    Attributes:
        fit: describes short clips of clean play, whose actions and rewards may be None.
        fold: (reference, memory, readings, move, steps so far) -> (memory, signals).
    """

    fit: Callable[[Agent, Sequence[Recording]], Reference]
    fold: Callable[[Reference, Any, Readings, Move, Array], tuple[Any, Signals]]


class Detector(NamedTuple):
    """A monitor standardises the signals on clean episodes, and alarms on the largest.

    Attributes:
        fit: describes a sample of clean states.
        read: the costly part. It needs no memory, so it runs in batches.
        fold: (memory, readings, steps so far) -> (memory, signals). It is traced with a memory of
            None to learn that memory's shapes, and then starts from zeros.
        least_spread: the smallest rise of a signal that may raise an alarm.
        suits: whether it can watch an agent at all.
        history: gives further signals.
        clear_rise: as `least_spread`, for steps later than those it was calibrated on.
        blind_spots: marks the entries of an observation whose values raise no suspicion by
            themselves. Only an informed attacker reads it.
    """

    fit: Callable[[Agent, np.ndarray], Reference]
    read: Callable[[Reference, Agent, Array], Readings]
    fold: Callable[[Any, Readings, Array], tuple[Any, Signals]]
    least_spread: Callable[[str], float] = lambda signal: 1e-6
    suits: Callable[[Agent], bool] = lambda agent: True
    history: History | None = None
    clear_rise: Callable[[str], float] = lambda signal: 0.0
    blind_spots: Callable[[Reference, Agent, Array], Array] = lambda _, agent, obs: obs == obs


def nothing_to_fit(agent: Agent, examples: Any) -> Reference:
    return {}


def no_signals(memory: Any, readings: Readings, step: Array) -> tuple[None, Signals]:
    return None, {}


def running_means(
    memory: Signals | None, readings: Readings, step: Array
) -> tuple[Signals, Signals]:
    """A fast and a slow exponential mean of each reading. Both start from zero."""
    means = {}
    for name, value in readings.items():
        for suffix, span in _SPANS.items():
            before = memory[name + suffix] if memory else 0
            means[name + suffix] = before + (value - before) / span
    return means, means


def fit_gaussian(name: str, samples: ArrayLike, ridge: float = 1e-4) -> Reference:
    """The mean and a whitening matrix. The ridge keeps dead or duplicate features harmless."""
    samples = np.nan_to_num(np.asarray(samples, np.float64))
    covariance = np.atleast_2d(np.cov(samples, rowvar=False))
    ridge = ridge * np.diag(covariance).mean() + 1e-12
    variances, axes = np.linalg.eigh(covariance + ridge * np.eye(len(covariance)))
    return {
        f"{name}/mean": np.float32(samples.mean(0)),
        f"{name}/whiten": np.float32(axes / np.sqrt(variances)),
    }


def log_mahalanobis(reference: Reference, name: str, features: Array) -> Array:
    """The log of the squared distance per feature, so about zero for a clean state."""
    white = (features - reference[f"{name}/mean"]) @ reference[f"{name}/whiten"]
    return jnp.log(0.1 + jnp.mean(white**2))


def channel_means(passed: Activations) -> list[Array]:
    """Each convolution's mean over positions. A network without any gives its hidden layers."""
    return [layer.mean((0, 1)) for layer in passed.hidden if layer.ndim == 3] or list(passed.hidden)
