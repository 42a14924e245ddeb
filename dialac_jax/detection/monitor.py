"""The online monitor: a pure init/update pair, and `detect` for a recorded episode.

state = init(monitor, policy)
state, score = update(monitor, policy, state, obs, action, reward)  # inside your own lax.scan
state.alarm_step                                                    # -1 until the alarm
"""

import collections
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
from dialac_jax.batch_sizes import batch_sizes
from dialac_jax.batching import join_rows, map_states, pad_rows, take_rows
from dialac_jax.detection.baselines import BASELINES
from dialac_jax.detection.detector import SLOW, Detector, Readings, Reference, Signals
from dialac_jax.detection.policy_signals import POLICY_SIGNALS
from dialac_jax.detection.recording import (
    CHUNK_STEPS,
    NO_ACTION,
    Move,
    Recording,
    as_recording,
    check_actions,
)
from dialac_jax.detection.signals import ALL_SIGNALS
from dialac_jax.devices import full_precision
from dialac_jax.errors import DialacError

OURS = "all_signals"
DETECTORS: dict[str, Detector] = {OURS: ALL_SIGNALS, "policy_signals": POLICY_SIGNALS, **BASELINES}
CLEAN, PERTURBED, COULD_NOT_TELL = "clean", "perturbed", "could not tell"
NOT_FINITE = "values that are not finite"

_CLEAR = 2.0  # Past `Monitor.steps`, a signal must rise this many times as far.


class Monitor(struct.PyTreeNode):
    """What `calibrate` learned from clean episodes. A pytree.

    Attributes:
        reference: the detector's description of clean play.
        usual, spread: each signal's clean mean, and how far above that a clean episode peaks.
        threshold: on the largest (signal - usual) / spread.
        detector, parts: the detector's name, and its functions.
        obs: what the policy saw, for one that does not say so itself.
        steps: how far into an episode calibration reached. Later it alarms on clear evidence only.
        policy_digest: the policy's fingerprint. None where it could not be taken, under `jit`.
    """

    reference: Reference
    usual: dict[str, Array]
    spread: dict[str, Array]
    threshold: Array
    detector: str = struct.field(pytree_node=False)
    parts: Detector = struct.field(pytree_node=False)
    obs: ObsSpec = struct.field(pytree_node=False)
    steps: int = struct.field(pytree_node=False)
    false_alarm_rate: float = struct.field(pytree_node=False)
    policy_digest: str | None = struct.field(pytree_node=False)

    @property
    def obs_shape(self) -> tuple[int, ...]:
        return self.obs.shape

    @property
    def signals(self) -> tuple[str, ...]:
        return (*sorted(self.usual), NOT_FINITE)


class MonitorState(NamedTuple):
    """Constant in size. `raised` marks which of the monitor's `signals` caused the alarm."""

    memory: Any
    step: Array
    alarm_step: Array
    raised: Array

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


class Steps(NamedTuple):
    """Consecutive steps of an episode, as one detector has read them."""

    readings: Readings
    moves: Move


def init(monitor: Monitor, q_fn: AgentLike) -> MonitorState:
    """The state before an episode's first step."""
    agent = watched_agent(monitor, q_fn)
    shapes = jax.eval_shape(functools.partial(read, monitor, agent), jnp.zeros(monitor.obs_shape))
    return first_state(monitor, shapes)


def update(
    monitor: Monitor,
    q_fn: AgentLike,
    state: MonitorState,
    obs: ArrayLike,
    action: ArrayLike = NO_ACTION,
    reward: ArrayLike = np.nan,
) -> tuple[MonitorState, Array]:
    """Takes one observation, with the action that led to it and that action's reward.

    It also returns the score, which alarms above `monitor.threshold`.
    """
    agent = watched_agent(monitor, q_fn)
    agent.spec.check(obs)
    return _update(monitor, agent, state, obs, Move(action, reward))


@jax.jit
def _update(
    monitor: Monitor, agent: Agent, state: MonitorState, obs: ArrayLike, move: Move
) -> tuple[MonitorState, Array]:
    return advance(monitor, state, read(monitor, agent, obs), move)


