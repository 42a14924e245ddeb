"""Works out how a file's layers connect, and renames them into our family of networks."""

import itertools
import math
import re
from typing import NamedTuple

import numpy as np

from dialac_jax.errors import DialacError
from dialac_jax.policy.foreign.formats import Affine, Found
from dialac_jax.policy.network import Architecture

ATARI_SHAPE = (4, 84, 84)
_USUAL_STRIDES = {8: 4, 4: 2, 3: 1, 5: 5}  # The Nature network, and data-efficient Rainbow's.
_MOST_HIDDEN_LAYERS = 9


class Wired(NamedTuple):
    architecture: Architecture
    obs_shape: tuple[int, ...]
    actions: int
    weights: dict[str, np.ndarray]


class _Dense(NamedTuple):
    """The dense layers by role. Each stream ends with its output layer."""

    shared: list[Affine]
    advantage: list[Affine]
    value: list[Affine]


def wire(found: Found, strides: tuple[int, ...] | None) -> Wired:
    convolutions = [layer for layer in found.layers if layer.kernel.ndim == 4]
    dense = [layer for layer in found.layers if layer.kernel.ndim == 2]
    if not dense:
        raise DialacError("it has no dense layer to give Q-values")
    specs, feature_map = _convolution_specs(convolutions, strides)
    inputs = math.prod(feature_map) if convolutions else len(dense[0].kernel)
    if all(len(layer.kernel) != inputs for layer in dense):
        raise DialacError(
            f"its convolutions give {inputs} features unpadded with strides "
            f"{[s[2] for s in specs]}, but "
            f"{dense[0].name!r} takes {len(dense[0].kernel)}. "
            "We have no padding; give other strides as strides"
        )
    roles = _assign_roles(dense, inputs)
    if convolutions and found.channels_first:
        for stack in [roles.shared] if roles.shared else filter(None, roles[1:]):
            stack[0] = _reading_channels_last(stack[0], feature_map)
    roles.advantage[-1], actions = _as_q_head(roles, found)

    named = {f"conv{i}": layer for i, layer in enumerate(convolutions)}
    named |= {f"shared{i}": layer for i, layer in enumerate(roles.shared)}
    for role, stack in (("advantage", roles.advantage), ("value", roles.value)):
        named |= {
            f"{role}{'_out' if layer is stack[-1] else i}": layer for i, layer in enumerate(stack)
        }
    weights = {
        f"{name}/{part}": getattr(layer, part)
        for name, layer in named.items()
        for part in ("kernel", "bias")
    }
    stream, value_stream = _widths(roles.advantage[:-1]), _widths(roles.value[:-1])
    architecture = Architecture(
        convolutions=specs,
        shared=_widths(roles.shared),
        head="dueling" if roles.value else "plain",
        stream=stream,
        value_stream=value_stream if roles.value and value_stream != stream else None,
        support=found.support,
        gain=float(found.input_scale) if convolutions else 1.0,
    )
    return Wired(architecture, ATARI_SHAPE if convolutions else (inputs,), actions, weights)


def _convolution_specs(
    layers: list[Affine], strides: tuple[int, ...] | None
) -> tuple[tuple[tuple[int, int, int], ...], tuple[int, int, int]]:
    """(features, size, stride) of each layer, and the shape of the last one's output."""
    channels, side, _ = ATARI_SHAPE
    if layers and (found := layers[0].kernel.shape[2]) != channels:
        raise DialacError(f"it reads {found} channels, and EnvPool gives {channels} grey frames")
    if strides is not None and len(strides) != len(layers):
        raise DialacError(f"it has {len(layers)} convolutions, but strides lists {len(strides)}")
    specs = []
    for i, layer in enumerate(layers):
        size, _, _, channels = layer.kernel.shape
        if not (stride := strides[i] if strides else _USUAL_STRIDES.get(size)):
            raise DialacError(
                f"the file does not record the stride of {layer.name!r}. Give all as strides"
            )
        specs.append((channels, size, stride))
        side = (side - size) // stride + 1
    return tuple(specs), (side, side, channels)


def _assign_roles(dense: list[Affine], inputs: int) -> _Dense:
    """Shapes rule most wirings out. Names choose among the rest, and then the order of the file."""
    values = [layer for layer in dense if len(layer.bias) == 1]
    rest = [layer for layer in dense if len(layer.bias) != 1]
    if not values and _chains(dense, inputs):
        return _Dense(dense[:-1], dense[-1:], [])
    options = []
    if len(values) == 1 and len(rest) <= _MOST_HIDDEN_LAYERS:
        for labels in itertools.product(range(3), repeat=len(rest)):
            roles = _Dense(
                *(
                    [x for x, label in zip(rest, labels, strict=True) if label == role]
                    for role in range(3)
                )
            )
            roles.value.append(values[0])
            if roles.advantage and all(
                _chains(roles.shared + stream, inputs) for stream in roles[1:]
            ):
                options.append(roles)
    if not options:
        shapes = ", ".join(f"{layer.name} {layer.kernel.shape}" for layer in dense)
        raise DialacError(f"its dense layers form neither a plain nor a dueling head: {shapes}")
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
    one, other = (set(re.findall(r"[A-Z]?[a-z]+|[A-Z]", layer.name)) for layer in (first, second))
    return len(one & other)


def _reading_channels_last(layer: Affine, feature_map: tuple[int, int, int]) -> Affine:
    height, width, channels = feature_map
    kernel = layer.kernel.reshape(channels, height, width, -1).transpose(1, 2, 0, 3)
    return layer._replace(kernel=kernel.reshape(layer.kernel.shape))


def _as_q_head(roles: _Dense, found: Found) -> tuple[Affine, int]:
    """The mean over quantiles is linear, so it folds into the output layer."""
    head, each = roles.advantage[-1], len(found.support or ()) or found.quantiles
    actions, spare = divmod(len(head.bias), each)
    if spare or actions < 2 or (each > 1 and roles.value):
        raise DialacError(
            f"its {len(head.bias)} outputs are not {each} for each action of a plain head"
        )
    if found.quantiles == 1:
        return head, actions

    def mean(x: np.ndarray) -> np.ndarray:
        shape, axis = ((each, actions), -2) if found.quantiles_first else ((actions, each), -1)
        return x.reshape(*x.shape[:-1], *shape).mean(axis, dtype=np.float64)

    return Affine(head.name, mean(head.kernel), mean(head.bias)), actions
