"""Seeds that keep training, calibration and evaluation apart.

EnvPool would give environment i the seed `seed + i`, so runs 0 and 1 would share nearly all their
games. Here every episode hashes its own stream from the run's seed, its purpose and its index.
"""

from typing import NamedTuple

import numpy as np

from dialac_jax.errors import check_choice, check_range

PURPOSES = ("evaluation", "calibration", "training", "validation")
_HASH_BITS = 28


class Stream(NamedTuple):
    emulator_seed: int  # Its top bits are the purpose, so two purposes never share one.
    rng: np.random.Generator


def stream(seed: int, purpose: str, *index: int) -> Stream:
    check_range("seed", seed, 0, whole=True)
    check_choice("purpose", purpose, PURPOSES)
    code = PURPOSES.index(purpose)
    rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(code, *index)))
    return Stream(code << _HASH_BITS | int(rng.integers(1 << _HASH_BITS)), rng)
