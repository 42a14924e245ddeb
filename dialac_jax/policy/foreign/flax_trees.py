"""What the Flax parameters of CleanRL, Dopamine and PQN say about their networks."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from flax import traverse_util

from dialac_jax.agent.preprocessing import Preprocessing
from dialac_jax.errors import DialacError
from dialac_jax.policy.foreign import exporting
from dialac_jax.policy.foreign.found import (
    CLEANRL_FRAMES,
    WITH_FIRE,
    Affine,
    Found,
    as_its_library_does,
)

Tree = dict[str, Any]

_DOPAMINE_FRAMES = Preprocessing(
    noop_max=1, fire_reset=False, sticky_probability=0.25, empty_stack=True
)


def from_msgpack(content: Tree, path: Path) -> Found:
    args, tree = content.get("args") or {}, content.get("model_weights", content)
    if "params" not in tree:
        raise exporting.export_instead("it holds no parameters that we know", exporting.FLAX)
    layers, support = _layers(tree["params"]), None
    if "n_atoms" in args:
        atoms = min(args["n_atoms"], len(layers[-1].bias))
        support = tuple(np.linspace(args["v_min"], args["v_max"], atoms).tolist())
    has_its_atari_layers = set(tree["params"]) == {
        "Conv_0",
        "Conv_1",
        "Conv_2",
        "Dense_0",
        "Dense_1",
    }
    if not (has_its_atari_layers or args or path.suffix == ".cleanrl_model"):
        return Found("Flax parameters", layers, channels_first=False)
    return Found(
        "CleanRL (Flax)",
        layers,
        activation="relu",
        frames=CLEANRL_FRAMES,
        channels_first=False,
        support=support,
        game=args.get("env_id"),
        discount=args.get("gamma"),
        assumed=as_its_library_does("CleanRL"),
    )


def from_pickle(content: Any) -> Found:
    if not (isinstance(content, dict) and "online_params" in content):
        reason = "it is a pickle, as of Flax parameters, which does not record its network"
        raise exporting.export_instead(reason, exporting.FLAX)
    online = content["online_params"]
    if not (isinstance(online, dict) and "Conv_0" in online.get("params", ())):
        reason = "it is from Dopamine, but from before 2021 or not of an Atari network"
        raise exporting.export_instead(reason, exporting.FLAX)
    layers = _layers(online["params"])
    if any(len(layer.kernel) == 64 and layer.kernel.ndim == 2 for layer in layers):
        raise DialacError("it is Dopamine's IQN, which is not a feed-forward stack of layers")
    note = "It is taken to have seen Dopamine's frames, with sticky actions."
    return Found(
        "Dopamine",
        layers,
        activation="relu",
        frames=_DOPAMINE_FRAMES,
        padded=True,
        channels_first=False,
        assumed=as_its_library_does("Dopamine") | {"frames": note},
    )


def is_pqn(tensors: Tree) -> bool:
    return "CNN_0,Conv_0,kernel" in tensors


def from_pqn(tensors: Tree, path: Path) -> Found:
    tree, settings = traverse_util.unflatten_dict(tensors, sep=","), _pqn_settings(path)
    trunk, assumed = tree["CNN_0"], {}
    if settings.get("NORM_INPUT") or any(name.startswith("BatchNorm") for name in trunk):
        raise DialacError(
            "it is a PQN agent with batch normalisation, whose statistics are not saved"
        )
    if not settings:
        assumed["settings"] = "Its config is not beside it, so NORM_INPUT is taken to be false."
    layers = _layers({name: x for name, x in trunk.items() if not name.startswith("LayerNorm")})
    for i, layer in enumerate(layers):
        if norm := trunk.get(f"LayerNorm_{i}"):
            layers[i] = layer._replace(norm=(norm["scale"], norm["bias"]))
    return Found(
        "PQN",
        [*layers, Affine("output", tree["Dense_0"]["kernel"], tree["Dense_0"]["bias"])],
        activation="relu",
        frames=WITH_FIRE,
        channels_first=False,
        game=settings.get("ENV_NAME"),
        discount=settings.get("GAMMA"),
        assumed=assumed | {"frames": "It is taken to have been trained in EnvPool, as PQN is."},
    )


def _pqn_settings(path: Path) -> Tree:
    """Runs of several seeds at once share one config, and number their weights."""
    config = path.with_name(re.sub(r"(_vmap\d+)?\.safetensors$", "", path.name) + "_config.yaml")
    settings = yaml.safe_load(config.read_bytes()) if config.is_file() else {}
    return settings | settings.get("alg", {})


def _layers(params: Tree) -> list[Affine]:
    """In the order of their kinds and numbers. A noisy layer is read by its means."""
    layers = []
    for name in sorted(params, key=lambda name: (name.rstrip("0123456789"), len(name), name)):
        if not re.fullmatch(r"(Conv|Dense|NoisyNetwork)_\d+", name):
            raise exporting.export_instead(
                f"we have no match for its layer {name!r}", exporting.FLAX
            )
        own = {role.removesuffix("_mu"): x for role, x in params[name].items()}
        layers.append(Affine(name, own["kernel"], own["bias"]))
    return layers