def detect(monitor: Monitor, q_fn: AgentLike, episode: Any) -> Verdict:
    """Judges a `Recording`, a `Trace` of one episode, or an array of (steps, *observation shape).

    It reads a piece at a time, up to the first alarm.
    """
    state, agent = None, watched_agent(monitor, q_fn)
    for steps in read_in_chunks(monitor, agent, as_recording(episode)):
        state, _ = follow(monitor, steps, state)
        if state.alarm:
            break
    if state is None:
        return Verdict(COULD_NOT_TELL, reason="the episode has no steps")
    return verdict(monitor, state)


def verdict(monitor: Monitor, state: MonitorState) -> Verdict:
    """Reads a state on the host."""
    if not state.alarm:
        return Verdict(CLEAN)
    names = (monitor.signals[i].removesuffix(SLOW) for i in np.flatnonzero(state.raised))
    return Verdict(PERTURBED, int(state.alarm_step), tuple(dict.fromkeys(names)))


def watched_agent(monitor: Monitor, q_fn: AgentLike) -> Agent:
    """Traces the policy, and refuses any but the monitor's own."""
    agent = as_agent(q_fn, monitor.obs)
    if monitor.policy_digest and digest_of(q_fn, agent) not in (None, monitor.policy_digest):
        raise DialacError(
            "This monitor was calibrated for another policy or preprocessing. "
            "Calibrate it again for this policy."
        )
    return agent


_recent_digests: collections.deque[tuple[tuple[Any, ...], str]] = collections.deque(maxlen=4)


def digest_of(q_fn: AgentLike, agent: Agent) -> str | None:
    """None under a transformation, whose weights cannot be read."""
    weights = jax.tree.leaves(agent.params)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in weights):
        return None
    # A loop asks at every step, and JAX's arrays never change.
    parts = (q_fn, agent.program, *weights)
    for known, digest in tuple(_recent_digests):
        if list(map(id, known)) == list(map(id, parts)):
            return digest
    _recent_digests.append((parts, digest := fingerprint(q_fn, agent)))
    return digest


@full_precision
def read(monitor: Monitor, agent: Agent, obs: ArrayLike) -> Readings:
    return monitor.parts.read(monitor.reference, agent, agent.admit(obs))


def read_in_chunks(monitor: Monitor, agent: Agent, episode: Recording) -> Iterator[Steps]:
    if shape_of(episode.obs)[1:] != monitor.obs_shape:
        wanted = ("steps", *monitor.obs_shape)
        raise DialacError(f"An episode must have shape {wanted}, not {shape_of(episode.obs)}.")
    check_actions(episode.actions, agent.actions)
    moves, size = episode.moves(), min(batch_sizes().states, CHUNK_STEPS)
    for first, obs in zip(range(0, episode.steps, CHUNK_STEPS), episode.chunks(), strict=True):
        readings = map_states(_read_with, agent, obs, shared=(monitor,), batch_size=size)
        yield Steps(readings, steps_between(moves, first, first + len(obs)))


def read_episode(monitor: Monitor, q_fn: AgentLike, episode: Any) -> Steps:
    agent = watched_agent(monitor, q_fn)
    if not (chunks := list(read_in_chunks(monitor, agent, as_recording(episode)))):
        raise DialacError("An episode must hold at least one step.")
    return join_rows(chunks)


def steps_between[T](steps: T, start: int, stop: int) -> T:
    return take_rows(steps, slice(start, stop))


def _read_with(agent: Agent, monitor: Monitor, obs: Array) -> Readings:
    return read(monitor, agent, obs)


@full_precision
def _fold(
    monitor: Monitor, memory: Any, readings: Readings, move: Move, step: Array
) -> tuple[Any, Signals]:
    own, of_history = memory
    own, signals = monitor.parts.fold(own, readings, step)
    if history := monitor.parts.history:
        move = Move(jnp.asarray(move.action, jnp.int32), jnp.asarray(move.reward, jnp.float32))
        of_history, more = history.fold(monitor.reference, of_history, readings, move, step)
        signals = signals | more
    return (own, of_history), signals


