"""The one family of Q-networks: convolutions, dense layers, then a plain or a dueling head."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from dialac_jax.agent.convolution import convolve
from dialac_jax.agent.spec import ObsSpec
from dialac_jax.errors import DialacError, check_fields, check_range, one_of, ranged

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

    def fits(self, obs: ObsSpec) -> bool:
        """Whether its convolutions leave anything of such an observation."""
        side = min(obs.sides) if obs.is_image else 0
        for _, size, stride in self.convolutions:
            if size > side:
                return False
            side = (side - size) // stride + 1
        return True


class Layer(nn.Module):
    """An affine layer: dense, or a convolution where it has a `size`."""

    features: int
    size: int | None = None
    stride: int = 1
    variance: float = 4 / 3

    @nn.compact
    def __call__(self, x: Array) -> Array:
        taps = (self.size,) * 2 if self.size else ()
        initializer = nn.initializers.variance_scaling(self.variance, "fan_in", "uniform")
        kernel = self.param("kernel", initializer, (*taps, x.shape[-1], self.features))
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        out = convolve(x, kernel.astype(x.dtype), (self.stride,) * 2) if self.size else x @ kernel
        return out + jnp.broadcast_to(bias, out.shape)


class QNetwork(nn.Module):
    """Maps one observation to its Q-values."""

    architecture: Architecture
    obs: ObsSpec
    actions: int

    @nn.compact
    def __call__(self, obs: Array) -> Array:
        design, x = self.architecture, self.obs.floats(obs)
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
            x = nn.relu(Layer(features, size, stride, name=f"conv{i}")(x))
        trunk = self._dense("shared", design.shared, x.ravel())
        outputs = self.actions * len(design.support or [0])
        advantages = self._output(
            "advantage", outputs, self._dense("advantage", design.stream, trunk)
        )
        if design.support:
            with jax.named_scope("the softmax of the categorical head"):
                chances = nn.softmax(advantages.reshape(self.actions, -1))
            advantages = chances @ jnp.array(design.support, jnp.float32)
        if design.head == "plain":
            return advantages
        widths = design.stream if design.value_stream is None else design.value_stream
        value = self._output("value", 1, self._dense("value", widths, trunk))
        return value + (advantages - advantages.mean())

    def _dense(self, name: str, widths: tuple[int, ...], x: Array) -> Array:
        for i, width in enumerate(widths):
            x = nn.relu(Layer(width, name=f"{name}{i}")(x))
        return x

    def _output(self, name: str, width: int, x: Array) -> Array:
        # Small first Q-values keep the first bootstrapped targets from being mostly noise.
        return Layer(width, variance=0.005, name=f"{name}_out")(x)

    @nn.nowrap
    def initial_params(self, key: Array) -> Params:
        if not self.architecture.fits(self.obs):
            raise DialacError(
                f"network.convolutions {self.architecture.convolutions} do not fit "
                f"observations of shape {self.obs.shape}."
            )
        return jax.jit(self.init)(key, jnp.zeros(self.obs.shape))["params"]

    @nn.nowrap
    def param_shapes(self) -> Params:
        return jax.eval_shape(lambda: self.initial_params(jax.random.key(0)))
