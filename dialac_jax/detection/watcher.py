"""The monitor in an ordinary Python loop, where it also gives the agent's action."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from dialac_jax.agent.agent import Agent, AgentLike
from dialac_jax.detection.monitor import (
    CLEAN,
    Monitor,
    MonitorState,
    Verdict,
    advance,
    init,
    read,
    verdict,
    watched_agent,
)
from dialac_jax.detection.recording import NO_ACTION, Move, check_actions
from dialac_jax.devices import full_precision
from dialac_jax.keys import key_from_seed


class Watched(NamedTuple):
    """The agent's greedy action at an observation, and the verdict on the episode so far."""

    action: int
    verdict: Verdict


class Watcher:
    """Watches one episode at a time, in constant memory. It keeps the weights that it was given.

        watcher, reward = dx.Watcher(monitor, policy), None
        while playing:
            action, verdict = watcher.step(obs, reward)
            obs, reward, *_ = env.step(action)

    Args:
        seed: of a stochastic agent's draws.
    """

    def __init__(self, monitor: Monitor, q_fn: AgentLike, seed: int = 0) -> None:
        self._monitor, self._agent = monitor, watched_agent(monitor, q_fn)
        first = init(monitor, self._agent if monitor.policy_digest is None else q_fn)
        self._first, self._layout = _packed(first), _Layout.of(first)
        # Two arrays in place of two for each signal. The monitor keeps only their names.
        scales = [jnp.stack(jax.tree.leaves(each)) for each in (monitor.usual, monitor.spread)]
        names = dict.fromkeys(monitor.usual)
        fixed = monitor.replace(usual=names, spread=names), scales, self._agent, key_from_seed(seed)
        self._fixed, self._tree = jax.tree.flatten(fixed)
        self._fixed = jax.device_put(self._fixed)
        self._draws = 0
        self.reset()

    def reset(self) -> None:
        """Call it before each further episode."""
        self._state, self._action, self.verdict = self._first, NO_ACTION, Verdict(CLEAN)

    def step(
        self, obs: ArrayLike, reward: float | None = None, action: int | None = None
    ) -> Watched:
        """Takes an observation and the reward that came with it.

        Args:
            action: what was played before it, if not the action that the last step gave.
        """
        obs = obs if isinstance(obs, Array) else np.asarray(obs)
        self._agent.spec.check(obs)
        if action is not None:
            check_actions(action, self._agent.actions)
        played = self._action if action is None else action
        move = np.array([played, np.nan if reward is None else reward, self._draws], np.float32)
        self._state, answer = _step(self._tree, self._layout, self._fixed, self._state, obs, move)
        self._action, has_alarmed = np.asarray(answer).tolist()
        self._draws = (self._draws + 1) % _MOST_DRAWS
        if has_alarmed and not self.verdict.alarm:
            self.verdict = verdict(self._monitor, self._layout.unpacked(self._state))
        return Watched(self._action, self.verdict)


_MOST_DRAWS = 1 << 24  # The whole numbers that a float32 holds.


def _packed(state: MonitorState) -> Array:
    """Its bytes. Each array that a compiled call takes or gives costs some microseconds."""
    leaves = (jnp.uint8(x) if x.dtype == bool else x for x in jax.tree.leaves(state))
    return jnp.concatenate([lax.bitcast_convert_type(x, jnp.uint8).ravel() for x in leaves])


class _Layout(NamedTuple):
    tree: Any
    types: tuple[tuple[tuple[int, ...], np.dtype], ...]

    @classmethod
    def of(cls, state: MonitorState) -> "_Layout":
        leaves, tree = jax.tree.flatten(state)
        return cls(tree, tuple((leaf.shape, leaf.dtype) for leaf in leaves))

    def unpacked(self, packed: Array) -> MonitorState:
        leaves, start = [], 0
        for shape, dtype in self.types:
            stop = start + int(np.prod(shape)) * dtype.itemsize
            leaves.append(packed[start:stop].view(dtype).reshape(shape))
            start = stop
        return self.tree.unflatten(leaves)


@functools.partial(jax.jit, static_argnums=(0, 1))
@full_precision
def _step(
    tree: Any, layout: _Layout, fixed: list[Array], packed: Array, obs: Array, move: Array
) -> tuple[Array, Array]:
    monitor: Monitor
    agent: Agent
    monitor, scales, agent, key = tree.unflatten(fixed)
    usual, spread = (dict(zip(sorted(monitor.usual), each, strict=True)) for each in scales)
    monitor = monitor.replace(usual=usual, spread=spread)
    action, reward, draw = move
    readings = read(monitor, agent, obs)
    state, _ = advance(monitor, layout.unpacked(packed), readings, Move(action, reward))
    if "q" in readings and not agent.stochastic:
        q = readings["q"]
    else:
        q = agent.with_key(jax.random.fold_in(key, draw.astype(int)))(obs)
    return _packed(state), jnp.stack([jnp.argmax(q), state.alarm])
