"""What a PyTorch state dict says about its network, and which library its names are from."""

import dataclasses
import re
from pathlib import Path
from typing import Any

import numpy as np

from dialac_jax.errors import DialacError
from dialac_jax.policy.foreign import exporting
from dialac_jax.policy.foreign.found import (
    CLEANRL_FRAMES,
    WITH_FIRE,
    Affine,
    Found,
    as_its_library_does,
)
from dialac_jax.policy.foreign.options import Setting
from dialac_jax.policy.foreign.pickles import Pickled

Tensors = dict[str, np.ndarray]

_TARGET_COPY = re.compile(r"target|model_old", re.IGNORECASE)
_CRITIC = re.compile(r"critic", re.IGNORECASE)
_ACTOR = re.compile(
    r"(^|[._])(actor|pi|logits|policy_head|action_head|action_net)([._]|$)", re.IGNORECASE
)
_NOISE = re.compile(r"(weight|bias)_(sigma|epsilon)$|(sigma|epsilon)_(weight|bias)$")
_TIANSHOU = re.compile(r"model_old\.|(policy\.)?model\.(net\.0\.0|model\.model\.0)\.weight")
# By game: how many rows lower its crop lies, and how many of the actions it has.
_SA_DQN_GAMES = {"Pong": (10, 4), "Freeway": (0, 3), "BankHeist": (0, 6), "RoadRunner": (20, 6)}


def recognise(content: Any, path: Path, setting: Setting | None) -> Found:
    tensors = _state_dict(content)
    if any(map(_TIANSHOU.match, tensors)):
        return _tianshou(tensors)
    first = next((name for name, x in tensors.items() if x.shape[1:] == (1, 8, 8)), None)
    if first in ("cnn.0.weight", "0.weight"):
        return _sa_dqn(tensors, setting)
    if first == "model.0.weight":
        return _radial(tensors)
    args = content["args"] if isinstance(content.get("args"), dict) else {}
    has_its_atari_layers = {f"network.{i}.weight" for i in (0, 2, 4, 7)} <= tensors.keys()
    is_its_c51 = "model_weights" in content and "atoms" in tensors
    if has_its_atari_layers or is_its_c51 or path.suffix == ".cleanrl_model":
        return _cleanrl(tensors, args)
    assumed = {
        "frames": "It is taken to have seen EnvPool's usual frames.",
        "input_scale": "A white pixel is taken to reach it as 1.",
    }
    return _of_actor_or_q("PyTorch state dict", tensors, assumed=assumed)


def without_compiling(tensors: dict[str, Any]) -> Tensors:
    """`torch.compile` puts a level of its own into the names."""
    arrays = {name: x for name, x in tensors.items() if isinstance(x, np.ndarray)}
    return {str(name).replace("_orig_mod.", ""): x for name, x in arrays.items()}


def layers_of(tensors: Tensors) -> list[Affine]:
    """Those of the online network. A noisy layer is read by its means."""
    online = {name: x for name, x in tensors.items() if not _TARGET_COPY.search(name)} or tensors
    online = {name.removesuffix("_mu"): x for name, x in online.items() if not _NOISE.search(name)}
    layers = []
    for name, weight in online.items():
        layer, _, role = name.rpartition(".")
        if role == "weight" and weight.ndim in (2, 4):
            kernel = weight.T if weight.ndim == 2 else weight.transpose(2, 3, 1, 0)
            bias = online.get(name.removesuffix(role) + "bias", np.zeros(len(weight)))
            layers.append(Affine(layer, kernel, bias))
        elif role != "bias":
            is_batch_norm = f"{layer}.running_mean" in online
            kind = "a BatchNorm" if is_batch_norm else "neither a convolution nor a dense layer"
            reason = f"{name!r} belongs to {kind}, and a state dict does not say how that is used"
            lines = exporting.WITH_BATCH_NORM if is_batch_norm else exporting.PYTORCH
            raise exporting.export_instead(reason, lines)
    return layers


def _of_actor_or_q(library: str, tensors: Tensors, **fields: Any) -> Found:
    own = {name: x for name, x in tensors.items() if not _CRITIC.search(name)} or tensors
    is_actor = len(own) < len(tensors) or any(map(_ACTOR.search, own))
    found = Found(library, layers_of(own), actor=is_actor, **fields)
    notes = {"actor": "By its layers' names, it is taken to be an actor."} if is_actor else {}
    if any(map(_NOISE.search, tensors)):
        notes["noise"] = "Its noisy layers are read by their means."
    return dataclasses.replace(found, assumed=found.assumed | notes)


