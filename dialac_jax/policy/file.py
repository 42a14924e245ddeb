"""The policy file: weights in safetensors, with all else that a `Policy` holds as metadata."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from dialac_jax import files
from dialac_jax.errors import DialacError
from dialac_jax.files import Json, PathLike
from dialac_jax.policy.network import Architecture
from dialac_jax.policy.policy import Policy, Preprocessing


def describe(policy: Policy) -> Json:
    """Everything but the weights, as the file's metadata holds it."""
    return {
        "game": policy.game,
        "obs_shape": policy.obs_shape,
        "actions": policy.actions,
        "architecture": dataclasses.asdict(policy.architecture),
        "preprocessing": dataclasses.asdict(policy.preprocessing),
        "limits": policy.limits,
        "history": policy.history,
    }


def save_policy(policy: Policy, path: PathLike) -> None:
    """Writes one safetensors file, atomically."""
    files.save_arrays(path, "policy", policy.weights, describe(policy))


def read_policy_file(path: PathLike) -> Policy:
    return assemble(path, *files.load_arrays(path, "policy"))


def assemble(path: PathLike, weights: Mapping[str, Any], description: Json) -> Policy:
    """The inverse of `Policy.weights` and `describe`. Refuses weights that do not fit."""
    try:
        limits = description["limits"]
        policy = Policy(
            traverse_util.unflatten_dict(dict(weights), sep="/"),
            Architecture(**description["architecture"]),
            tuple(description["obs_shape"]),
            description["actions"],
            description["game"],
            Preprocessing(**description["preprocessing"]),
            limits and (tuple(limits[0]), tuple(limits[1])),
            Path(path).stem,
            json.dumps(description["history"]),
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
