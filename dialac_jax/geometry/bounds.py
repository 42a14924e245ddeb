"""Bounds on Q over all observations within ε of one, in every entry, and the certificate they give.

They need a policy's `layers`. "interval" pushes a box through them (Gowal et al., 2018).
"crown_ibp" then walks back from the output, with each ReLU held between two lines over its box
(Zhang et al., 2020). That is mostly tighter, and takes a backward pass for each action.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from dialac_jax.errors import DialacError, check_choice, check_range
from dialac_jax.geometry.quantities import greedy_action, without
from dialac_jax.qfunction import QFunction, as_input, full_precision, input_bounds

METHODS = ("interval", "crown_ibp")


def dense(x: Array, kernel: Array) -> Array:
    return x.ravel() @ kernel


class Affine(NamedTuple):
    """`product(x, kernel) + bias`, where `product` only multiplies entries and sums them."""

    kernel: Array
    bias: Array
    product: Callable[[Array, Array], Array] = dense

    def __call__(self, x: Array) -> Array:
        out = self.product(x, self.kernel)
        return out + jnp.broadcast_to(self.bias, out.shape)


class Relu(NamedTuple):
    """max(x, 0)"""


class Layers(NamedTuple):
    """A Q-network as chains of `Affine` and `Relu`. Any other entry is refused by its name.

    Q is `actions(trunk(obs))`. With a `value` stream, it is the value plus the centred `actions`.
    """

    trunk: Sequence[Any]
    actions: Sequence[Any]
    value: Sequence[Any] = ()


class Box(NamedTuple):
    low: Array
    high: Array


class _Linear(NamedTuple):
    """Upper bounds `slopes · x + offsets` in a layer's input x, with a row for each bound."""

    slopes: Array
    offsets: Array


@full_precision
def q_bounds(q_fn: QFunction, obs: ArrayLike, epsilon: ArrayLike, method: str = "crown_ibp") -> Box:
    """The least and the most that each Q-value can be within ε of `obs`."""
    layers, actions = layers_of(q_fn), jax.eval_shape(q_fn, obs).shape[0]
    rows = jnp.eye(actions) - (1 / actions if layers.value else 0)
    signs = jnp.repeat(jnp.array([-1.0, 1.0]), actions)[:, None]
    weights = jnp.concatenate([-rows, rows]), signs
    below, above = jnp.split(_upper(layers, _ball(q_fn, obs, epsilon), method, *weights), 2)
    return Box(-below, above)


@full_precision
def worst_margin(
    q_fn: QFunction, obs: ArrayLike, action: Array, epsilon: ArrayLike, method: str = "crown_ibp"
) -> Array:
    """An upper bound on how far another action can lead `action` within ε of `obs`."""
    rows = jnp.eye(jax.eval_shape(q_fn, obs).shape[0])
    # Bounding each difference as one sum is tighter than subtracting two bounds.
    leads = _upper(layers_of(q_fn), _ball(q_fn, obs, epsilon), method, rows - rows[action, None])
    return without(leads, action).max()


@full_precision
def certified(q_fn: QFunction, obs: ArrayLike, epsilon: ArrayLike) -> Array:
    """Whether either method proves that nothing within ε changes the greedy action."""
    action = greedy_action(q_fn, obs)
    return jnp.stack([worst_margin(q_fn, obs, action, epsilon, m) for m in METHODS]).min() < 0


def layers_of(q_fn: Any) -> Layers:
    """Refuses a function that cannot be bounded."""
    if not hasattr(q_fn, "layers"):
        raise DialacError("Bounds need a Policy, or a function with a `layers` attribute.")
    layers = q_fn.layers
    for layer in (layer for chain in layers for layer in chain):
        if not isinstance(layer, Affine | Relu):
            name = layer if isinstance(layer, str) else getattr(layer, "__name__", repr(layer))
            raise DialacError(f"Cannot bound the layer {name!r}: only affine layers and ReLUs.")
    return layers


def _ball(q_fn: QFunction, obs: ArrayLike, epsilon: ArrayLike) -> Box:
    if not isinstance(epsilon, jax.Array):
        check_range("epsilon", epsilon, 0)
    x = as_input(q_fn, obs)
    low, high = input_bounds(q_fn, x)
    # An observation can lie outside its task's stated limits, and is still in its own ball.
    return Box(jnp.clip(low, x - epsilon, x), jnp.clip(high, x, x + epsilon))


def _upper(layers: Layers, ball: Box, method: str, *weights: Array) -> Array:
    """Upper bounds on weighted sums of the outputs, given weights for `actions` and for `value`."""
    check_choice("method", method, METHODS)
    trunk = _boxes(layers.trunk, ball)
    streams = [
        _back(chain, _boxes(chain, trunk[-1]), _Linear(rows, jnp.zeros(len(rows))), method)
        for chain, rows in zip(layers[1:], weights, strict=False)
        if chain
    ]
    joined = jax.tree.map(lambda *parts: sum(parts[1:], parts[0]), *streams)
    if method == "interval":
        return _highest(joined, trunk[-1])
    return _highest(_back(layers.trunk, trunk, joined, method), ball)


def _boxes(chain: Sequence[Affine | Relu], box: Box) -> list[Box]:
    """The box around each layer's input, and around the last one's output."""
    boxes = [box]
    for layer in chain:
        low, high = boxes[-1]
        if isinstance(layer, Relu):
            boxes.append(Box(jax.nn.relu(low), jax.nn.relu(high)))
        else:
            centre = layer((high + low) / 2)
            radius = layer.product((high - low) / 2, jnp.abs(layer.kernel))
            boxes.append(Box(centre - radius, centre + radius))
    return boxes


def _back(chain: Sequence[Affine | Relu], boxes: list[Box], bound: _Linear, method: str) -> _Linear:
    """Restates bounds on a chain's output as bounds in its input."""
    for i, layer in reversed(list(enumerate(chain))):
        if isinstance(layer, Affine):
            bound = _through_affine(layer, boxes[i], bound)
        elif method == "crown_ibp":
            bound = _through_relu(boxes[i], bound)
        else:
            flat = jnp.zeros((len(bound.offsets), *boxes[0].low.shape))
            return _Linear(flat, _highest(bound, boxes[i + 1]))
    return bound


def _through_affine(layer: Affine, box: Box, bound: _Linear) -> _Linear:
    out, pullback = jax.vjp(lambda x: layer.product(x, layer.kernel), box.low)
    bias = jnp.broadcast_to(layer.bias, out.shape)
    return _Linear(jax.vmap(pullback)(bound.slopes)[0], bound.offsets + _dot(bound.slopes, bias))


def _through_relu(box: Box, bound: _Linear) -> _Linear:
    """Above a ReLU lies its chord. Below it lie 0 and x, of which we take the nearer."""
    low, high = jnp.minimum(box.low, 0), jnp.maximum(box.high, 0)
    chord = high / jnp.where(high > low, high - low, 1)
    rising, falling = jnp.maximum(bound.slopes, 0), jnp.minimum(bound.slopes, 0)
    slopes = rising * chord[None] + falling * (chord > 0.5)[None]
    return _Linear(slopes, bound.offsets - _dot(rising, chord * low))


def _highest(bound: _Linear, box: Box) -> Array:
    centre, radius = (box.high + box.low) / 2, (box.high - box.low) / 2
    return bound.offsets + _dot(bound.slopes, centre) + _dot(jnp.abs(bound.slopes), radius)


def _dot(rows: Array, x: Array) -> Array:
    return rows.reshape(len(rows), -1) @ x.ravel()