def _cleanrl(tensors: Tensors, args: dict[str, Any]) -> Found:
    atoms = tensors.pop("atoms", None)
    activation = "tanh" if "actor.0.weight" in tensors else "relu"  # Its PPO for vectors has tanh.
    return _of_actor_or_q(
        "CleanRL",
        tensors,
        activation=activation,
        frames=CLEANRL_FRAMES,
        support=None if atoms is None else tuple(atoms.tolist()),
        game=args.get("env_id"),
        discount=args.get("gamma"),
        assumed=as_its_library_does("CleanRL", activation),
    )


def _tianshou(tensors: Tensors) -> Found:
    if any("embed_model" in name for name in tensors):
        raise DialacError(
            "it is a Tianshou FQF or IQN agent, which is not a feed-forward stack of layers"
        )
    atoms, levels = tensors.pop("support", None), tensors.pop("tau_hat", None)
    assumed = {
        "frames": "It is taken to have been trained in EnvPool, with FIRE after each lost life.",
        "input_scale": "The file does not record scale_obs. Tianshou's default is 0 to 255.",
    }
    return Found(
        "Tianshou",
        layers_of(tensors),
        activation="relu",
        frames=WITH_FIRE,
        input_scale=255.0,
        quantiles=1 if levels is None else levels.size,
        support=None if atoms is None else tuple(atoms.tolist()),
        assumed=as_its_library_does("Tianshou") | assumed,
    )


def _sa_dqn(tensors: Tensors, setting: Setting | None) -> Found:
    if setting is None:
        raise DialacError(
            "it is from SA_DQN, which crops each game in its own way, so name the game"
        )
    shift, actions = _SA_DQN_GAMES.get(setting.name, (0, setting.actions))
    frames = dataclasses.replace(
        WITH_FIRE,
        grey="luma",
        crop=(21 + shift, 189 + shift, -4, 164),
        transposed=True,
        stack=1,
        action_subset=tuple(range(actions)) if actions < setting.actions else None,
    )
    note = f"It is taken to have seen SA_DQN's one transposed frame, with a crop_shift of {shift}."
    assumed = as_its_library_does("SA_DQN") | {"frames": note}
    return Found("SA_DQN", layers_of(tensors), "relu", frames=frames, assumed=assumed)


def _radial(tensors: Tensors) -> Found:
    frames = dataclasses.replace(
        WITH_FIRE,
        grey="mean",
        crop=(34, 194, 0, 160),
        size=(80, 80),
        interpolation="bilinear",
        pooled_frames=3,
        stack=1,
    )
    note = (
        "It is taken to have seen RADIAL's default crop. Its config.json has others for some games."
    )
    assumed = as_its_library_does("RADIAL") | {"frames": note}
    return Found("RADIAL", layers_of(tensors), "relu", frames=frames, assumed=assumed)


def _state_dict(content: Any) -> Tensors:
    """The file's own tensors, or those of the one network inside a training checkpoint."""

    def holds_weights(value: Any) -> bool:
        items = value.items() if isinstance(value, dict) else ()
        return any(isinstance(x, np.ndarray) and "weight" in str(name) for name, x in items)

    if holds_weights(content):
        return without_compiling(content)
    entries = content if isinstance(content, dict) else {"": content}
    inner = {str(k): v for k, v in entries.items() if holds_weights(v)}
    inner = {name: v for name, v in inner.items() if not _TARGET_COPY.search(name)}
    actors = [name for name in inner if not _CRITIC.search(name)]
    if len(inner) > len(actors) == 1:
        return {f"actor.{name}": x for name, x in without_compiling(inner[actors[0]]).items()}
    if len(inner) == 1:
        return without_compiling(*inner.values())
    if not inner and (objects := [x.origin for x in entries.values() if isinstance(x, Pickled)]):
        reason = f"it pickles a Python object ({objects[0]}), and we run no code from a file"
        raise exporting.export_instead(reason, exporting.PYTORCH)
    raise DialacError(f"it should hold one network, but holds {list(inner) or 'none'}")
