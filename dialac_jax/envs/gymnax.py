"""The adapter to gymnax, whose environments are JAX functions and so stay on the device."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dialac_jax.agent.program import digest
from dialac_jax.agent.tracing import Traced, trace
from dialac_jax.envs.interface import WHOLE_GAME_STEPS, Environment, Pool, Step, read_spaces
from dialac_jax.errors import DialacError
from dialac_jax.files import Json
from dialac_jax.keys import key_from_seed

_STEP_RESULTS = 6  # Before version 1.1, gymnax could not tell a time limit from a lost game.


class JaxGame(NamedTuple):
    """One game between two steps."""

    obs: Array
    state: Any
    key: Array


class Dynamics(NamedTuple):
    """`reset(seed)` gives a game, and `step(game, action)` the next one and a `Step`. A pytree."""

    reset: Traced
    step: Traced


@dataclasses.dataclass(frozen=True, kw_only=True)
class GymnaxEnv(Environment):
    dynamics: Dynamics

    def open(self, seeds: Sequence[int], max_steps: int) -> Pool:
        return _GymnaxPool(self.dynamics, seeds, max_steps)

    def identity(self) -> Json:
        return {"dynamics": [digest(part.program, part.constants) for part in self.dynamics]}


class _Settings:
    """An environment's parameters, equal to others by their values."""

    def __init__(self, params: Any) -> None:
        leaves, tree = jax.tree.flatten(params)
        self.params = params
        self._values = tree, *((x.shape, x.dtype, x.tobytes()) for x in map(np.asarray, leaves))

    def __hash__(self) -> int:
        return hash(self._values)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Settings) and self._values == other._values


def from_gymnax(env: Any, params: Any) -> GymnaxEnv:
    # Tracing a game takes as long as playing a few. By gymnax's own rule, the object never changes.
    return _traced(env, _Settings(params), jax.dtypes.canonicalize_dtype(float))


@functools.lru_cache(maxsize=32)
def _traced(env: Any, settings: _Settings, usual_float: Any) -> GymnaxEnv:
    params = settings.params
    spaces = read_spaces(env.name, env.observation_space(params), env.action_space(params))
    if len(spaces["obs"].shape) == 3:  # Its images have their channels last, however many.
        spaces["obs"] = dataclasses.replace(spaces["obs"], layout="hwc")

    def seen(obs: Array) -> Array:
        return jnp.reshape(obs, spaces["obs"].shape).astype(spaces["dtype"])

    def reset(seed: Array) -> JaxGame:
        key, now = jax.random.split(key_from_seed(seed))
        obs, state = env.reset(now, params)
        return JaxGame(seen(obs), state, key)

    def step(game: JaxGame, action: Array) -> tuple[JaxGame, Step]:
        key, now = jax.random.split(game.key)
        results = env.step(now, game.state, action, params)
        if len(results) != _STEP_RESULTS:
            raise DialacError(f"{env.name} has an older gymnax's step. Version 1.1 is needed.")
        obs, state, reward, terminated, truncated, info = results
        outcome = Step(
            obs=seen(info["final_observation"]),
            reward=jnp.float32(reward).reshape(()),
            life_lost=jnp.array(False),
            game_over=jnp.bool_(terminated),
            out_of_time=jnp.logical_and(truncated, jnp.logical_not(terminated)),
        )
        return JaxGame(seen(obs), state, key), outcome

    number = jax.ShapeDtypeStruct((), np.int32)
    traced_reset = trace(reset, number)
    dynamics = Dynamics(traced_reset, trace(step, traced_reset.result_type, number))
    max_steps = min(int(params.max_steps_in_episode), WHOLE_GAME_STEPS)
    return GymnaxEnv(
        name=env.name, max_steps=max_steps, dynamics=jax.device_put(dynamics), **spaces
    )


@jax.jit
def new_games(dynamics: Dynamics, seeds: Array) -> JaxGame:
    return jax.vmap(lambda seed: dynamics.reset(seed))(seeds)


class _GymnaxPool(Pool):
    """For the trainer, which steps from Python. Play scans the `Dynamics` instead."""

    def __init__(self, dynamics: Dynamics, seeds: Sequence[int], max_steps: int) -> None:
        self._dynamics, self._max_steps = dynamics, max_steps
        self._games = new_games(dynamics, np.array(seeds, np.int32))
        self._steps, self._has_ended = np.zeros(len(seeds), int), np.zeros(len(seeds), bool)
        self.first_obs = np.asarray(self._games.obs)

    def send(self, actions: np.ndarray, which: np.ndarray | None = None) -> None:
        self._which = np.arange(len(actions)) if which is None else which
        restart = self._has_ended[self._which]
        self._games, self._outcome = _advance(
            self._dynamics, self._games, self._which, actions.astype(np.int32), restart
        )
        self._steps[self._which] = np.where(restart, 0, self._steps[self._which] + 1)

    def receive(self) -> Step:
        step = jax.device_get(self._outcome)
        is_late = (self._steps[self._which] >= self._max_steps) & ~step.game_over
        step = step._replace(out_of_time=step.out_of_time | is_late)
        self._has_ended[self._which] = step.ended
        return step


@jax.jit
def _advance(
    dynamics: Dynamics, games: JaxGame, which: Array, actions: Array, restart: Array
) -> tuple[JaxGame, Step]:
    def advance(game: JaxGame, action: Array, restarts: Array) -> tuple[JaxGame, Step]:
        stepped = dynamics.step(game, action)
        new = dynamics.reset(jax.random.bits(game.key, dtype=jnp.uint32).astype(jnp.int32))
        nothing = jax.tree.map(jnp.zeros_like, stepped[1])._replace(obs=new.obs)
        return jax.tree.map(lambda a, b: jnp.where(restarts, a, b), (new, nothing), stepped)

    after, step = jax.vmap(advance)(jax.tree.map(lambda x: x[which], games), actions, restart)
    return jax.tree.map(lambda whole, part: whole.at[which].set(part), games, after), step
