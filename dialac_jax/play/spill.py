"""Episodes' observations, kept on disk so that memory does not grow with their number."""

import itertools
import tempfile
from collections.abc import Sequence
from typing import IO, Any

import numpy as np

from dialac_jax.agent.agent import Agent
from dialac_jax.batch_sizes import batch_sizes
from dialac_jax.envs.interface import Environment
from dialac_jax.errors import DialacError
from dialac_jax.play.episode import Episode
from dialac_jax.play.loop import play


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


def observations(agent: Agent, env: Environment, episodes: Sequence[Episode]) -> Spilled:
    """What the agent sees at the steps that each episode keeps."""
    file, offsets = tempfile.TemporaryFile(), []  # noqa: SIM115
    for some in itertools.batched(episodes, batch_sizes().acting):
        for played in play(agent, env, some, measure=None):
            offsets.append(file.tell())
            try:
                np.save(file, played.obs)
                file.flush()
            except OSError as error:
                raise DialacError(
                    f"The temporary folder {tempfile.gettempdir()} cannot hold the sampled frames "
                    f"({error}). Name a larger one in TMPDIR."
                ) from error
    return Spilled(file, offsets)
