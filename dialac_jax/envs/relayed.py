"""An environment whose observations pass through a relay on their way to the agent."""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from dialac_jax.envs.interface import Environment, Pool, Step
from dialac_jax.files import Json


class Relay(abc.ABC):
    """Stands between a pool's games and the agent, and may remember all that it has seen."""

    @abc.abstractmethod
    def pass_on(
        self, which: np.ndarray, obs: np.ndarray, actions: np.ndarray, rewards: np.ndarray
    ) -> np.ndarray:
        """What the agent is shown in place of `obs`, to which those actions and rewards led."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Relayed(Environment):
    """Games that are joined late, and relayed from there on.

    Attributes:
        openings: for each emulator seed, the actions that are played before the agent takes over.
            Only the emulator runs for those, so a game is cheap to enter again.
        relay: is made from the pool's seeds and each game's last observations, oldest first.
    """

    inner: Environment
    openings: Mapping[int, np.ndarray] = dataclasses.field(hash=False)
    relay: Callable[[Sequence[int], np.ndarray], Relay] | None

    @classmethod
    def around(
        cls,
        env: Environment,
        openings: Mapping[int, np.ndarray],
        relay: Callable[[Sequence[int], np.ndarray], Relay] | None = None,
    ) -> "Relayed":
        shared = {field.name: getattr(env, field.name) for field in dataclasses.fields(Environment)}
        return cls(**shared, inner=env, openings=openings, relay=relay)

    def open(self, seeds: Sequence[int], max_steps: int) -> Pool:
        return _RelayedPool(self, seeds)

    def identity(self) -> Json:
        return self.inner.identity()


REMEMBERED_STEPS = 64


class _RelayedPool(Pool):
    def __init__(self, env: Relayed, seeds: Sequence[int]) -> None:
        self._pool = env.inner.open(seeds, env.max_steps)
        self._everyone = np.arange(len(seeds))
        past = self._play_openings([env.openings[seed] for seed in seeds])
        self._relay = env.relay(seeds, past) if env.relay else None
        self.first_obs = past[:, -1]

    def _play_openings(self, openings: Sequence[np.ndarray]) -> np.ndarray:
        lengths = np.array([len(opening) for opening in openings])
        past = np.repeat(self._pool.first_obs[:, None], REMEMBERED_STEPS, axis=1)
        for step in range(lengths.max()):
            which = np.flatnonzero(step < lengths)
            obs = self._pool.step(np.array([openings[i][step] for i in which.tolist()]), which).obs
            place = REMEMBERED_STEPS - lengths[which] + step
            past[which[place >= 0], place[place >= 0]] = obs[place >= 0]
        return past

    def send(self, actions: np.ndarray, which: np.ndarray | None = None) -> None:
        self._actions, self._which = actions, self._everyone if which is None else which
        self._pool.send(actions, which)

    def receive(self) -> Step:
        step = self._pool.receive()
        if self._relay is None:
            return step
        shown = self._relay.pass_on(self._which, step.obs, self._actions, step.reward)
        return step._replace(obs=shown)

    def __exit__(self, *exception: object) -> None:
        self._pool.__exit__(*exception)
