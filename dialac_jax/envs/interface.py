"""What play and training ask of an environment."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from jax.typing import DTypeLike

from dialac_jax.agent.preprocessing import Preprocessing
from dialac_jax.agent.spec import ObsSpec
from dialac_jax.errors import DialacError
from dialac_jax.files import Json

WHOLE_GAME_STEPS = 27_000  # Thirty minutes of Atari, the usual cap.


class Step(NamedTuple):
    """What followed one action in each environment.

    When a game has `ended`, `obs` is its final frame. The next call only starts a new game: it
    drops the action and pays nothing, so it is not a transition.
    """

    obs: Any
    reward: Any  # In game points, never clipped.
    life_lost: Any
    game_over: Any
    out_of_time: Any

    @property
    def ended(self) -> Any:
        return self.game_over | self.out_of_time


class Pool(abc.ABC):
    """Environments that step together, one for each seed. A new pool always starts new games."""

    first_obs: np.ndarray

    @abc.abstractmethod
    def send(self, actions: np.ndarray, which: np.ndarray | None = None) -> None:
        """Starts a step in the environments `which`, or in all. It may return before the end."""

    @abc.abstractmethod
    def receive(self) -> Step:
        """Waits for the step that `send` started."""

    def step(self, actions: np.ndarray, which: np.ndarray | None = None) -> Step:
        self.send(actions, which)
        return self.receive()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:  # noqa: B027
        """Frees whatever the garbage collector would not."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Environment(abc.ABC):
    """A task with discrete actions and an array for an observation.

    Attributes:
        dtype: of its observations: uint8 for grey levels, and otherwise float32.
        max_steps: the length of a whole game.
        stack: frames along the first axis of an observation, of which each step renews one.
    """

    name: str
    obs: ObsSpec
    dtype: DTypeLike
    actions: int
    max_steps: int
    stack: int = 1

    @abc.abstractmethod
    def open(self, seeds: Sequence[int], max_steps: int) -> Pool:
        """A pool whose games are out of time after `max_steps`."""

    @abc.abstractmethod
    def identity(self) -> Json:
        """All that decides how it plays, so that stored results are never taken for another's."""

    @property
    def game(self) -> str | None:
        """The name that finds it again. A user's own environment has none."""
        return None

    @property
    def runs_in_background(self) -> bool:
        """Whether `Pool.send` starts enough work in other threads to be worth overlapping."""
        return False

    def preprocessed(self, preprocessing: Preprocessing) -> "Environment":
        if preprocessing != Preprocessing():
            raise DialacError(
                f"Preprocessing is for EnvPool's Atari games, and {self.name} is not one of them."
            )
        return self


def read_spaces(name: str, observations: Any, actions: Any) -> Json:
    """The `obs`, `dtype` and `actions` of an `Environment`, from Gymnasium's or gymnax's spaces."""
    if type(actions).__name__ != "Discrete" or actions.n < 2:
        raise DialacError(f"{name} has no discrete set of actions, which Q-learning needs.")
    kind = type(observations).__name__
    if kind not in ("Box", "MultiBinary") or not np.size(observations.shape):
        raise DialacError(
            f"{name} is observed as a {kind}, not as one array. Wrap it so that it is, as "
            "Gymnasium's FlattenObservation does."
        )
    low, high = (observations.low, observations.high) if kind == "Box" else (0, 1)
    spec = ObsSpec.of_space(observations.shape, low, high, observations.dtype)
    has_grey_levels = spec.is_pixels and np.max(high) > 1
    return {
        "obs": spec,
        "dtype": np.uint8 if has_grey_levels else np.float32,
        "actions": int(actions.n),
    }
