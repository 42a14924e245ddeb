"""The online monitor: a pure init/update pair, and `detect` for a recorded episode.

state = init(monitor, policy)
state, excess = update(monitor, policy, state, obs)     # inside your own lax.scan
state.alarm_step                                        # -1 until the alarm
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jax.typing import ArrayLike

from dialac_jax.agent.agent import Agent, AgentLike, as_agent, fingerprint
from dialac_jax.agent.spec import ObsSpec, shape_of
from dialac_jax.batching import largest_batch_size, map_states, pad_rows
from dialac_jax.detection.baselines import BASELINES
from dialac_jax.detection.detector import Detector, Readings, Reference
from dialac_jax.detection.signals import POLICY_SIGNALS
from dialac_jax.devices import full_precision
from dialac_jax.errors import DialacError

DETECTORS: dict[str, Detector] = {"policy_signals": POLICY_SIGNALS, **BASELINES}
CLEAN, PERTURBED, COULD_NOT_TELL = "clean", "perturbed", "could not tell"
NOT_FINITE = "values that are not finite"

_CHUNK_STEPS = 1024


class Monitor(struct.PyTreeNode):
    """What `calibrate` learned from clean episodes. A pytree.

    Attributes:
        reference: the detector's description of clean states.
        usual, spread: each signal's clean mean, and how far above that a clean episode peaks.
        threshold: on the largest (signal - usual) / spread.
        obs: what the policy saw, for one that does not say so itself.
        steps: the episode length that it was calibrated for. It says nothing past that.
        policy_digest: the policy's fingerprint. None where it could not be taken, under `jit`.
    """

    reference: Reference
    usual: dict[str, Array]
    spread: dict[str, Array]
    threshold: Array
    detector: str = struct.field(pytree_node=False)
    obs: ObsSpec = struct.field(pytree_node=False)
    steps: int = struct.field(pytree_node=False)
    false_alarm_rate: float = struct.field(pytree_node=False)
    policy_digest: str | None = struct.field(pytree_node=False)

    @property
    def obs_shape(self) -> tuple[int, ...]:
        return self.obs.shape


class MonitorState(NamedTuple):
    """Constant in size. `raised` marks the signals that were over the threshold at the alarm."""

    memory: Any
    step: Array
    alarm_step: Array
    raised: dict[str, Array]

    @property
    def alarm(self) -> Array:
        return self.alarm_step >= 0


class Verdict(NamedTuple):
    """The answer for one episode.

    Attributes:
        status: "clean", "perturbed" or "could not tell".
        step: of the alarm, counted from 0, or None.
        signals: those that raised it.
        reason: why it could not tell.
    """

    status: str
    step: int | None = None
    signals: tuple[str, ...] = ()
    reason: str = ""

    @property
    def alarm(self) -> bool:
        return self.status == PERTURBED

    def __str__(self) -> str:
        if self.alarm:
            return f"{self.status}: alarm at step {self.step} ({', '.join(self.signals)})"
        return f"{self.status}: {self.reason}" if self.reason else self.status


def init(monitor: Monitor, q_fn: AgentLike) -> MonitorState:
    """The state before an episode's first step."""
    agent = watched_agent(monitor, q_fn)
    shapes = jax.eval_shape(functools.partial(read, monitor, agent), jnp.zeros(monitor.obs_shape))
    return first_state(monitor, shapes)


def update(
    monitor: Monitor, q_fn: AgentLike, state: MonitorState, obs: ArrayLike
) -> tuple[MonitorState, Array]:
    """Takes one observation. Also returns the score, which alarms above `monitor.threshold`."""
    agent = _traced_for(monitor, q_fn)
    agent.spec.check(obs)
    return _update(monitor, agent, state, obs)


@jax.jit
def _update(
    monitor: Monitor, agent: Agent, state: MonitorState, obs: ArrayLike
) -> tuple[MonitorState, Array]:
    return advance(monitor, state, read(monitor, agent, obs))


def detect(monitor: Monitor, q_fn: AgentLike, episode: Any) -> Verdict:
    """Judges an array of (steps, *observation shape), a piece at a time, up to its first alarm."""
    agent = watched_agent(monitor, q_fn)
    _check_shape(monitor, episode)
    if not len(episode):
        return Verdict(COULD_NOT_TELL, reason="the episode has no steps")
    state = None
    for readings in read_in_chunks(monitor, agent, episode, monitor.steps):
        state, _ = follow(monitor, readings, state)
        if state.alarm:
            break
    assert state is not None
    return verdict(monitor, state, len(episode))


def verdict(monitor: Monitor, state: MonitorState, steps: int | None = None) -> Verdict:
    """Reads a state on the host. `steps` is the episode's length, where it has not seen all."""
    if state.alarm:
        names = (name.removesuffix(" (slow)") for name, raised in state.raised.items() if raised)
        return Verdict(PERTURBED, int(state.alarm_step), tuple(dict.fromkeys(names)))
    if (steps or state.step) > monitor.steps:
        return Verdict(
            COULD_NOT_TELL,
            reason=f"no alarm in the {monitor.steps} steps that the monitor was calibrated for",
        )
    return Verdict(CLEAN)


