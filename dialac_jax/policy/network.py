"""The one family of Q-networks: convolutions, dense layers, then a plain or a dueling head."""

import dataclasses
import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from dialac_jax.errors import DialacError, check_fields, check_range, one_of, ranged
from dialac_jax.geometry.bounds import Affine, Layers, Relu
from dialac_jax.policy.convolution import convolve
from dialac_jax.qfunction import Activations, as_float

Params = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Architecture:
    """A Q-network's layers, with ReLUs between. The default is the dueling Nature network.

    Attributes:
        convolutions: (features, size, stride) of each, unpadded.
        shared: widths of the dense layers that come before the head.
        head: "dueling" has an advantage stream and a value stream; "plain" has only the first.
        stream: widths of the hidden layers in each stream.
        value_stream: those of the value stream, where they differ.
        support: the values of a categorical head's atoms. Q is then their expectation.
        centred: whether a stored mean frame is subtracted from the input.
        gain: what the input is then multiplied by.
    """

    convolutions: tuple[tuple[int, int, int], ...] = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
    shared: tuple[int, ...] = ranged((), 1)
    head: str = one_of("dueling", "plain")
    stream: tuple[int, ...] = ranged((512,), 1)
    value_stream: tuple[int, ...] | None = None
    support: tuple[float, ...] | None = None
    centred: bool = False
    gain: float = ranged(1.0, 1e-6)

    def __post_init__(self) -> None:
        # JSON gives lists, and jit needs to hash this record.
        for name in ("shared", "stream", "value_stream", "support"):
            if isinstance(value := getattr(self, name), list):
                object.__setattr__(self, name, tuple(value))
        if not all(isinstance(c, tuple | list) and len(c) == 3 for c in self.convolutions):
            raise DialacError("network.convolutions must list (features, size, stride) triples.")
        object.__setattr__(self, "convolutions", tuple(map(tuple, self.convolutions)))
        for number in sum(self.convolutions, ()):
            check_range("network.convolutions", number, 1, whole=True)
        check_fields(self, "network.")


class Layer(nn.Module):
    """An affine layer: dense, or a convolution where `window` gives its size and stride."""

    features: int
    window: tuple[int, int] | None = None
    variance: float = 4 / 3

    @nn.compact
    def __call__(self, x: Array) -> Array:
        taps = (self.window[0],) * 2 if self.window else ()
        initializer = nn.initializers.variance_scaling(self.variance, "fan_in", "uniform")
        kernel = self.param("kernel", initializer, (*taps, x.shape[-1], self.features))
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        out = convolve(x, kernel, self.window[1]) if self.window else x @ kernel
        return out + jnp.broadcast_to(bias, out.shape)


class QNetwork(nn.Module):
    """Maps one observation, (frames, height, width) or a vector, to its `Activations`."""

    architecture: Architecture
    obs_shape: tuple[int, ...]
    actions: int

    @nn.compact
    def __call__(self, obs: Array) -> Activations:
        design, first, hidden = self.architecture, None, []
        x = as_float(obs).astype(jnp.float32)
        if design.centred:
            frame = self.obs_shape[1:] if design.convolutions else self.obs_shape
            mean = self.param("mean_frame", nn.initializers.zeros, frame)
            x = x - jnp.broadcast_to(jax.lax.stop_gradient(mean), x.shape)
        x = x * design.gain
        if design.convolutions:
            x = x.transpose(1, 2, 0)
        for i, (features, size, stride) in enumerate(design.convolutions):
            x = Layer(features, (size, stride), name=f"conv{i}")(x)
            first, x = x if first is None else first, nn.relu(x)
            hidden.append(x)
        hidden += self._dense("shared", design.shared, x.ravel())
        trunk = (hidden[-1] if hidden else x).ravel()
        hidden += self._dense("advantage", design.stream, trunk)
        outputs = self.actions * len(design.support or [0])
        preferences = self._output("advantage", outputs, hidden[-1] if hidden else trunk)
        if design.support:
            preferences = nn.softmax(preferences.reshape(self.actions, -1)) @ jnp.array(
                design.support
            )
        if design.head == "plain":
            return Activations(preferences, preferences, first, tuple(hidden))
        widths = design.stream if design.value_stream is None else design.value_stream
        value = self._output("value", 1, [trunk, *self._dense("value", widths, trunk)][-1])
        q = value + (preferences - preferences.mean())
        return Activations(q, preferences, first, tuple(hidden))

    def _dense(self, name: str, widths: tuple[int, ...], x: Array) -> list[Array]:
        outputs = []
        for i, width in enumerate(widths):
            x = nn.relu(Layer(width, name=f"{name}{i}")(x))
            outputs.append(x)
        return outputs

    def _output(self, name: str, width: int, x: Array) -> Array:
        # Small first Q-values keep the first bootstrapped targets from being mostly noise.
        return Layer(width, variance=0.005, name=f"{name}_out")(x.ravel())

    @nn.nowrap
    def layers(self, params: Params) -> Layers:
        """The same function as `__call__`, laid out for the bounds."""
        design = self.architecture

        def affine(name: str, *product: Any) -> Affine:
            return Affine(params[name]["kernel"], params[name]["bias"], *product)

        def hidden(name: str) -> list[Any]:
            count = sum(key.rstrip("0123456789") == name for key in params)
            return [layer for i in range(count) for layer in (affine(f"{name}{i}"), Relu())]

        def rescale(x: Array, gain: Array) -> Array:
            return (x * gain).transpose(1, 2, 0) if design.convolutions else x * gain

        gain, mean = jnp.float32(design.gain), jax.lax.stop_gradient(params.get("mean_frame", 0.0))
        trunk: list[Any] = [
            Affine(gain, rescale(-jnp.broadcast_to(mean, self.obs_shape), gain), rescale)
        ]
        for i, (_, _, stride) in enumerate(design.convolutions):
            trunk += affine(f"conv{i}", functools.partial(convolve, stride=stride)), Relu()
        return Layers(
            trunk + hidden("shared"),
            [*hidden("advantage"), affine("advantage_out")]
            + (["softmax of the categorical head"] if design.support else []),
            [*hidden("value"), affine("value_out")] if design.head == "dueling" else [],
        )

    @nn.nowrap
    def initial_params(self, key: Array) -> Params:
        self._check_input_fits()
        return jax.jit(self.init)(key, jnp.zeros(self.obs_shape))["params"]

    @nn.nowrap
    def param_shapes(self) -> Params:
        return jax.eval_shape(lambda: self.initial_params(jax.random.key(0)))

    @nn.nowrap
    def _check_input_fits(self) -> None:
        side = min(self.obs_shape[1:]) if len(self.obs_shape) == 3 else 0
        for _, size, stride in self.architecture.convolutions:
            if size > side:
                raise DialacError(
                    f"network.convolutions {self.architecture.convolutions} do not fit "
                    f"observations of shape {self.obs_shape}."
                )
            side = (side - size) // stride + 1
