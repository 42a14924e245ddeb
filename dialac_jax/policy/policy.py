"""A Q-network with its weights and what is known about it."""

import dataclasses
import functools
import hashlib
import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct, traverse_util
from jax import Array
from jax.typing import ArrayLike

from dialac_jax.errors import DialacError, check_fields, ranged
from dialac_jax.files import Json
from dialac_jax.geometry.bounds import Layers
from dialac_jax.policy.network import Architecture, Params, QNetwork
from dialac_jax.qfunction import (
    GREY_LEVELS,
    Activations,
    check_image_scale,
    full_precision,
    is_image,
)

Limits = tuple[tuple[float, ...], tuple[float, ...]]


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """How the emulator makes an Atari observation: four grey 84 x 84 frames, oldest first."""

    frame_skip: int = ranged(4, 2, 60)
    noop_max: int = ranged(30, 1, 1000)
    fire_reset: bool = True
    sticky_probability: float = ranged(0.0, 0, 1)

    def __post_init__(self) -> None:
        check_fields(self, "preprocessing.")


def _static(default: Any = dataclasses.MISSING) -> Any:
    return struct.field(pytree_node=False, default=default)


class Policy(struct.PyTreeNode):
    """A function from one observation to Q-values, and a pytree whose leaves are its weights.

    Attributes:
        game: EnvPool's name for the game, where known.
        limits: the lowest and highest value of each entry of a vector observation, where known.
        history_json: `history` as text, because `jit` hashes the fields that are not weights.
    """

    params: Params
    architecture: Architecture = _static()
    obs_shape: tuple[int, ...] = _static()
    actions: int = _static()
    game: str | None = _static(None)
    preprocessing: Preprocessing = _static(Preprocessing())
    limits: Limits | None = _static(None)
    name: str = _static("policy")
    history_json: str = _static("[]")

    def __call__(self, obs: ArrayLike) -> Array:
        return self.activations(obs).q

    def activations(self, obs: ArrayLike) -> Activations:
        self.check_input(obs)
        return _forward((self.architecture, self.obs_shape, self.actions), self.params, obs)

    @property
    def network(self) -> QNetwork:
        return QNetwork(self.architecture, self.obs_shape, self.actions)

    @property
    def layers(self) -> Layers:
        return self.network.layers(self.params)

    @property
    def bounds(self) -> tuple[ArrayLike, ArrayLike]:
        """The box that attacks keep an observation in."""
        if self.limits:
            return np.array(self.limits[0], np.float32), np.array(self.limits[1], np.float32)
        return (0.0, 1.0) if is_image(self.obs_shape) else (-np.inf, np.inf)

    @property
    def grey_level_response(self) -> Array:
        """The norm of the change at one position of `Activations.first` under ±1/255 noise."""
        return (
            jnp.linalg.norm(self.params["conv0"]["kernel"].ravel())
            * self.architecture.gain
            / GREY_LEVELS
        )

    @property
    def history(self) -> list[Json]:
        """How it came to be, oldest first: an entry for its import and one for each training."""
        return json.loads(self.history_json)

    @property
    def weights(self) -> dict[str, Array]:
        """The parameters under flat names, such as "conv0/kernel"."""
        return traverse_util.flatten_dict(self.params, sep="/")

    def digest(self) -> str:
        """Identifies the function and its preprocessing, whatever the name or history."""
        design = self.architecture  # The weights' names and shapes tell the rest of it.
        facts = design.gain, design.convolutions, design.support, self.obs_shape
        sha = hashlib.sha256(json.dumps([facts, dataclasses.astuple(self.preprocessing)]).encode())
        for name, array in sorted(self.weights.items()):
            sha.update(name.encode() + np.asarray(array).tobytes())
        return sha.hexdigest()[:16]

    def check_input(self, obs: Any, *, batched: bool = False) -> None:
        shape = np.shape(obs)[batched:]
        if shape != self.obs_shape:
            hint = " Use jax.vmap for a batch." if shape[1:] == self.obs_shape else ""
            raise DialacError(
                f"This policy takes an observation of shape {self.obs_shape}, not {shape}.{hint}"
            )
        if is_image(shape):
            check_image_scale(obs)

    def __repr__(self) -> str:
        return (
            f"Policy({self.name!r}, game={self.game!r}, {self.obs_shape} -> {self.actions} actions)"
        )


def new_policy(
    key: Array,
    architecture: Architecture = Architecture(),
    obs_shape: tuple[int, ...] = (4, 84, 84),
    actions: int = 18,
    **about: Any,
) -> Policy:
    """An untrained policy. `about` sets the other fields of `Policy`."""
    params = QNetwork(architecture, obs_shape, actions).initial_params(key)
    return Policy(params, architecture, obs_shape, actions, **about)


@functools.partial(jax.jit, static_argnums=0)
@full_precision
def _forward(design: tuple[Any, ...], params: Params, obs: ArrayLike) -> Activations:
    return QNetwork(*design).apply({"params": params}, obs)  # type: ignore[return-value]
