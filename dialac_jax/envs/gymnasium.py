"""The adapter to a user's Gymnasium environment. Its copies step one after another."""

import contextlib
import dataclasses
import hashlib
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dialac_jax.envs.interface import WHOLE_GAME_STEPS, Environment, Pool, Step, read_spaces
from dialac_jax.errors import DialacError
from dialac_jax.files import Json
from dialac_jax.provenance import digest, identify

_SAMPLE_STEPS = 256


@dataclasses.dataclass(frozen=True, kw_only=True)
class GymnasiumEnv(Environment):
    make: Callable[[], Any]

    def open(self, seeds: Sequence[int], max_steps: int) -> Pool:
        return _GymnasiumPool(self, seeds, max_steps)

    def identity(self) -> Json:
        """Python cannot be traced, so this is its code, its factory's, and a sample of its play."""
        sample = self._sample()
        if sample != self._sample():
            raise DialacError(
                f"{self.name} plays differently twice from one seed, so its episodes cannot be "
                "paired. Draw all its randomness from self.np_random, which reset(seed=) sets."
            )
        with contextlib.closing(self.make()) as env:
            source = digest([_source_digest(env), identify(self.make)])
            return {"play": sample, "source": source, "max_steps": self.max_steps}

    def _sample(self) -> str:
        actions = np.random.default_rng(0).integers(self.actions, size=(_SAMPLE_STEPS, 1))
        with self.open([0], self.max_steps) as pool:
            played = [pool.first_obs, *(array for row in actions for array in pool.step(row))]
        return hashlib.sha256(b"".join(array.tobytes() for array in played)).hexdigest()[:16]


def from_gymnasium(make: Callable[[], Any], example: Any) -> GymnasiumEnv:
    """`example` is one result of `make`, which is closed here."""
    with contextlib.closing(example):
        spec = example.spec
        name = spec.id if spec else type(example.unwrapped).__name__
        spaces = read_spaces(name, example.observation_space, example.action_space)
    max_steps = min((spec and spec.max_episode_steps) or WHOLE_GAME_STEPS, WHOLE_GAME_STEPS)
    return GymnasiumEnv(name=name, max_steps=max_steps, make=make, **spaces)


@dataclasses.dataclass
class _Copy:
    """One environment, and where its present game stands."""

    env: Any
    steps: int = 0
    lives: int = 0
    has_ended: bool = False

    def reset(self, seed: int | None = None) -> np.ndarray:
        obs, info = self.env.reset(seed=seed)
        self.steps, self.lives, self.has_ended = 0, info.get("lives", 0), False
        return obs

    def step(self, action: int, max_steps: int) -> Step:
        if self.has_ended:
            return Step(self.reset(), 0.0, False, False, False)
        obs, reward, terminated, truncated, info = self.env.step(
            action + self.env.action_space.start
        )
        lives_before, self.lives = self.lives, info.get("lives", 0)
        self.steps += 1
        out_of_time = (truncated or self.steps >= max_steps) and not terminated
        self.has_ended = bool(terminated or out_of_time)
        return Step(
            obs, float(reward), self.lives < lives_before, bool(terminated), bool(out_of_time)
        )


class _GymnasiumPool(Pool):
    def __init__(self, env: GymnasiumEnv, seeds: Sequence[int], max_steps: int) -> None:
        self._games = [_Copy(env.make()) for _ in seeds]
        if len({id(game.env.unwrapped) for game in self._games}) < len(seeds):
            raise DialacError(f"The function for {env.name} must make a new environment each time.")
        self._dtype, self._max_steps = env.dtype, max_steps
        firsts = [game.reset(int(seed)) for game, seed in zip(self._games, seeds, strict=True)]
        self.first_obs = np.array(firsts, self._dtype)

    def send(self, actions: np.ndarray, which: np.ndarray | None = None) -> None:
        self._sent = (
            actions.tolist(),
            self._games if which is None else [self._games[i] for i in which],
        )

    def receive(self) -> Step:
        steps = [
            game.step(action, self._max_steps) for action, game in zip(*self._sent, strict=True)
        ]
        joined = Step(*map(np.array, zip(*steps, strict=True)))
        return joined._replace(obs=joined.obs.astype(self._dtype, copy=False))

    def __exit__(self, *exception: object) -> None:
        for game in self._games:
            game.env.close()


def _source_digest(env: Any) -> str:
    layers = [env]
    while layers[-1] is not env.unwrapped:
        layers.append(layers[-1].env)
    sha = hashlib.sha256(str(env.spec and env.spec.kwargs).encode())
    for layer in layers:
        with contextlib.suppress(TypeError, OSError):  # A notebook's class has no file.
            sha.update(Path(inspect.getfile(type(layer))).read_bytes())
    return sha.hexdigest()[:16]
