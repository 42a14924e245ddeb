"""A network of plain layers as a file holds it, before we know how they connect."""

import dataclasses
from typing import NamedTuple

import numpy as np

from dialac_jax.agent.preprocessing import Preprocessing
from dialac_jax.agent.spec import ObsSpec
from dialac_jax.policy.graph import Graph
from dialac_jax.policy.network import Architecture

# Their wrappers end an episode at a lost life, and start each by pressing FIRE.
WITH_FIRE = Preprocessing(fire_after_life=True)
CLEANRL_FRAMES = dataclasses.replace(WITH_FIRE, grey="luma_after_resizing")


class Affine(NamedTuple):
    """A layer in Flax's layout: the kernel is (inputs, outputs) or (height, width, in, out).

    Attributes:
        norm: the scale and the bias of a LayerNorm that follows it.
    """

    name: str
    kernel: np.ndarray
    bias: np.ndarray
    norm: tuple[np.ndarray, np.ndarray] | None = None


@dataclasses.dataclass(frozen=True)
class Found:
    """A foreign network, and what its file records or its library takes for granted.

    Attributes:
        layers: in the order of the file.
        activation: None where neither says, so that it must be asked for.
        head_activation: with the number of dense layers that come before it starts to apply.
        actor: whether it gives logits. A value head is then a critic's, and is left out.
        frames: how it saw an Atari game.
        padded: whether its convolutions have Flax's "SAME" padding.
        channels_first: whether the last convolution is flattened as (channels, height, width).
        input_scale: the value of a white pixel at the network's input.
        quantiles: how many outputs average to each Q-value.
        quantiles_first: whether those outputs are laid out as (quantiles, actions).
        support: the atoms of a categorical head.
        discount: of its training.
        assumed: a sentence on each field that the file does not record, by the field's name.
    """

    library: str
    layers: list[Affine]
    activation: str | None = None
    head_activation: tuple[str, int] | None = None
    actor: bool = False
    frames: Preprocessing = Preprocessing()
    padded: bool = False
    channels_first: bool = True
    input_scale: float = 1.0
    quantiles: int = 1
    quantiles_first: bool = False
    support: tuple[float, ...] | None = None
    game: str | None = None
    discount: float | None = None
    assumed: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def reads_images(self) -> bool:
        return any(layer.kernel.ndim == 4 for layer in self.layers)


def as_its_library_does(library: str, activation: str = "relu") -> dict[str, str]:
    """What is assumed of an agent that was trained with a library's own script."""
    return {
        "activation": f"The activation is taken to be {activation}, as in {library}.",
        "frames": f"It is taken to have had the frames and FIRE of {library}'s Atari wrappers.",
    }


class Imported(NamedTuple):
    """A foreign network in one of our two forms.

    Attributes:
        notes: all that was assumed.
        white: what a graph's pixels are multiplied by first. An `Architecture` has its gain.
    """

    library: str
    architecture: Architecture | Graph
    weights: dict[str, np.ndarray]
    obs: ObsSpec
    actions: int
    frames: Preprocessing
    is_actor: bool
    notes: list[str]
    game: str | None = None
    discount: float | None = None
    white: float = 1.0
