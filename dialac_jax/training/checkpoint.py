"""A run's state on disk: all that resuming needs but the replay, which fills again."""

from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dialac_jax import files
from dialac_jax.errors import DialacError
from dialac_jax.files import Json
from dialac_jax.training.learner import Learner
from dialac_jax.training.loop import Diverged


class Checkpoint(NamedTuple):
    recipe: Json  # Everything that decides the result.
    step: int
    seconds: float
    curve: list[Json]
    learner: Learner


def save_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    """Replaces the last checkpoint, but never by one that has diverged."""
    header = checkpoint._asdict()
    leaves = jax.tree.leaves_with_path(jax.device_get(header.pop("learner")))
    if not all(np.isfinite(leaf).all() for _, leaf in leaves):
        raise Diverged(f"The weights are not finite at step {checkpoint.step:,}.")
    files.save_arrays(path, "checkpoint", {_name(key): leaf for key, leaf in leaves}, header)


def load_checkpoint(path: Path, template: Learner) -> Checkpoint:
    arrays, header = files.load_arrays(path, "checkpoint")
    try:
        learner = jax.tree.map_with_path(lambda key, _: jnp.asarray(arrays[_name(key)]), template)
    except KeyError as error:
        raise DialacError(f"{path} lacks the array {error}.") from error
    return Checkpoint(header["recipe"], header["step"], header["seconds"], header["curve"], learner)


def _name(key: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(key, simple=True, separator="/")
