"""Episodes' observations, kept on disk so that memory does not grow with their number."""

import tempfile
from collections.abc import Sequence
from typing import IO, Any

import numpy as np

from dialac_jax.play.rollout import rollout
from dialac_jax.policy.policy import Policy

_AT_ONCE = 8


class Spilled(Sequence[np.ndarray]):
    """Reads an episode each time that it is asked for. The file goes when the process does."""

    def __init__(self, file: IO[bytes], offsets: list[int]) -> None:
        self._file, self._offsets = file, offsets

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Spilled(self._file, self._offsets[index])
        self._file.seek(self._offsets[index])
        return np.load(self._file)


def observations(policy: Policy, keep: np.ndarray, **options: Any) -> Spilled:
    """What the agent sees at the steps that `keep`, of (episodes, steps), picks."""
    file, offsets = tempfile.TemporaryFile(), []  # noqa: SIM115
    for first in range(0, len(keep), _AT_ONCE):
        part = keep[first : first + _AT_ONCE]
        options |= {"episodes": len(part), "first_episode": first, "max_steps": keep.shape[1]}
        for episode in rollout(policy, keep_obs=part, measure=None, **options).obs or []:
            offsets.append(file.tell())
            np.save(file, episode)
    return Spilled(file, offsets)
