"""Works out how a file's layers connect, and renames them into our family of networks."""

import dataclasses
import itertools
import math
import re
from typing import NamedTuple

import numpy as np
import scipy.linalg

from dialac_jax.agent.preprocessing import Preprocessing
from dialac_jax.agent.spec import ObsSpec
from dialac_jax.errors import DialacError
from dialac_jax.policy.foreign import exporting
from dialac_jax.policy.foreign.found import Affine, Found, Imported
from dialac_jax.policy.network import ACTIVATIONS, Architecture

_USUAL_STRIDES = {8: 4, 4: 2, 3: 1, 5: 5}  # The Nature network, and data-efficient Rainbow's.
_MOST_HIDDEN_LAYERS = 9
_AS_DUELING = "V in Q = V + A − mean A. Give actor if that is a critic"
_OF_IMAGES = ("frames", "input_scale")


class _Dense(NamedTuple):
    """The dense layers by role. Each stream ends with its output layer."""

    shared: list[Affine]
    advantage: list[Affine]
    value: list[Affine]


def wire(found: Found, strides: tuple[int, ...] | None) -> Imported:
    convolutions = [layer for layer in found.layers if layer.kernel.ndim == 4]
    dense = [layer for layer in found.layers if layer.kernel.ndim == 2]
    if not dense:
        raise DialacError("it has no dense layer to give Q-values")
    frames = _frames(found, convolutions[0]) if convolutions else Preprocessing()
    specs, feature_map = _convolution_specs(convolutions, strides, frames, found.padded)
    inputs = math.prod(feature_map) if convolutions else len(dense[0].kernel)
    if all(len(layer.kernel) != inputs for layer in dense):
        raise _export_instead(
            found,
            f"its convolutions give {inputs} features with strides {[s[2] for s in specs]} and no "
            f"padding, but {dense[0].name!r} takes {len(dense[0].kernel)}. Give other strides, "
            "if that is all",
        )
    roles = _assign_roles(found, dense, inputs)
    if found.activation is None and len(found.layers) > 1:
        raise DialacError(
            "it holds only weights, and does not record its activation. Give that as activation "
            f"(--activation): {', '.join(ACTIVATIONS)}"
        )
    notes = _notes(found, roles, [] if strides else [stride for *_, stride in specs])
    if convolutions and found.channels_first:
        for stack in [roles.shared] if roles.shared else filter(None, roles[1:]):
            stack[0] = _reading_channels_last(stack[0], feature_map)
    roles, actions = _as_q_head(roles._replace(value=[]) if found.actor else roles, found)

    head_activation, before_head = found.head_activation or (None, len(roles.shared))
    shared, advantage = roles.shared[:before_head], roles.shared[before_head:] + roles.advantage
    stream, value_stream = _widths(advantage[:-1]), _widths(roles.value[:-1])
    architecture = Architecture(
        convolutions=specs,
        shared=_widths(shared),
        head="dueling" if roles.value else "plain",
        stream=stream,
        value_stream=value_stream if roles.value and value_stream != stream else None,
        support=found.support,
        gain=float(found.input_scale) if convolutions else 1.0,
        activation=found.activation or "relu",
        stream_activation=head_activation,
        padded=found.padded,
        layer_norm=any(layer.norm for layer in found.layers),
    )
    weights = _named_weights(convolutions, _Dense(shared, advantage, roles.value))
    obs = ObsSpec((frames.stack, *frames.size), "chw") if convolutions else ObsSpec((inputs,))
    about = frames, found.actor, notes, found.game, found.discount
    return Imported(found.library, architecture, weights, obs, actions, *about)


def _export_instead(found: Found, reason: str) -> DialacError:
    lines = exporting.PYTORCH if found.channels_first else exporting.FLAX
    return exporting.export_instead(reason, lines)


def _notes(found: Found, roles: _Dense, usual_strides: list[int]) -> list[str]:
    assumed = found.assumed.items()
    notes = [note for name, note in assumed if found.reads_images or name not in _OF_IMAGES]
    if usual_strides:
        notes.append(f"Its strides are taken to be {', '.join(map(str, usual_strides))}.")
    shared, advantage, value = (", ".join(layer.name for layer in stack) for stack in roles)
    if value:
        role = "its critic, which is left out" if found.actor else _AS_DUELING
        notes.append(
            f"Its dense layers are taken to be {shared or 'none'} shared, then {advantage} for the "
            f"actions, and {value} for {role}."
        )
    return notes


def _named_weights(convolutions: list[Affine], roles: _Dense) -> dict[str, np.ndarray]:
    named = {f"conv{i}": layer for i, layer in enumerate(convolutions)}
    named |= {f"shared{i}": layer for i, layer in enumerate(roles.shared)}
    for role, stack in (("advantage", roles.advantage), ("value", roles.value)):
        named |= {f"{role}{'_out' if x is stack[-1] else i}": x for i, x in enumerate(stack)}
    weights: dict[str, np.ndarray] = {}
    for name, layer in named.items():
        weights |= {f"{name}/kernel": layer.kernel, f"{name}/bias": layer.bias}
        if layer.norm:
            weights |= {f"{name}_norm/scale": layer.norm[0], f"{name}_norm/bias": layer.norm[1]}
    return weights


def _frames(found: Found, first: Affine) -> Preprocessing:
    channels = first.kernel.shape[2]
    is_a_shorter_stack = channels in (1, 2) and found.frames != Preprocessing()
    if channels != found.frames.stack and not is_a_shorter_stack:
        reason = (
            f"it reads {channels} channels, and not a stack of {found.frames.stack} grey frames"
        )
        raise _export_instead(found, reason)
    return dataclasses.replace(found.frames, stack=channels)


