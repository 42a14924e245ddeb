"""Rough times, for saying what a run will cost before it starts. It touches no device."""

import math
from typing import NamedTuple

from dialac_jax.envs.interface import Environment
from dialac_jax.policy.network import Architecture
from dialac_jax.training.settings import TrainSettings

# Round figures for one core, and for one accelerator.
_EMULATOR_STEPS_A_SECOND, CORE_FLOPS, ACCELERATOR_FLOPS = 3_000, 1e11, 3e12
_PASSES_A_SAMPLE, PASSES_A_GRADIENT = 4.6, 3


class Cost(NamedTuple):
    """Steps of the emulator, and forward passes of the network or their worth in other work."""

    steps: float
    passes: float

    def seconds(self, env: Environment, network: Architecture, cores: float, flops: float) -> float:
        emulator = (1 if env.obs.is_image else 0.3) / _EMULATOR_STEPS_A_SECOND / cores
        return self.steps * emulator + self.passes * _flops_a_pass(network, env) / flops


def training_cost(settings: TrainSettings, env: Environment, steps: int) -> Cost:
    regulariser = {
        "interval": 5,
        "crown_ibp": 5 + 3 * env.actions,
        "pgd": 5 + PASSES_A_GRADIENT * settings.robust_pgd_steps,
    }[settings.robust_solver] * bool(settings.robust_weight)
    return Cost(steps, steps * (1 + (_PASSES_A_SAMPLE + regulariser) * settings.samples_per_step))


def _flops_a_pass(network: Architecture, env: Environment) -> int:
    products, width = 0, math.prod(env.obs.shape)
    side = min(env.obs.sides)
    channels = width // math.prod(env.obs.sides)
    for features, size, stride in network.convolutions if network.fits(env.obs) else ():
        side = (side - size) // stride + 1
        products += side**2 * size**2 * channels * features
        channels, width = features, side**2 * features
    for outputs in network.shared:
        products, width = products + width * outputs, outputs
    streams = 1 + (network.head == "dueling")
    for outputs in network.stream:
        products, width = products + streams * width * outputs, outputs
    return 2 * (products + width * env.actions)
