"""The policy file: weights in safetensors, with all else that a `Policy` holds as metadata."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import msgspec
import numpy as np
from flax import traverse_util

from dialac_jax import files
from dialac_jax.agent.agent import Q_VALUES
from dialac_jax.agent.preprocessing import Preprocessing
from dialac_jax.errors import DialacError
from dialac_jax.files import Json, PathLike
from dialac_jax.policy.graph import Graph
from dialac_jax.policy.network import Architecture
from dialac_jax.policy.policy import Policy
from dialac_jax.policy.scaling import Scaling


def describe(policy: Policy) -> Json:
    """Everything but the weights, as the file's metadata holds it."""
    design = policy.architecture
    if isinstance(design, Graph):
        network = {"graph": msgspec.to_builtins(design)}
    else:
        network = {"architecture": design.stored()}
    return {
        "game": policy.game,
        "obs_shape": policy.obs_shape,
        "actions": policy.actions,
        **network,
        "preprocessing": policy.preprocessing.stored(),
        "limits": policy.limits,
        "history": policy.history,
        **policy.optional_facts(),
    }


def save_policy(policy: Policy, path: PathLike) -> None:
    """Writes one safetensors file, atomically."""
    if type(policy) is not Policy:
        raise DialacError(
            f"A policy file holds one of our networks and no code, so a {type(policy).__name__} "
            "would not come back as it is. Keep it in a module, and name it as module:function."
        )
    weights = {name: np.asarray(array, np.float32) for name, array in policy.weights.items()}
    files.save_arrays(path, "policy", weights, describe(policy))


def read_policy_file(path: PathLike) -> Policy:
    return assemble(path, *files.load_arrays(path, "policy"))


def assemble(path: PathLike, weights: Mapping[str, Any], description: Json) -> Policy:
    """The inverse of `Policy.weights` and `describe`. Refuses weights that do not fit."""
    try:
        limits = description["limits"]
        policy = Policy(
            params=traverse_util.unflatten_dict(dict(weights), sep="/"),
            architecture=msgspec.convert(description["graph"], Graph)
            if "graph" in description
            else Architecture(**description["architecture"]),
            obs_shape=tuple(description["obs_shape"]),
            actions=description["actions"],
            game=description["game"],
            preprocessing=Preprocessing(**description["preprocessing"]),
            limits=limits and (tuple(limits[0]), tuple(limits[1])),
            name=Path(path).stem,
            history_json=json.dumps(description["history"]),
            layout=description.get("layout"),
            outputs=description.get("outputs", Q_VALUES),
            scaling=msgspec.convert(description.get("scaling"), Scaling | None),
        )
        expected = traverse_util.flatten_dict(policy.network.param_shapes(), sep="/")
    except (KeyError, TypeError, ValueError) as error:
        raise DialacError(f"{path} has a damaged description of its network ({error}).") from error
    for name in sorted({*expected, *weights}):
        wanted, found = (side[name].shape if name in side else None for side in (expected, weights))
        if wanted != found:
            raise DialacError(f"{path}: {name} should have shape {wanted}, but has {found}.")
        if not np.isfinite(weights[name]).all():
            raise DialacError(f"{path}: {name} holds values that are not finite.")
    on_device = {name: jnp.asarray(array, jnp.float32) for name, array in weights.items()}
    return policy.replace(params=traverse_util.unflatten_dict(on_device, sep="/"))