def _convolution_specs(
    layers: list[Affine], strides: tuple[int, ...] | None, frames: Preprocessing, padded: bool
) -> tuple[tuple[tuple[int, int, int], ...], tuple[int, int, int]]:
    """(features, size, stride) of each layer, and the shape of the last one's output."""
    if strides is not None and len(strides) != len(layers):
        raise DialacError(f"it has {len(layers)} convolutions, but strides lists {len(strides)}")
    specs, channels, side = [], frames.stack, frames.size[0]
    for i, layer in enumerate(layers):
        size, _, _, channels = layer.kernel.shape
        if not (stride := strides[i] if strides else _USUAL_STRIDES.get(size)):
            raise DialacError(
                f"the file does not record the stride of {layer.name!r}. Give all as strides"
            )
        specs.append((channels, size, stride))
        side = (side - (1 if padded else size)) // stride + 1
    return tuple(specs), (side, side, channels)


def _assign_roles(found: Found, dense: list[Affine], inputs: int) -> _Dense:
    """Shapes rule most wirings out. Names choose among the rest, and then the order of the file."""
    if len(dense[-1].bias) > 1 and _chains(dense, inputs):
        return _Dense(dense[:-1], dense[-1:], [])
    values = [layer for layer in dense if len(layer.bias) == _outputs_each(found)]
    rest = [layer for layer in dense if len(layer.bias) != _outputs_each(found)]
    options = []
    if len(values) == 1 and len(rest) <= _MOST_HIDDEN_LAYERS:
        for labels in itertools.product(range(3), repeat=len(rest)):
            labelled = list(zip(rest, labels, strict=True))
            roles = _Dense(*([x for x, label in labelled if label == role] for role in range(3)))
            roles.value.append(values[0])
            if roles.advantage and all(_chains(roles.shared + x, inputs) for x in roles[1:]):
                options.append(roles)
    if not options:
        shapes = ", ".join(f"{layer.name} {layer.kernel.shape}" for layer in dense)
        raise _export_instead(
            found,
            f"its dense layers form neither a plain nor a dueling head: {shapes}. Give support or "
            "quantiles, if it has a distributional one",
        )
    position = {layer.name: i for i, layer in enumerate(dense)}

    def plausibility(roles: _Dense) -> tuple[int, int, bool]:
        a, v = roles.advantage, roles.value
        affinity = sum(
            _shared_words(layer, own[-1]) - _shared_words(layer, other[-1])
            for own, other in ((a, v), (v, a))
            for layer in own[:-1]
        )
        in_step = (position[a[0].name] < position[v[0].name]) == (
            position[a[-1].name] < position[v[-1].name]
        )
        return affinity, len(roles.shared), in_step

    return max(options, key=plausibility)


def _chains(layers: list[Affine], inputs: int) -> bool:
    return (inputs, *_widths(layers[:-1])) == tuple(len(layer.kernel) for layer in layers)


def _widths(layers: list[Affine]) -> tuple[int, ...]:
    return tuple(layer.kernel.shape[-1] for layer in layers)


def _shared_words(first: Affine, second: Affine) -> int:
    """A word also counts where it is short for the other, as V and val are for value."""
    one, other = (
        {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]", layer.name)}
        for layer in (first, second)
    )
    return sum(a.startswith(b) or b.startswith(a) for a in one for b in other)


def _reading_channels_last(layer: Affine, feature_map: tuple[int, int, int]) -> Affine:
    height, width, channels = feature_map
    kernel = layer.kernel.reshape(channels, height, width, -1).transpose(1, 2, 0, 3)
    return layer._replace(kernel=kernel.reshape(layer.kernel.shape))


def _outputs_each(found: Found) -> int:
    return len(found.support or ()) or found.quantiles


def _as_one_stream(roles: _Dense, actions: int) -> _Dense:
    """Rainbow adds value and advantage for each atom. That is linear, so the two streams merge."""
    if len(roles.advantage) != len(roles.value):
        raise DialacError("the two streams of its distributional head differ in depth")
    *pairs, (advantage, value) = zip(roles.advantage, roles.value, strict=True)
    hidden = []
    for i, (a, v) in enumerate(pairs):
        kernel = (
            scipy.linalg.block_diag(a.kernel, v.kernel) if i else np.hstack([a.kernel, v.kernel])
        )
        hidden.append(Affine(a.name, kernel, np.concatenate([a.bias, v.bias])))

    def centred(x: np.ndarray) -> np.ndarray:
        by_action = x.reshape(*x.shape[:-1], actions, -1)
        return (by_action - by_action.mean(-2, keepdims=True)).reshape(x.shape)

    parts = centred(advantage.kernel), np.tile(value.kernel, actions)
    bias = centred(advantage.bias) + np.tile(value.bias, actions)
    out = Affine(advantage.name, np.vstack(parts) if hidden else np.add(*parts), bias)
    return _Dense(roles.shared + hidden, [out], [])


def _as_q_head(roles: _Dense, found: Found) -> tuple[_Dense, int]:
    """The mean over quantiles is linear, so it folds into the output layer."""
    outputs, each = len(roles.advantage[-1].bias), _outputs_each(found)
    actions, spare = divmod(outputs, each)
    if spare or actions < 2:
        raise DialacError(f"its {outputs} outputs are not {each} for each of several actions")
    if each > 1 and roles.value:
        roles = _as_one_stream(roles, actions)
    if found.quantiles == 1:
        return roles, actions

    def mean(x: np.ndarray) -> np.ndarray:
        shape, axis = ((each, actions), -2) if found.quantiles_first else ((actions, each), -1)
        return x.reshape(*x.shape[:-1], *shape).mean(axis, dtype=np.float64)

    (head,) = roles.advantage
    return roles._replace(
        advantage=[Affine(head.name, mean(head.kernel), mean(head.bias))]
    ), actions
