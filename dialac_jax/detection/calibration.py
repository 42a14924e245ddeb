"""Fits a monitor on clean episodes, so that a stated share of clean episodes raises an alarm.

Consecutive frames are dependent, so the unit is the whole episode. A third of the episodes
describes clean play. The rest only set the threshold, at a rank among their peak scores that a
further clean episode exceeds with the chosen probability at most (split conformal prediction).
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dialac_jax import files
from dialac_jax.agent.agent import Agent, AgentLike, agent_for
from dialac_jax.agent.spec import ObsSpec, shape_of
from dialac_jax.batching import stack_padded
from dialac_jax.detection.detector import Readings, Signals
from dialac_jax.detection.monitor import (
    DETECTORS,
    Monitor,
    digest_of,
    first_memory,
    follow,
    read_episode,
)
from dialac_jax.errors import DialacError, check_choice, check_range
from dialac_jax.files import PathLike

MIN_FITTING_EPISODES = 4
_REFERENCE_STATES = 2048
_ARRAYS = ("reference", "usual", "spread")


class NothingToMonitor(DialacError):
    """The policy does not respond to its input."""


def calibrate(
    q_fn: AgentLike,
    clean_episodes: Sequence[Any],
    false_alarm_rate: float = 0.05,
    *,
    detector: str = "policy_signals",
) -> Monitor:
    """Learns what clean play looks like to this policy.

    Args:
        clean_episodes: arrays of (steps, *observation shape), such as `rollout(...).obs`. A rate
            of 0.05 needs 23, and 60 are better.
        false_alarm_rate: the chance that a further clean episode raises an alarm at any step.
        detector: ours, or one of the baselines in `DETECTORS`.
    """
    fitting = fitting_count(len(clean_episodes), false_alarm_rate)
    for episode in clean_episodes:
        if (
            len(shape_of(episode)) < 2
            or not len(episode)
            or np.shape(episode)[1:] != np.shape(clean_episodes[0])[1:]
        ):
            raise DialacError(
                "Each clean episode must be an array of (steps, *observation shape), "
                "with one step or more."
            )
    steps = max(map(len, clean_episodes))
    agent = agent_for(q_fn, clean_episodes[0][:1], batched=True)
    monitor = describe_clean_play(
        agent, clean_episodes[:fitting], detector, steps, false_alarm_rate
    )
    monitor = monitor.replace(policy_digest=digest_of(q_fn, agent))
    return set_threshold(
        monitor, [read_episode(monitor, agent, episode) for episode in clean_episodes]
    )


def fitting_count(episodes: int, false_alarm_rate: float) -> int:
    """How many of the episodes describe clean play. Refuses too few for the rate."""
    check_range("false_alarm_rate", false_alarm_rate, 1e-4, 0.5)
    for_threshold = math.ceil(1 / false_alarm_rate - 1e-9) - 1
    needed = for_threshold + MIN_FITTING_EPISODES
    if episodes < needed:
        raise DialacError(
            f"A false-alarm rate of {false_alarm_rate:g} needs at least {needed} clean episodes, "
            f"not {episodes}."
        )
    return max(MIN_FITTING_EPISODES, min(episodes // 3, episodes - for_threshold))


def describe_clean_play(
    agent: Agent,
    fitting_episodes: Sequence[Any],
    detector: str,
    steps: int,
    false_alarm_rate: float,
) -> Monitor:
    """A monitor that can take readings, but has no threshold and names no policy yet."""
    check_choice("detector", detector, DETECTORS)
    # Some fitting episodes stay unseen here, so that `spread` shows how far new ones stray.
    seen = fitting_episodes[: len(fitting_episodes) * 2 // 3]
    stride = -(-sum(map(len, seen)) // _REFERENCE_STATES)
    samples = [np.array(episode[::stride]) for episode in seen]
    if len({sample.dtype == np.uint8 for sample in samples}) > 1:
        samples = [agent.spec.floats(sample) for sample in samples]
    states = np.concatenate(samples)
    agent.spec.check(states, batched=True)
    reference = jax.tree.map(jnp.asarray, DETECTORS[detector].fit(agent, states))
    return Monitor(
        reference=reference,
        usual={},
        spread={},
        threshold=jnp.array(jnp.inf),
        detector=detector,
        obs=agent.spec,
        steps=steps,
        false_alarm_rate=false_alarm_rate,
        policy_digest=None,
    )


def set_threshold(monitor: Monitor, readings: Sequence[Readings]) -> Monitor:
    """Completes a monitor from the readings of all clean episodes, the fitting ones first."""
    if not all(np.isfinite(values).all() for values in jax.tree.leaves(list(readings))):
        raise DialacError(
            "The clean episodes give values that are not finite, "
            "so nothing can be calibrated on them."
        )
    fitting = fitting_count(len(readings), monitor.false_alarm_rate)
    signals = _signals(monitor.detector, stack_padded(readings[:fitting]))
    lengths = np.array([len(jax.tree.leaves(episode)[0]) for episode in readings[:fitting]])
    played = np.arange(lengths.max()) < lengths[:, None]
    if "frozen" in signals and np.all(
        np.asarray(signals["frozen"])[played] >= np.nonzero(played)[1]
    ):
        raise NothingToMonitor(
            "The Q-values never change in the clean episodes, so no change could be told from them."
        )
    usual, spread = {}, {}
    for name, values in jax.device_get(signals).items():
        usual[name] = np.float32(values[played].mean())
        peak = values.max(1, where=played, initial=-np.inf).max()
        spread[name] = np.float32(
            max(peak - usual[name], DETECTORS[monitor.detector].least_spread(name))
        )
    monitor = monitor.replace(usual=usual, spread=spread, threshold=np.float32(np.inf))
    peaks = np.sort([follow(monitor, episode)[1].max() for episode in readings[fitting:]])
    rank = math.ceil((len(peaks) + 1) * (1 - monitor.false_alarm_rate) - 1e-9)
    # Games repeat screens, so peaks tie. The hair keeps rounding from breaking a tie into an alarm.
    return monitor.replace(threshold=np.float32(peaks[rank - 1] + 1e-3))


@functools.partial(jax.jit, static_argnums=0)
def _signals(detector: str, readings: Readings) -> Signals:
    """The raw signals of each episode at each step."""
    fold = DETECTORS[detector].fold

    def one_episode(readings: Readings) -> Signals:
        memory = first_memory(detector, jax.tree.map(lambda x: x[0], readings))
        steps = jnp.arange(len(jax.tree.leaves(readings)[0]))
        return lax.scan(lambda memory, row: fold(memory, *row), memory, (readings, steps))[1]

    return jax.vmap(one_episode)(readings)


def save_monitor(monitor: Monitor, path: PathLike) -> None:
    """Writes one safetensors file, atomically."""
    files.save_arrays(path, "monitor", *stored_form(monitor))


def stored_form(monitor: Monitor) -> tuple[dict[str, Any], files.Json]:
    """The arrays and the header of its file."""
    arrays = {
        f"{group}:{name}": array
        for group in _ARRAYS
        for name, array in getattr(monitor, group).items()
    }
    names = ("detector", "obs_shape", "steps", "false_alarm_rate", "policy_digest")
    header = {name: getattr(monitor, name) for name in names} | {
        "obs": dataclasses.asdict(monitor.obs)
    }
    return {**arrays, "threshold": monitor.threshold}, {"monitor": header}


def load_monitor(path: PathLike) -> Monitor:
    arrays, header = files.load_arrays(path, "monitor")
    groups: dict[str, Any] = {group: {} for group in _ARRAYS}
    threshold = jnp.asarray(arrays.pop("threshold"))
    for key, array in arrays.items():
        group, name = key.split(":", 1)
        groups[group][name] = jnp.asarray(array)
    facts = header["monitor"]
    shape, spec = tuple(facts.pop("obs_shape")), facts.pop("obs", None)
    obs = ObsSpec(**spec) if spec else ObsSpec.of_array(shape)
    return Monitor(**groups, threshold=threshold, obs=obs, **facts)
