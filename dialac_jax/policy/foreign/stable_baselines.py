"""What a Stable-Baselines3 zip records of its DQN, QR-DQN, PPO or A2C agent."""

import dataclasses
import re
from pathlib import Path
from typing import Any

from dialac_jax.agent.pixels import GREY_LEVELS
from dialac_jax.errors import DialacError
from dialac_jax.files import Json
from dialac_jax.policy.foreign import exporting
from dialac_jax.policy.foreign.found import WITH_FIRE, Found, as_its_library_does
from dialac_jax.policy.foreign.state_dicts import Tensors, layers_of, without_compiling
from dialac_jax.policy.network import ACTIVATIONS

_LIBRARY = "Stable-Baselines3"
_FRAMES = dataclasses.replace(WITH_FIRE, grey="luma", empty_stack=True)
_STATISTICS = "*[vV]ec*[nN]orm*.pkl"
_ACTOR_PARTS = ("mlp_extractor.shared_net.", "mlp_extractor.policy_net.", "action_net.")


def recognise(content: dict[str, Any], data: Json, path: Path) -> Found:
    tensors, options = without_compiling(content), data.get("policy_kwargs") or {}
    if "Box" not in data["observation_space"][":type:"]:
        raise DialacError("its observations are not one array of numbers")
    if not re.search(r"\.Discrete'", data["action_space"][":type:"]):
        raise DialacError("its actions are not one discrete set")
    extractor = options.get("features_extractor_class", ".NatureCNN'")
    if not re.search(r"\.(NatureCNN|FlattenExtractor)'", extractor) or any(
        "lstm" in n for n in tensors
    ):
        reason = f"it has a feature extractor or a memory of its own, {extractor}"
        raise exporting.export_instead(reason, exporting.PYTORCH)

    is_actor, is_quantile = "action_net.weight" in tensors, bool(_under(tensors, "quantile_net."))
    layers = layers_of(_own_tensors(tensors, is_actor))
    activation = _activation(options.get("activation_fn")) or ("tanh" if is_actor else "relu")
    assumed = {"frames": as_its_library_does(_LIBRARY)["frames"]}
    if beside := sorted([*path.parent.glob(_STATISTICS), *path.with_suffix("").glob(_STATISTICS)]):
        assumed["scaling"] = f"If it was trained with {beside[0].name}, give that as vecnormalize."
    found = Found(
        _LIBRARY,
        layers,
        activation,
        actor=is_actor,
        frames=_FRAMES,
        quantiles=options.get("n_quantiles", 200) if is_quantile else 1,
        quantiles_first=True,
        discount=data.get("gamma"),
        assumed=assumed,
    )
    if not found.reads_images:
        return found
    # Its Nature CNN, with one dense layer, has ReLUs whatever the rest has.
    has_another_head = activation != "relu" and sum(x.kernel.ndim == 2 for x in layers) > 2
    return dataclasses.replace(
        found,
        activation="relu",
        head_activation=(activation, 1) if has_another_head else None,
        input_scale=_white(data["observation_space"], options.get("normalize_images", True)),
    )


def _own_tensors(tensors: Tensors, is_actor: bool) -> Tensors:
    """Those of the Q-network or of the actor, in the order in which they are applied."""
    if is_actor:
        features = _under(tensors, "pi_features_extractor.") or _under(
            tensors, "features_extractor."
        )
        return features | {k: x for part in _ACTOR_PARTS for k, x in _under(tensors, part).items()}
    if not (own := _under(tensors, "quantile_net.") or _under(tensors, "q_net.")):
        raise DialacError(f"this {_LIBRARY} agent is none of DQN, QR-DQN, PPO and A2C")
    return own


def _under(tensors: Tensors, prefix: str) -> Tensors:
    return {name: x for name, x in tensors.items() if name.startswith(prefix)}


def _activation(recorded: str | None) -> str | None:
    """From such as "<class 'torch.nn.modules.activation.Tanh'>"."""
    if recorded is None:
        return None
    known = {name.replace("_", ""): name for name in ACTIVATIONS}
    named = re.fullmatch(r"<class 'torch\.nn\..*?(\w+)'>", recorded)
    if not (named and named[1].lower() in known):
        raise exporting.export_instead(f"its activation_fn is {recorded}", exporting.PYTORCH)
    return known[named[1].lower()]


def _white(space: Json, normalises: bool) -> float:
    """It divides by 255 only what it takes for an image: bytes from 0 to 255."""
    highest = re.search(r"[\d.]+(e[+-]?\d+)?|inf", space["high"])
    high = float(highest[0]) if highest else float("nan")
    if high not in (1, GREY_LEVELS):
        raise DialacError(f"its frames go up to {high:g}, and we know only those up to 1 or 255")
    return 1.0 if normalises and space["dtype"] == "uint8" else high
