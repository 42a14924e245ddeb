"""An attacker who runs the monitor itself, and does the most harm that leaves it quiet.

At each step it finds how it would like to change the newest frame. It then tries that change on
the detector's blind spots and on ever more of the other pixels, and shows the most harmful version
that keeps the monitor's own score under a share of its threshold.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dialac_jax.agent.agent import Agent
from dialac_jax.agent.pixels import GREY_LEVELS, to_uint8
from dialac_jax.attacks.base import Target, objective_gradient
from dialac_jax.batch_sizes import batch_sizes
from dialac_jax.batching import map_rows, take_rows
from dialac_jax.detection.monitor import Monitor, MonitorState, advance, read, score_ahead
from dialac_jax.detection.recording import Move
from dialac_jax.devices import full_precision
from dialac_jax.envs.relayed import Relay
from dialac_jax.errors import check_fields, ranged
from dialac_jax.geometry.quantities import allowed

# Shares of the strongest gradient, from which a watched entry is changed too.
_CUTS = (2.0, 0.85, 0.65, 0.45, 0.25, 0.0)


@dataclasses.dataclass(frozen=True)
class Informed:
    """What is tuned.

    Attributes:
        epsilon: the budget for each entry.
        caution: the share of the threshold that it stays under. Its actions show only later.
        temperature: of the softmax whose expected clean Q-value it lowers, in units of Q's spread.
        patience: it holds back unless an action loses this share of that spread.
    """

    epsilon: float = ranged(1 / GREY_LEVELS, 0)
    caution: float = ranged(0.9, 0, 1)
    temperature: float = ranged(0.3, 1e-3)
    patience: float = ranged(0.0, 0, 1)
    steps: int = ranged(3, 1, 100)

    def __post_init__(self) -> None:
        check_fields(self, "")


class InformedRelay(Relay):
    """`states` has the monitor's for each emulator seed, once it has seen the first observation."""

    def __init__(
        self,
        attacker: Informed,
        monitor: Monitor,
        agent: Agent,
        is_stacked: bool,
        states: Mapping[int, MonitorState],
        seeds: Sequence[int],
        past: np.ndarray,
    ) -> None:
        self._tamper = jax.tree_util.Partial(_tamperer(attacker, is_stacked))
        self._shared, self._shown = (monitor, agent), past[:, -1].copy()
        self._states = jax.tree.map(lambda *x: np.stack(x), *(states[seed] for seed in seeds))

    def pass_on(
        self, which: np.ndarray, obs: np.ndarray, actions: np.ndarray, rewards: np.ndarray
    ) -> np.ndarray:
        states = take_rows(self._states, which)
        rows = obs, self._shown[which], states, Move(actions, rewards)
        shown, states = map_rows(self._tamper, self._shared, rows, batch_size=batch_sizes().heavy)
        for whole, part in zip(*map(jax.tree.leaves, (self._states, states)), strict=True):
            whole[which] = part
        self._shown[which] = shown
        return shown


@functools.cache
def _tamperer(attacker: Informed, is_stacked: bool) -> Any:
    return functools.partial(_tamper, attacker, is_stacked)


@full_precision
def _tamper(
    attacker: Informed,
    is_stacked: bool,
    monitor: Monitor,
    agent: Agent,
    obs: Array,
    last_shown: Array,
    state: MonitorState,
    move: Move,
) -> tuple[Array, MonitorState]:
    target = Target.at(agent, obs)
    regrets = jnp.where(allowed(target.q), target.q.max() - target.q, 0) / target.scale
    held, reach = target.obs, jnp.full(obs.shape, attacker.epsilon)
    if is_stacked:
        held = jnp.concatenate([agent.floats(last_shown[1:]), held[-1:]])
        reach = reach.at[:-1].set(0)

    def expected_regret(q: Array) -> Array:
        return jax.nn.softmax(q / target.scale / attacker.temperature) @ regrets

    def moved(direction: Array) -> Array:
        return jnp.clip(held + reach * direction, *agent.bounds)

    def climb(total: Array, _: None) -> tuple[Array, None]:
        gradient = objective_gradient(agent, expected_regret, moved(jnp.sign(total)))[0]
        return total + gradient * reach / (jnp.abs(gradient * reach).max() + 1e-30), None

    pull, _ = lax.scan(climb, jnp.zeros_like(held), length=attacker.steps)
    is_free = monitor.parts.blind_spots(monitor.reference, agent, moved(jnp.sign(pull)))
    strongest = jnp.abs(pull).max(where=~is_free, initial=0)
    chosen = [is_free | (jnp.abs(pull) >= cut * strongest) for cut in _CUTS]
    candidates = jnp.stack([held, *(moved(jnp.sign(pull) * entries) for entries in chosen)])
    candidates = to_uint8(candidates) if obs.dtype == jnp.uint8 else candidates

    def outcome(shown: Array) -> tuple[MonitorState, Array, Array]:
        readings = read(monitor, agent, shown)
        q = readings["q"] if "q" in readings else agent(shown)
        # A change that flips nothing now stays in the stack, and may help the next one.
        harm = regrets[jnp.argmax(q)] + 0.01 * expected_regret(q)
        after, score = advance(monitor, state, readings, move)
        if is_stacked:  # The monitor will see this frame for as long as the agent does.
            score = jnp.maximum(score, score_ahead(monitor, after, readings, len(obs) - 1))
        return after, score, harm

    states, scores, harms = jax.vmap(outcome)(candidates)
    is_safe = scores <= attacker.caution * monitor.threshold
    # The first candidate changes nothing, and serves where no other is safe and worth it.
    best = jnp.argmax(jnp.where(is_safe & (harms >= attacker.patience), harms, -1))
    return candidates[best], take_rows(states, best)
