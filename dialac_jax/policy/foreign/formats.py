"""What each library's checkpoint says about its network: one short mapping for each."""

import dataclasses
import re
from typing import Any, NamedTuple

import numpy as np

from dialac_jax.errors import DialacError
from dialac_jax.policy.foreign.containers import Container

_OPENCV_FRAMES = (
    "It was trained on frames made grey and resized by OpenCV; EnvPool's differ a little."
)
_TARGET_COPY = re.compile(r"target|model_old", re.IGNORECASE)


class Affine(NamedTuple):
    """A layer in Flax's layout: the kernel is (inputs, outputs) or (height, width, in, out)."""

    name: str
    kernel: np.ndarray
    bias: np.ndarray


@dataclasses.dataclass(frozen=True)
class Found:
    """A foreign network, and what its file records or its library takes for granted.

    Attributes:
        layers: in the order of the file.
        channels_first: whether the last convolution is flattened as (channels, height, width).
        input_scale: the value of a white pixel at the network's input.
        quantiles: how many outputs average to each Q-value.
        quantiles_first: whether those outputs are laid out as (quantiles, actions).
        support: the atoms of a categorical head.
        notes: what we assumed, or cannot match.
    """

    library: str
    layers: list[Affine]
    channels_first: bool = True
    input_scale: float = 1.0
    quantiles: int = 1
    quantiles_first: bool = False
    support: tuple[float, ...] | None = None
    game: str | None = None
    notes: tuple[str, ...] = ()

    @property
    def reads_images(self) -> bool:
        return self.layers[0].kernel.ndim == 4

    def noting(self, for_images: str) -> "Found":
        notes = (*self.notes, for_images) if self.reads_images else self.notes
        return dataclasses.replace(self, notes=notes)


def recognise(container: Container) -> Found:
    if container.kind == "sb3":
        return _stable_baselines(container.content, container.settings)
    if container.kind == "flax":
        return _cleanrl_flax(container.content)
    tensors = _state_dict(container.content)
    _refuse_by_name(tensors)
    if (
        any(name.startswith("model_old.") for name in tensors)
        or "policy.model.net.1.weight" in tensors
    ):
        return _tianshou(tensors)
    if "network.0.weight" in tensors:
        return _cleanrl_torch(tensors, container.content.get("args") or {})
    found = Found(
        "PyTorch state dict", _torch_layers(tensors), notes=("Activations are taken to be ReLU.",)
    )
    return found.noting("Its input is taken to be EnvPool's four frames, divided by 255.")


def _stable_baselines(tensors: dict[str, Any], data: dict[str, Any]) -> Found:
    options = data.get("policy_kwargs") or {}
    prefix = (
        "quantile_net." if any(name.startswith("quantile_net.") for name in tensors) else "q_net."
    )
    if not (own := {name: array for name, array in tensors.items() if name.startswith(prefix)}):
        raise DialacError(
            "this Stable-Baselines3 agent is neither DQN nor QR-DQN, so it has no Q-network"
        )
    for option, allowed in (
        ("activation_fn", "ReLU"),
        ("features_extractor_class", "NatureCNN|FlattenExtractor"),
    ):
        if option in options and not re.search(rf"\.({allowed})'", options[option]):
            raise DialacError(f"we have no match for its {option}, {options[option]}")
    if "Box" not in data["observation_space"][":type:"]:
        raise DialacError("its observations are not one array of numbers")
    return Found(
        "Stable-Baselines3",
        _torch_layers(own),
        input_scale=1.0 if options.get("normalize_images", True) else 255.0,
        quantiles=options.get("n_quantiles", 200) if prefix == "quantile_net." else 1,
        quantiles_first=True,
    ).noting(f"{_OPENCV_FRAMES} It began each game with an empty stack and two actions.")


def _cleanrl_torch(tensors: dict[str, Any], args: dict[str, Any]) -> Found:
    atoms = tensors.pop("atoms", None)
    support = None if atoms is None else tuple(atoms.tolist())
    found = Found("CleanRL", _torch_layers(tensors), support=support, game=args.get("env_id"))
    return found.noting(_OPENCV_FRAMES)


def _cleanrl_flax(content: dict[str, Any]) -> Found:
    args, params = content.get("args") or {}, content.get("model_weights", content)["params"]
    layers = []
    for name in sorted(params, key=lambda name: (name.rstrip("0123456789"), len(name), name)):
        if not re.fullmatch(r"(Conv|Dense)_\d+", name):
            raise DialacError(f"we have no match for its layer {name!r}")
        layers.append(Affine(name, params[name]["kernel"], params[name]["bias"]))
    support = None
    if "n_atoms" in args:
        atoms = min(args["n_atoms"], len(layers[-1].bias))
        support = tuple(np.linspace(args["v_min"], args["v_max"], atoms).tolist())
    found = Found(
        "CleanRL (Flax)", layers, channels_first=False, support=support, game=args.get("env_id")
    )
    return found.noting(_OPENCV_FRAMES)


def _tianshou(tensors: dict[str, Any]) -> Found:
    if "tau_hat" in tensors and any("embed_model" in name for name in tensors):
        raise DialacError(
            "it is a Tianshou FQF or IQN agent, which is not a feed-forward stack of layers"
        )
    atoms, levels = tensors.pop("support", None), tensors.pop("tau_hat", None)
    found = Found(
        "Tianshou",
        _torch_layers(tensors),
        input_scale=255.0,
        quantiles=1 if levels is None else levels.size,
        support=None if atoms is None else tuple(atoms.tolist()),
    )
    return found.noting(
        "The file does not record scale_obs. Tianshou's default is pixels of 0 to 255."
    )


def _refuse_by_name(tensors: dict[str, Any]) -> None:
    """These would load, and then play on frames that they never saw."""
    for library, first in (("SA_DQN", "cnn.0"), ("SA_DQN", "0"), ("RADIAL", "model.0")):
        if np.shape(tensors.get(f"{first}.weight", 0))[1:] == (1, 8, 8):
            raise DialacError(
                f"it is from {library}, "
                "whose agents see one cropped frame and not EnvPool's stack of four"
            )


def _state_dict(content: dict[str, Any]) -> dict[str, np.ndarray]:
    """The file's own tensors, or those of the one network inside a training checkpoint."""

    def holds_weights(value: Any) -> bool:
        return isinstance(value, dict) and any(str(name).endswith("weight") for name in value)

    inner = {
        k: v for k, v in content.items() if holds_weights(v) and not _TARGET_COPY.search(str(k))
    }
    if not holds_weights(content):
        if len(inner) != 1:
            raise DialacError(f"it should hold one network, but holds {list(inner) or 'none'}")
        (content,) = inner.values()
    return {name: value for name, value in content.items() if isinstance(value, np.ndarray)}


def _torch_layers(tensors: dict[str, np.ndarray]) -> list[Affine]:
    online = {name: array for name, array in tensors.items() if not _TARGET_COPY.search(name)}
    online, layers = online or tensors, []
    for name, weight in online.items():
        layer, _, role = name.rpartition(".")
        if role == "weight" and weight.ndim in (2, 4):
            kernel = weight.T if weight.ndim == 2 else weight.transpose(2, 3, 1, 0)
            layers.append(
                Affine(
                    layer,
                    kernel,
                    online.get(name.removesuffix(role) + "bias", np.zeros(len(weight))),
                )
            )
        elif role != "bias":
            raise DialacError(f"{name!r} belongs to neither a convolution nor a dense layer")
    return layers
