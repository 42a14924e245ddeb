"""Rough times, for saying what a run will cost before it starts. It touches no device."""

import math
from typing import NamedTuple

from dialac_jax.play.environment import Game
from dialac_jax.policy.network import Architecture
from dialac_jax.stages.conditions import CLOSED_LOOP, Condition
from dialac_jax.stages.config import Experiment
from dialac_jax.training.settings import TrainSettings

# Round figures for one core, and for one accelerator.
_EMULATOR_STEPS_A_SECOND, CORE_FLOPS, ACCELERATOR_FLOPS = 3_000, 1e11, 3e12
_PASSES_A_SAMPLE, _PASSES_A_GRADIENT = 4.6, 3
_USUAL_GAME_STEPS, _EARLY_STOP_STEPS = 1_500, 200
_AUDIT_RUNS = 22


class Cost(NamedTuple):
    """Steps of the emulator, and forward passes of the network or their worth in other work."""

    steps: float
    passes: float

    def seconds(self, game: Game, network: Architecture, cores: float, flops: float) -> float:
        emulator = (1 if game.is_atari else 0.3) / _EMULATOR_STEPS_A_SECOND / cores
        return self.steps * emulator + self.passes * _flops_a_pass(network, game) / flops


def training_cost(settings: TrainSettings, game: Game, steps: int) -> Cost:
    regulariser = {
        "interval": 5,
        "crown_ibp": 5 + 3 * game.actions,
        "pgd": 5 + _PASSES_A_GRADIENT * settings.robust_pgd_steps,
    }[settings.robust_solver] * bool(settings.robust_weight)
    return Cost(steps, steps * (1 + (_PASSES_A_SAMPLE + regulariser) * settings.samples_per_step))


def evaluation_cost(experiment: Experiment, game: Game) -> Cost:
    e, d = experiment.evaluate, experiment.diagnose
    length = min(e.max_steps, game.max_steps, _USUAL_GAME_STEPS)
    steps = 2 * e.games * min(e.game_max_steps, game.max_steps, _USUAL_GAME_STEPS)
    runs = 2 + _AUDIT_RUNS * experiment.audit.enabled
    steps += (e.calibration_episodes + runs * e.episodes) * length
    if d.monitor:
        perturbed = d.perturbed_episodes * len(experiment.monitor_conditions)
        steps += (d.calibration_episodes + d.clean_episodes + perturbed) * d.max_steps
    attacking = 0
    for c in experiment.conditions:
        played = e.episodes * min(c.play["max_steps"] or length, length)
        steps += played * (CLOSED_LOOP in c.modes)
        states = (
            played if mode == CLOSED_LOOP else e.episodes * e.offline_states for mode in c.modes
        )
        attacking += sum(states) * _gradients_a_state(c)
    return Cost(steps, (steps + attacking) * _PASSES_A_GRADIENT)


def _gradients_a_state(c: Condition) -> int:
    if c.settings.get("early_stop"):
        return _EARLY_STOP_STEPS
    return c.settings.get("steps", 1) * c.settings.get("searches", 1)


def _flops_a_pass(network: Architecture, game: Game) -> int:
    products, width = 0, math.prod(game.obs_shape)
    channels, side = game.obs_shape[0], game.obs_shape[-1]
    for features, size, stride in network.convolutions if game.is_atari else ():
        side = (side - size) // stride + 1
        products += side**2 * size**2 * channels * features
        channels, width = features, side**2 * features
    streams = 1 + (network.head == "dueling")
    for outputs, copies in [(n, 1) for n in network.shared] + [
        (n, streams) for n in network.stream
    ]:
        products, width = products + copies * width * outputs, outputs
    return 2 * (products + width * game.actions)
