"""Our detector. Each module here gives a few signals, wherever what it needs is to be had."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from dialac_jax.agent.agent import Agent
from dialac_jax.detection.detector import (
    SLOW,
    Detector,
    History,
    Readings,
    Reference,
    Signals,
    running_means,
)
from dialac_jax.detection.recording import Move, Recording
from dialac_jax.detection.signals import (
    dynamics,
    repeats,
    response,
    returns,
    screen,
    unshown_rewards,
)

_OVER_TIME = (repeats, unshown_rewards, dynamics, returns)
# On a screen that clean play never showed, these say nothing of tampering.
_ON_KNOWN_SCREENS = ("unfamiliar", "near tie")
_AVERAGED = ("faint change", "roughness", "channel drift", *_ON_KNOWN_SCREENS)
_MOST_FOR_RESPONSE = 2048


class _Rise(NamedTuple):
    """The least that may alarm: in steps that calibration has covered, and in later ones."""

    least: float
    clear: float


_RISES = {
    "faint change": _Rise(0.0005, 0.015),
    "unfamiliar": _Rise(0.002, 0.15),
    "whole screen": _Rise(3.5, 12),
    "roughness": _Rise(0.15, 0.3),
    "frozen": _Rise(2.5, 200),
    "repeats": _Rise(2.5, 150),
    "unshown rewards": _Rise(0.55, 4),
    "low returns": _Rise(1, 50),
}
_USUAL_RISE = _Rise(0.1, 4)


def _fit(agent: Agent, states: np.ndarray) -> Reference:
    reference = response.fit(agent, states[:: -(-len(states) // _MOST_FOR_RESPONSE)])
    return reference | (screen.fit(agent, states) if agent.spec.is_pixels else {})


def _fit_history(agent: Agent, clips: Sequence[Recording]) -> Reference:
    return {name: x for part in _OVER_TIME for name, x in part.fit(agent, clips).items()}


def _read(reference: Reference, agent: Agent, obs: Array) -> Readings:
    readings = response.read(reference, agent, obs)
    if agent.spec.is_pixels:
        readings |= screen.read(reference, agent, obs)
    for part in _OVER_TIME:
        readings |= part.read(reference, agent, obs)
    return readings


def _fold(memory: Any, readings: Readings, step: Array) -> tuple[Any, Signals]:
    averaged = {name: readings[name] for name in _AVERAGED if name in readings}
    for name in averaged.keys() & _ON_KNOWN_SCREENS:
        averaged[name] = jnp.where(readings.get("new screen", False), 0, averaged[name])
    _, signals = running_means(memory, averaged, step)
    if "whole screen" in readings:
        before = memory["whole screen"] if memory else 0.0
        signals = signals | {"whole screen": readings["whole screen"] * (before + 1)}
    return signals, signals


def _fold_history(
    reference: Reference, memory: Any, readings: Readings, move: Move, step: Array
) -> tuple[Any, Signals]:
    memories = []
    signals: Signals = {}
    for part, own in zip(_OVER_TIME, memory or [None] * len(_OVER_TIME), strict=True):
        remembered, more = part.fold(reference, own, readings, move, step)
        memories.append(remembered)
        signals |= more
    return memories, signals


def _rise(signal: str) -> _Rise:
    return _RISES.get(signal.removesuffix(SLOW), _USUAL_RISE)


ALL_SIGNALS = Detector(
    _fit,
    _read,
    _fold,
    least_spread=lambda signal: _rise(signal).least,
    history=History(_fit_history, _fold_history),
    clear_rise=lambda signal: _rise(signal).clear,
    blind_spots=screen.blind_spots,
)
