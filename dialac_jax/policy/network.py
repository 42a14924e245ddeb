"""Our family of Q-networks: convolutions, dense layers, then a plain or a dueling head."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from dialac_jax.agent.convolution import convolve
from dialac_jax.agent.spec import ObsSpec
from dialac_jax.errors import DialacError, check_choice, check_fields, check_range, one_of, ranged
from dialac_jax.files import Json
from dialac_jax.policy.graph import Graph
from dialac_jax.policy.scaling import Scaling

Params = dict[str, Any]

# As PyTorch defines them. Flax's own GELU is "gelu_tanh".
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": nn.relu,
    "tanh": jnp.tanh,
    "elu": nn.elu,
    "gelu": functools.partial(nn.gelu, approximate=False),
    "gelu_tanh": nn.gelu,
    "leaky_relu": nn.leaky_relu,
    "mish": jax.nn.mish,
    "selu": nn.selu,
    "sigmoid": nn.sigmoid,
    "silu": nn.silu,
    "softplus": nn.softplus,
}
_LATER_FIELDS = ("activation", "stream_activation", "padded", "layer_norm")


@dataclasses.dataclass(frozen=True)
class Architecture:
    """A Q-network's layers. The default is the dueling Nature network.

    Attributes:
        convolutions: (features, size, stride) of each.
        shared: widths of the dense layers that come before the head.
        head: "dueling" has an advantage stream and a value stream; "plain" has only the first.
        stream: widths of the hidden layers in each stream.
        value_stream: those of the value stream, where they differ.
        support: the values of a categorical head's atoms. Q is then their expectation.
        centred: whether a stored mean frame is subtracted from the input.
        gain: what the input is then multiplied by.
        activation: after each hidden layer: one of `ACTIVATIONS`.
        stream_activation: that of the streams, where it differs.
        padded: whether the convolutions have "SAME" padding, or none.
        layer_norm: whether each hidden layer's channels are normalised before the activation.
    """

    convolutions: tuple[tuple[int, int, int], ...] = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
    shared: tuple[int, ...] = ranged((), 1)
    head: str = one_of("dueling", "plain")
    stream: tuple[int, ...] = ranged((512,), 1)
    value_stream: tuple[int, ...] | None = None
    support: tuple[float, ...] | None = None
    centred: bool = False
    gain: float = ranged(1.0, 1e-6)
    activation: str = one_of(*ACTIVATIONS)
    stream_activation: str | None = None
    padded: bool = False
    layer_norm: bool = False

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
        check_choice("network.stream_activation", self.stream_activation or "relu", ACTIVATIONS)

    def later_fields(self) -> Json:
        """Those that files and digests hold only where they are not at their default."""
        own = {name: getattr(self, name) for name in _LATER_FIELDS}
        return {name: value for name, value in own.items() if value != getattr(Architecture, name)}

    def stored(self) -> Json:
        fields = dataclasses.asdict(self).items()
        return {name: x for name, x in fields if name not in _LATER_FIELDS} | self.later_fields()

    def fits(self, obs: ObsSpec) -> bool:
        """Whether its convolutions leave anything of such an observation."""
        side = min(obs.sides) if obs.is_image else 0
        for _, size, stride in self.convolutions:
            span = 1 if self.padded else size
            if span > side:
                return False
            side = (side - span) // stride + 1
        return True


class Layer(nn.Module):
    """An affine layer: dense, or a convolution where it has a `size`."""

    features: int
    size: int | None = None
    stride: int = 1
    variance: float = 4 / 3
    padded: bool = False

    @nn.compact
    def __call__(self, x: Array) -> Array:
        taps = (self.size,) * 2 if self.size else ()
        initializer = nn.initializers.variance_scaling(self.variance, "fan_in", "uniform")
        kernel = self.param("kernel", initializer, (*taps, x.shape[-1], self.features))
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        if self.padded:
            edges = jax.lax.padtype_to_pads(x.shape[:2], taps, (self.stride,) * 2, "SAME")
            x = jnp.pad(x, [*edges, (0, 0)])
        out = convolve(x, kernel.astype(x.dtype), (self.stride,) * 2) if self.size else x @ kernel
        return out + jnp.broadcast_to(bias, out.shape)


class QNetwork(nn.Module):
    """Maps one observation to its Q-values, by an `Architecture` or by an imported `Graph`."""

    architecture: Architecture | Graph
    obs: ObsSpec
    actions: int
    scaling: Scaling | None = None

    @nn.compact
    def __call__(self, obs: Array) -> Array:
        design, x = self.architecture, self.obs.floats(obs)
        x = self.scaling(x) if self.scaling else x
        if isinstance(design, Graph):
            zeros = nn.initializers.zeros
            return design({w.name: self.param(w.name, zeros, w.shape) for w in design.weights}, x)
        if design.convolutions:
            x = self.obs.planes(x)
        if design.centred:
            frame = x.shape[1:] if design.convolutions else x.shape
            mean = self.param("mean_frame", nn.initializers.zeros, frame)
            x = x - jnp.broadcast_to(jax.lax.stop_gradient(mean), x.shape)
        x = x * design.gain
        if design.convolutions:
            x = x.transpose(1, 2, 0)
        for i, (features, size, stride) in enumerate(design.convolutions):
            layer = Layer(features, size, stride, padded=design.padded, name=f"conv{i}")
            x = self._activated(design, f"conv{i}", layer(x))
        trunk = self._dense(design, "shared", design.shared, x.ravel())
        outputs = self.actions * len(design.support or [0])
        advantages = self._output(
            "advantage", outputs, self._dense(design, "advantage", design.stream, trunk)
        )
        if design.support:
            with jax.named_scope("the softmax of the categorical head"):
                chances = nn.softmax(advantages.reshape(self.actions, -1))
            advantages = chances @ jnp.array(design.support, jnp.float32)
        if design.head == "plain":
            return advantages
        widths = design.stream if design.value_stream is None else design.value_stream
        value = self._output("value", 1, self._dense(design, "value", widths, trunk))
        return value + (advantages - advantages.mean())

    def _dense(self, design: Architecture, name: str, widths: tuple[int, ...], x: Array) -> Array:
        for i, width in enumerate(widths):
            x = self._activated(design, f"{name}{i}", Layer(width, name=f"{name}{i}")(x))
        return x

    def _activated(self, design: Architecture, layer: str, x: Array) -> Array:
        if design.layer_norm:
            x = nn.LayerNorm(name=f"{layer}_norm")(x)
        in_a_stream = layer.startswith(("advantage", "value"))
        return ACTIVATIONS[(in_a_stream and design.stream_activation) or design.activation](x)

    def _output(self, name: str, width: int, x: Array) -> Array:
        # Small first Q-values keep the first bootstrapped targets from being mostly noise.
        return Layer(width, variance=0.005, name=f"{name}_out")(x)

    @nn.nowrap
    def initial_params(self, key: Array) -> Params:
        if isinstance(self.architecture, Architecture) and not self.architecture.fits(self.obs):
            raise DialacError(
                f"network.convolutions {self.architecture.convolutions} do not fit "
                f"observations of shape {self.obs.shape}."
            )
        return jax.jit(self.init)(key, jnp.zeros(self.obs.shape)).get("params", {})

    @nn.nowrap
    def param_shapes(self) -> Params:
        return jax.eval_shape(lambda: self.initial_params(jax.random.key(0)))
