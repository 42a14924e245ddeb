"""Replay that stores each frame once, on each device that learns from it.

It is a ring of rows, with one column for each environment. Row t holds the newest frame of the
observation at time t, the action taken there and what came of it. The bookkeeping stays on the
host; a sample names frames by slot, and `gather` builds the stacks inside the update.
"""

import functools
import math
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dialac_jax.devices import replicated
from dialac_jax.envs.interface import Environment
from dialac_jax.errors import DialacError
from dialac_jax.host import free_memory
from dialac_jax.training.priorities import Priorities
from dialac_jax.training.settings import USUAL_STACK, TrainSettings

PRIORITY_FLOOR = 1e-3  # Priority is (|TD error| + floor) ** exponent.
_BOOKKEEPING_BYTES = 23
_USABLE_MEMORY = 0.9


class Batch(NamedTuple):
    """n-step transitions: the target is `reward + discount * value(next state)`."""

    slots: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    discount: np.ndarray
    next_slots: np.ndarray
    weight: np.ndarray


def frame_shape(env: Environment) -> tuple[int, ...]:
    """Of what each step adds. An observation that is no stack is one frame."""
    return env.obs.shape[1:] if env.stack > 1 else env.obs.shape


def replay_rows(settings: TrainSettings) -> int:
    # A short run needs no more room than it will fill.
    needed = settings.steps // settings.envs + settings.least_rows
    return min(settings.capacity_steps // settings.envs, needed)


def replay_bytes(env: Environment, settings: TrainSettings) -> int:
    per_step = math.prod(frame_shape(env)) * np.dtype(env.dtype).itemsize + _BOOKKEEPING_BYTES
    return replay_rows(settings) * settings.envs * per_step


def check_fits(env: Environment, settings: TrainSettings) -> None:
    if replay_rows(settings) < settings.least_rows + env.stack - USUAL_STACK:
        raise DialacError(f"This replay is too short for stacks of {env.stack} frames.")
    device = jax.local_devices()[0].memory_stats() or {}
    free = _USABLE_MEMORY * device.get("bytes_limit", free_memory())
    needed = replay_bytes(env, settings)
    if needed > free:
        fitting = int(replay_rows(settings) * settings.envs * free / needed)
        raise DialacError(
            f"Replay needs {needed / 1e9:.1f} GB and {free / 1e9:.1f} GB is free. "
            f"Set train.capacity_steps to {fitting} or less."
        )


def gather(frames: Array, slots: Array, obs_shape: tuple[int, ...]) -> Array:
    """A stack for each row of `slots`."""
    chex.assert_rank(slots, 2)
    stacks = frames.at[slots].get(mode="promise_in_bounds")
    # Fused with the network's first transpose, this would look up each pixel's slot anew.
    return lax.optimization_barrier(stacks).reshape(len(slots), *obs_shape)


@functools.partial(jax.jit, donate_argnums=0)
def _write(frames: Array, newest: Array, slot: int) -> Array:
    return lax.dynamic_update_slice_in_dim(frames, newest.astype(frames.dtype), slot, 0)


class Replay:
    """Uniform or prioritized. Uniform is the case where every priority has the exponent 0."""

    def __init__(self, env: Environment, settings: TrainSettings) -> None:
        self._settings = settings
        self._stack, self._frame_shape = env.stack, frame_shape(env)
        self._rows, self._columns = table = replay_rows(settings), settings.envs
        self.frames = replicated(jnp.zeros((math.prod(table), *self._frame_shape), env.dtype))
        self.priorities = Priorities(*table)
        self._action = np.zeros(table, np.int32)
        self._reward = np.zeros(table, np.float32)
        self._terminal = np.zeros(table, bool)
        self._final = np.zeros(table, bool)
        self._skipped = np.zeros(table, bool)
        self._age = np.zeros(table, np.int32)  # Earlier steps of this game.
        self._time = 0

    @property
    def can_sample(self) -> bool:
        return bool(self.priorities.row_sums.any())

    def add(
        self,
        obs: np.ndarray,
        is_final: np.ndarray,
        action: np.ndarray,
        reward: np.ndarray,
        terminal: np.ndarray,
    ) -> None:
        """Appends one row.

        Args:
            obs: what each environment showed.
            is_final: where that was a game's last frame. It is kept to bootstrap from, but the
                call that followed only reset the game, so it never starts a transition.
            action: what was done there.
            reward: what that paid. Some games pay only after an explosion, so it is credited
                `reward_lag_steps` earlier, though never to an earlier game.
            terminal: where the return stops with that reward. A time limit is not terminal.
        """
        row, previous = self._time % self._rows, (self._time - 1) % self._rows
        newest = obs.reshape(self._columns, self._stack, *self._frame_shape)[:, -1]
        self.frames = _write(self.frames, newest, row * self._columns)
        if self._time:
            self._age[row] = np.where(self._final[previous], 0, self._age[previous] + 1)
        self._action[row], self._reward[row] = action, 0
        lag = self._settings.reward_lag_steps
        earned = (row - np.minimum(lag, self._age[row])) % self._rows
        self._reward[earned, np.arange(self._columns)] += reward
        self._terminal[row], self._final[row], self._skipped[row] = terminal, is_final, is_final
        # The row whose stack needed the frame just overwritten closes, and the row whose return
        # is now complete opens.
        if self._time + self._stack > self._rows:
            self._set_row(self._time + self._stack - 1, np.zeros(self._columns))
        if (ready := self._time - self._settings.return_steps - lag) >= 0:
            self._set_row(ready, ~self._skipped[ready % self._rows] * self.priorities.largest)
        self._time += 1

    def end_lives(self, columns: np.ndarray) -> None:
        """Stops the return where these environments lost the life that the last row reported.

        Some games report it only after a long explosion. `death_lag_steps` moves the stop and the
        penalty back to the step that caused it.
        """
        lag = min(self._settings.death_lag_steps, self._time - 1)
        row = (self._time - 1 - lag) % self._rows
        self._terminal[row, columns] = True
        self._reward[row, columns] -= self._settings.life_penalty
        # Nothing that the agent did in between mattered, so it is not worth replaying.
        between = (row + 1 + np.arange(lag))[:, None] % self._rows
        self._skipped[between, columns] = True
        self.priorities.set(between, columns, np.zeros((lag, len(columns))))

    def sample(self, rng: np.random.Generator, importance_exponent: float) -> Batch:
        n, gamma = self._settings.return_steps, self._settings.discount
        rows, columns = self.priorities.sample(rng, self._settings.batch_size)
        window = (rows[:, None] + np.arange(n + 1)) % self._rows, columns[:, None]
        terminal = self._terminal[window][:, :-1]
        stops = terminal | self._final[window][:, 1:]
        stops[:, -1] = True
        length = stops.argmax(1) + 1
        counted = np.arange(n) < length[:, None]
        reward = np.sum(counted * gamma ** np.arange(n) * self._reward[window][:, :-1], axis=1)
        discount = gamma**length * ~(terminal & counted).any(1)
        priority = self.priorities.weights[rows, columns]
        return Batch(
            self._slots(rows, columns),
            self._action[rows, columns],
            reward.astype(np.float32),
            discount.astype(np.float32),
            self._slots((rows + length) % self._rows, columns),
            ((priority.min() / priority) ** importance_exponent).astype(np.float32),
        )

    def reprioritize(self, batch: Batch, td_errors: np.ndarray) -> None:
        """Call it before the next `add`, which may close the rows of this batch."""
        if exponent := self._settings.priority_exponent:
            rows, columns = np.divmod(batch.slots[:, -1], self._columns)
            self.priorities.set(rows, columns, (np.abs(td_errors) + PRIORITY_FLOOR) ** exponent)

    def _set_row(self, time: int, weights: np.ndarray) -> None:
        self.priorities.set(np.array([time % self._rows]), np.arange(self._columns), weights)

    def _slots(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        # A new game fills its stack with its first frame.
        back = np.minimum(np.arange(self._stack)[::-1], self._age[rows, columns][:, None])
        slots = (rows[:, None] - back) % self._rows * self._columns + columns[:, None]
        return slots.astype(np.int32)