def first_state(monitor: Monitor, readings: Any) -> MonitorState:
    """`readings` gives only the shapes of one step's."""
    shapes, _ = jax.eval_shape(_fold, monitor, (None, None), readings, Move(), 0)
    memory = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
    raised = jnp.zeros(len(monitor.signals), bool)
    return MonitorState(memory, jnp.array(0, jnp.int32), jnp.array(-1, jnp.int32), raised)


def advance(
    monitor: Monitor, state: MonitorState, readings: Readings, move: Move
) -> tuple[MonitorState, Array]:
    state, _, score = _advance(monitor, state, readings, move)
    return state, score


def _advance(
    monitor: Monitor, state: MonitorState, readings: Readings, move: Move
) -> tuple[MonitorState, Signals, Array]:
    memory, signals = _fold(monitor, state.memory, readings, move, state.step)
    # NaN exceeds no threshold, so it would otherwise pass for clean.
    finite = jnp.array([jnp.isfinite(value).all() for value in readings.values()]).all()
    scores = [_score(monitor, name, signals[name], state.step) for name in sorted(monitor.usual)]
    each = jnp.stack([*scores, jnp.where(finite, -jnp.inf, jnp.inf)])
    raises = (each > monitor.threshold) & ~state.alarm
    alarm_step = jnp.where(raises.any(), state.step, state.alarm_step)
    advanced = MonitorState(memory, state.step + 1, alarm_step, state.raised | raises)
    return advanced, signals, jnp.nanmax(each)


def score_ahead(monitor: Monitor, state: MonitorState, readings: Readings, steps: int) -> Array:
    """What the score comes to if the readings stay as they are. History's signals are left out."""
    memory, _ = state.memory
    for step in range(steps):
        memory, signals = monitor.parts.fold(memory, readings, state.step + step)
    scores = [_score(monitor, name, value, state.step) for name, value in signals.items()]
    return jnp.max(jnp.array([-jnp.inf, *scores]))


def _score(monitor: Monitor, name: str, value: Array, step: Array) -> Array:
    spread = monitor.spread[name]
    for_clear_evidence = jnp.maximum(
        _CLEAR * spread, monitor.parts.clear_rise(name) / monitor.threshold
    )
    return (value - monitor.usual[name]) / jnp.where(
        step < monitor.steps, spread, for_clear_evidence
    )


class Followed(NamedTuple):
    """At each step."""

    signals: dict[str, np.ndarray]
    scores: np.ndarray


def follow(
    monitor: Monitor, steps: Steps, state: MonitorState | None = None
) -> tuple[MonitorState, Followed]:
    """Advances over steps that are already read, a chunk at a time so that it compiles once."""
    count, parts = len(steps.moves.action), []
    for first in range(0, count, CHUNK_STEPS):
        chunk = steps_between(steps, first, first + CHUNK_STEPS)
        chunk = jax.tree.map(lambda array: pad_rows(array, CHUNK_STEPS), chunk)
        state = state or _first_state_for(monitor, chunk.readings)
        state, followed = _follow(monitor, state, chunk, count - first)
        parts.append(followed)
    assert state is not None
    return state, take_rows(join_rows(parts), slice(count))


@jax.jit
def _first_state_for(monitor: Monitor, readings: Readings) -> MonitorState:
    return first_state(monitor, jax.tree.map(lambda x: x[0], readings))


@jax.jit
def _follow(
    monitor: Monitor, state: MonitorState, steps: Steps, count: int
) -> tuple[MonitorState, Any]:
    def step(old: MonitorState, row: tuple[Array, Steps]) -> tuple[MonitorState, Any]:
        index, (readings, move) = row
        new, signals, score = _advance(monitor, old, readings, move)
        kept = jax.tree.map(lambda a, b: jnp.where(index < count, a, b), new, old)
        return kept, Followed(signals, score)  # type: ignore[arg-type]

    return lax.scan(step, state, (jnp.arange(CHUNK_STEPS), steps))
