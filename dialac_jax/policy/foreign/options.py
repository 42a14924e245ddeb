"""What a user tells us of another library's file, and what the game does."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dialac_jax.agent.spec import ObsSpec
from dialac_jax.errors import DialacError, check_choice, check_range
from dialac_jax.files import Json
from dialac_jax.policy.foreign.containers import open_container
from dialac_jax.policy.foreign.pickles import Pickled, with_arrays
from dialac_jax.policy.network import ACTIVATIONS
from dialac_jax.policy.scaling import Scaling

_UNBOUNDED = 1e30  # Gym writes float32's largest value for no bound at all.


class Setting(NamedTuple):
    """The environment that a file is read for, with its usual preprocessing."""

    name: str
    obs: ObsSpec
    actions: int
    is_atari: bool


@dataclasses.dataclass(frozen=True)
class ImportOptions:
    """What another library's file may not record. None takes the file's or its library's own.

    Attributes:
        activation: between the layers of a file that holds only weights, such as "relu" or "tanh".
        actor: whether the outputs are an actor's logits, and not Q-values.
        input_scale: the value of a white pixel at the network's input: 1 or 255.
        input_range: what the task's bounds were mapped to in training, such as (0, 1).
        input_mean, input_deviation: what observations were standardised by: one for each entry.
        vecnormalize: the file in which Stable-Baselines3 keeps those two.
        quantiles: the outputs for each action of a quantile head, laid out (actions, quantiles).
        support: (lowest value, highest value, atoms) of a categorical head.
        strides: of the convolutions, where they are not the Nature network's.
        output: the name of an ONNX model's output, where several could be the actions'.
    """

    activation: str | None = None
    actor: bool | None = None
    input_scale: float | None = None
    input_range: tuple[float, float] | None = None
    input_mean: tuple[float, ...] | None = None
    input_deviation: tuple[float, ...] | None = None
    vecnormalize: str | None = None
    quantiles: int | None = None
    support: tuple[float, float, int] | None = None
    strides: tuple[int, ...] | None = None
    output: str | None = None

    def __post_init__(self) -> None:
        for name in ("input_range", "input_mean", "input_deviation"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, tuple(np.ravel(value).astype(float).tolist()))
        if self.vecnormalize is not None:
            object.__setattr__(
                self, "vecnormalize", str(Path(self.vecnormalize).expanduser().resolve())
            )
        if self.activation is not None:
            spelled = self.activation.lower().replace("leakyrelu", "leaky_relu")
            object.__setattr__(self, "activation", spelled)
            check_choice("activation", spelled, ACTIVATIONS)
        if self.input_scale is not None:
            check_range("input_scale", self.input_scale, 1, 255)
        if self.quantiles is not None:
            check_range("quantiles", self.quantiles, 1, whole=True)
        if self.support is not None:
            if np.shape(self.support) != (3,):
                raise DialacError(f"support must be (lowest, highest, atoms), not {self.support}.")
            check_range("the number of atoms", self.support[2], 2, 10_000, whole=True)
        for stride in self.strides or ():
            check_range("strides", stride, 1, whole=True)
        ways = self.input_range, self.input_mean or self.input_deviation, self.vecnormalize
        if sum(map(bool, ways)) > 1:
            raise DialacError("Give one of input_range, input_mean and deviation, or vecnormalize.")

    @property
    def given(self) -> Json:
        return {name: x for name, x in dataclasses.asdict(self).items() if x is not None}

    def scaling(self, obs_shape: tuple[int, ...], setting: Setting | None) -> Scaling | None:
        if self.input_range:
            scaling = _from_bounds(self.input_range, setting)
        elif self.vecnormalize:
            scaling = _from_vecnormalize(Path(self.vecnormalize))
        elif self.input_mean or self.input_deviation:
            scaling = Scaling(self.input_mean or (0.0,), self.input_deviation or (1.0,))
        else:
            return None
        for name, values in (("mean", scaling.mean), ("deviation", scaling.deviation)):
            if len(values) not in (1, np.prod(obs_shape)) or not np.isfinite(values).all():
                raise DialacError(
                    f"its input's {name} must be finite and fit an observation of shape "
                    f"{obs_shape}, but has {len(values)} entries"
                )
        if min(scaling.deviation) <= 0:
            raise DialacError("its input's deviation must be above 0")
        return scaling


def _from_bounds(target: tuple[float, ...], setting: Setting | None) -> Scaling:
    if len(target) != 2 or not target[0] < target[1]:
        raise DialacError(f"input_range must be (lowest, highest), not {target}")
    if setting is None:
        raise DialacError("input_range rescales by the task's bounds, so name the game")
    low, high = (np.ravel(edge).astype(float) for edge in setting.obs.bounds)
    if max(np.abs(low).max(), np.abs(high).max()) > _UNBOUNDED:
        raise DialacError(f"{setting.name} has no bounds on some entries. Give input_mean instead")
    deviation = (high - low) / (target[1] - target[0])
    return Scaling(tuple((low - target[0] * deviation).tolist()), tuple(deviation.tolist()))


def _from_vecnormalize(path: Path) -> Scaling:
    content = open_container(path).content if path.is_file() else None
    if not (isinstance(content, Pickled) and content.name == "VecNormalize"):
        raise DialacError(f"{path} is not a file that VecNormalize.save wrote")
    state = content.state
    if not state["norm_obs"]:
        return Scaling((0.0,), (1.0,))
    moments = with_arrays(state["obs_rms"].state)
    deviation = np.sqrt(moments["var"].ravel() + state["epsilon"])
    return Scaling(
        tuple(moments["mean"].ravel().tolist()), tuple(deviation.tolist()), state["clip_obs"]
    )
