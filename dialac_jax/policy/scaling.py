"""What is done to an observation before a network reads it."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from msgspec import Struct


class Scaling(Struct, frozen=True):
    """(obs - mean) / deviation, clipped to ±`clip`. Each holds one number, or one for each entry.

    It is part of the policy, so budgets and distances stay in the environment's own units.
    """

    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    clip: float | None = None

    def __call__(self, obs: Array) -> Array:
        shape = obs.shape if len(self.mean) > 1 or len(self.deviation) > 1 else (1,) * obs.ndim
        both = np.broadcast_arrays(self.mean, self.deviation)
        mean, deviation = (x.reshape(shape).astype(np.float32) for x in both)
        scaled = (obs - mean) / deviation
        return scaled if self.clip is None else jnp.clip(scaled, -self.clip, self.clip)
