"""LPIPS (version 0.1, AlexNet), the paper's perceptual distance. It reads weights from a folder."""

import bisect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial
from jax.typing import ArrayLike

from dialac_jax import attacks
from dialac_jax.agent.agent import AgentLike, agent_for
from dialac_jax.agent.pixels import check_scale, from_uint8
from dialac_jax.agent.spec import ObsSpec
from dialac_jax.batching import map_rows
from dialac_jax.devices import full_precision
from dialac_jax.errors import DialacError, check_range
from dialac_jax.files import PathLike
from dialac_jax.perturbation import Perturbation
from dialac_jax.policy.foreign.containers import open_container

BACKBONE_FILE, WEIGHTS_FILE = "alexnet-owt-7be5be79.pth", "alex.pth"
SMALLEST_SIDE = 31  # AlexNet leaves nothing of a smaller image.
DESCRIPTION = "LPIPS 0.1 on AlexNet; each grey frame repeated as RGB; the mean over frames"

# Index in torchvision's `features`, stride, padding, and whether a max-pool comes first.
_LAYERS = ((0, 4, 2, False), (3, 1, 2, True), (6, 1, 1, True), (8, 1, 1, False), (10, 1, 1, False))
_RGB_SHIFT, _RGB_SCALE = (
    np.array([[-0.030, -0.088, -0.188]], np.float32),
    np.array([[0.458, 0.448, 0.450]], np.float32),
)


class Lpips(NamedTuple):
    """A pytree, and a function of two stacks of frames: uint8, or float from 0 to 1."""

    kernels: tuple[Array, ...]
    biases: tuple[Array, ...]
    channel_weights: tuple[Array, ...]

    @full_precision
    def __call__(self, first: ArrayLike, second: ArrayLike) -> Array:
        pairs = zip(
            self._features(first), self._features(second), self.channel_weights, strict=True
        )
        return jnp.stack([jnp.mean((a - b) ** 2 @ weights) for a, b, weights in pairs]).sum()

    def _features(self, obs: ArrayLike) -> list[Array]:
        check_scale(obs)
        frames = from_uint8(jnp.asarray(obs)).reshape(-1, *jnp.shape(obs)[-2:], 1)
        x, features = (2 * frames - 1 - _RGB_SHIFT[None, None]) / _RGB_SCALE[None, None], []
        for (_, stride, pad, pools), kernel, bias in zip(
            _LAYERS, self.kernels, self.biases, strict=True
        ):
            if pools:
                x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "VALID")
            layout = ("NHWC", "HWIO", "NHWC")
            x = lax.conv_general_dilated(
                x, kernel, (stride,) * 2, [(pad, pad)] * 2, None, None, layout
            )
            x = jax.nn.relu(x + bias[None, None, None])
            features.append(x / (jnp.linalg.norm(x, axis=-1, keepdims=True) + 1e-10))
        return features


def weight_files(folder: PathLike) -> list[Path]:
    paths = [Path(folder).expanduser() / name for name in (BACKBONE_FILE, WEIGHTS_FILE)]
    if missing := [str(path) for path in paths if not path.is_file()]:
        raise DialacError(f"LPIPS needs {' and '.join(missing)}. See docs/attacks.md.")
    return paths


def load_lpips(folder: PathLike) -> Lpips:
    """Reads torchvision's AlexNet and LPIPS's linear weights. See docs/attacks.md."""
    paths = weight_files(folder)
    try:
        backbone, linear = (open_container(path).content for path in paths)
        return Lpips(
            tuple(
                jnp.asarray(backbone[f"features.{i}.weight"].transpose(2, 3, 1, 0))
                for i, *_ in _LAYERS
            ),
            tuple(jnp.asarray(backbone[f"features.{i}.bias"]) for i, *_ in _LAYERS),
            tuple(
                jnp.asarray(linear[f"lin{i}.model.1.weight"].ravel()) for i in range(len(_LAYERS))
            ),
        )
    except Exception as error:  # Damaged bytes can make a parser raise anything at all.
        raise DialacError(f"{folder} does not hold whole LPIPS weights ({error!r}).") from error


def distances(lpips: Lpips, spec: ObsSpec, clean: Any, perturbed: Any) -> Array:
    """LPIPS between each clean state and its perturbed one."""
    planes = [np.stack([spec.planes(state) for state in states]) for states in (clean, perturbed)]
    return map_rows(Partial(Lpips.__call__, lpips), (), planes, batch_size=8)


def strongest_within[T](
    bound: float,
    make_shift: Callable[[T], Perturbation],
    strengths: Sequence[T],
    lpips: Lpips,
    q_fn: AgentLike,
    states: Any,
) -> T | None:
    """The last of `strengths`, weakest first, whose mean LPIPS on `states` is within `bound`.

    It bisects, so distance must grow along the list. None means that even the first is too far.

        strongest_within(0.05, shifts.dct, range(100, 0, -1), lpips, policy, states)
    """
    check_range("bound", bound, 0)
    agent = agent_for(q_fn, states, batched=True)

    def distance(strength: T) -> float:
        shifted = attacks.run(make_shift(strength), jax.random.key(0), agent, states)
        return float(distances(lpips, agent.spec, states, shifted.obs).mean())

    within = bisect.bisect_right(strengths, bound, key=distance)
    return strengths[within - 1] if within else None
