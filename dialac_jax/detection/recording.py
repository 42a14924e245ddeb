"""One recorded episode: what the agent saw and, where they are known, what it did and earned."""

import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from dialac_jax.agent.spec import shape_of
from dialac_jax.errors import DialacError
from dialac_jax.play.trace import Trace

NO_ACTION = -1
CHUNK_STEPS = 512


class Move(NamedTuple):
    """The action that led to an observation, and its reward. Unknown ones are -1 and NaN."""

    action: Any = NO_ACTION
    reward: Any = np.nan


class Recording(NamedTuple):
    """`actions[t]` is taken at `obs[t]`, and `rewards[t]` follows. The last ones may be left out.

    Attributes:
        obs: an array of (steps, *observation shape), or anything that slices like one.
    """

    obs: Any
    actions: Any = None
    rewards: Any = None

    @property
    def steps(self) -> int:
        return len(self.obs)

    def part(self, start: int, stop: int) -> "Recording":
        return Recording(*(None if x is None else x[start:stop] for x in self))

    def chunks(self) -> Iterator[Any]:
        """The observations, a few at a time."""
        return (self.obs[t : t + CHUNK_STEPS] for t in range(0, self.steps, CHUNK_STEPS))

    def moves(self) -> Move:
        """For each observation."""
        return moves_before(self.steps, self.actions, self.rewards)

    def checksums(self) -> np.ndarray:
        """Of each observation."""
        chunks = map(np.ascontiguousarray, self.chunks())
        return np.array([zlib.crc32(obs) for chunk in chunks for obs in chunk], np.uint32)


def moves_before(steps: int, actions: Any, rewards: Any) -> Move:
    moves = Move(np.full(steps, NO_ACTION, np.int32), np.full(steps, np.nan, np.float32))
    for shifted, given in zip(moves, (actions, rewards), strict=True):
        if given is not None:
            shifted[1:] = given[: steps - 1]
    return moves


def as_recordings(episodes: Any) -> list[Recording]:
    """From a `Trace`, or from any mix of recordings and bare arrays."""
    if isinstance(episodes, Recording):
        return [as_recording(episodes)]
    if not isinstance(episodes, Trace):
        return [as_recording(episode) for episode in episodes]
    if episodes.obs is None or list(map(len, episodes.obs)) != episodes.steps.tolist():
        raise DialacError("This trace lacks observations. Play it with keep_obs=True.")
    played = zip(episodes.obs, episodes.actions, episodes.rewards, strict=True)
    return [Recording(*each).part(0, len(each[0])) for each in played]


def as_recording(episode: Any) -> Recording:
    """From a `Trace` of one episode, or a bare array."""
    if isinstance(episode, Trace):
        if len(episode.steps) != 1:
            raise DialacError(
                f"This trace holds {len(episode.steps)} episodes. Judge one at a time, as in "
                "`for episode in dx.detection.as_recordings(trace)`."
            )
        return as_recordings(episode)[0]
    obs, actions, rewards = episode if isinstance(episode, Recording) else Recording(episode)
    obs = np.asarray(obs) if isinstance(obs, list | tuple) else obs
    if len(shape_of(obs)) < 2:
        raise DialacError(
            f"An episode must be an array of (steps, *observation shape), not of {shape_of(obs)}."
        )
    return Recording(obs, _column("actions", actions, obs), _column("rewards", rewards, obs))


def check_actions(actions: Any, count: int) -> None:
    given = np.atleast_1d([] if actions is None else actions)
    if len(wrong := given[~np.isin(given, np.arange(count))]):
        raise DialacError(f"Actions must be whole numbers from 0 to {count - 1}, not {wrong[0]}.")


def _column(name: str, given: Any, obs: Any) -> np.ndarray | None:
    if given is None:
        return None
    values = np.asarray(given)
    if values.shape[1:] == (1,):
        values = values[:, 0]
    if values.shape not in ((len(obs),), (len(obs) - 1,)):
        raise DialacError(
            f"{name} must hold one number for each of {len(obs)} steps, not shape {values.shape}."
        )
    if values.dtype.kind not in "buif" or not np.isfinite(values).all():
        raise DialacError(f"{name} must be finite numbers.")
    return values