def watched_agent(monitor: Monitor, q_fn: AgentLike) -> Agent:
    """Traces the policy, and refuses any but the monitor's own."""
    agent = _traced_for(monitor, q_fn)
    digest = digest_of(q_fn, agent)
    if digest and monitor.policy_digest not in (None, digest):
        raise DialacError(
            "This monitor was calibrated for another policy or preprocessing. "
            "Calibrate it again for this policy."
        )
    return agent


def _traced_for(monitor: Monitor, q_fn: AgentLike) -> Agent:
    return as_agent(q_fn, monitor.obs)


def digest_of(q_fn: AgentLike, agent: Agent) -> str | None:
    """None under a transformation, whose weights cannot be read."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(agent.params)):
        return None
    return fingerprint(q_fn, agent)


@full_precision
def read(monitor: Monitor, agent: Agent, obs: ArrayLike) -> Readings:
    return DETECTORS[monitor.detector].read(monitor.reference, agent, agent.admit(obs))


def read_in_chunks(monitor: Monitor, agent: Agent, episode: Any, steps: int) -> Iterator[Readings]:
    steps = min(steps, len(episode))
    for start in range(0, steps, _CHUNK_STEPS):
        chunk = episode[start : min(start + _CHUNK_STEPS, steps)]
        yield map_states(
            _read_with, agent, chunk, shared=(monitor,), batch_size=largest_batch_size()
        )


def read_episode(monitor: Monitor, agent: Agent, episode: Any) -> Readings:
    _check_shape(monitor, episode)
    if not len(episode):
        raise DialacError("An episode must hold at least one step.")
    chunks = read_in_chunks(monitor, agent, episode, len(episode))
    return jax.tree.map(lambda *parts: np.concatenate(parts), *chunks)


def _check_shape(monitor: Monitor, episode: Any) -> None:
    if shape_of(episode)[1:] != monitor.obs_shape:
        wanted = ("steps", *monitor.obs_shape)
        raise DialacError(f"An episode must have shape {wanted}, not {shape_of(episode)}.")


def _read_with(agent: Agent, monitor: Monitor, obs: Array) -> Readings:
    return read(monitor, agent, obs)


def first_memory(detector: str, readings: Any) -> Any:
    """Zeros. `readings` gives only the shapes of one step's."""
    memory, _ = jax.eval_shape(DETECTORS[detector].fold, None, readings, 0)
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), memory)


def first_state(monitor: Monitor, readings: Any) -> MonitorState:
    memory = first_memory(monitor.detector, readings)
    raised = {name: jnp.array(False) for name in (*monitor.usual, NOT_FINITE)}
    return MonitorState(memory, jnp.array(0, jnp.int32), jnp.array(-1, jnp.int32), raised)


def advance(
    monitor: Monitor, state: MonitorState, readings: Readings
) -> tuple[MonitorState, Array]:
    memory, signals = DETECTORS[monitor.detector].fold(state.memory, readings, state.step)
    signals = {
        name: (value - monitor.usual[name]) / monitor.spread[name]
        for name, value in signals.items()
    }
    # NaN exceeds no threshold, so it would otherwise pass for clean.
    finite = jnp.stack([jnp.isfinite(value).all() for value in readings.values()]).all()
    signals[NOT_FINITE] = jnp.where(finite, -jnp.inf, jnp.inf)
    score = jnp.nanmax(jnp.stack(list(signals.values())))
    fires = (score > monitor.threshold) & ~state.alarm & (state.step < monitor.steps)
    raised = {
        name: state.raised[name] | (fires & (value > monitor.threshold))
        for name, value in signals.items()
    }
    return MonitorState(
        memory, state.step + 1, jnp.where(fires, state.step, state.alarm_step), raised
    ), score


def follow(
    monitor: Monitor, readings: Readings, state: MonitorState | None = None
) -> tuple[MonitorState, np.ndarray]:
    """Advances over readings that are already taken. Returns the score at each step too."""
    count = len(next(iter(readings.values())))
    padded = jax.tree.map(
        lambda x: pad_rows(np.asarray(x), count + -count % _CHUNK_STEPS), readings
    )
    state, scores = _follow(monitor, state or _first_state_for(monitor, padded), padded, count)
    return state, np.asarray(scores)[:count]


@jax.jit
def _first_state_for(monitor: Monitor, readings: Readings) -> MonitorState:
    return first_state(monitor, jax.tree.map(lambda x: x[0], readings))


@jax.jit
def _follow(
    monitor: Monitor, state: MonitorState, readings: Readings, count: int
) -> tuple[MonitorState, Array]:
    def step(old: MonitorState, row: tuple[Array, Readings]) -> tuple[MonitorState, Array]:
        index, reading = row
        new, score = advance(monitor, old, reading)
        return jax.tree.map(lambda a, b: jnp.where(index < count, a, b), new, old), score

    return lax.scan(step, state, (jnp.arange(len(next(iter(readings.values())))), readings))
