"""A small study on a seed of its own, whose spread says how large the real one must be.

    make study CONFIG=pilot
    python -m benchmarks.pilot runs/pilot

It gives no verdict that we report. Algorithm 1's flags have an exact interval, which needs no
pilot, so nothing is played in closed loop.
"""

from dialac_jax.experiments import study
from ml_collections import ConfigDict

from dialac_jax.results.records import OFFLINE


def get_config() -> ConfigDict:
    config = study.get_config()
    config.seed = 1000
    config.sweep.variants = {}
    config.evaluate.update(games=2, calibration_episodes=3, episodes=8, offline_episodes=8)
    del config.conditions.fgsm
    for entry in config.conditions.values():
        entry.modes = (OFFLINE,)
    return config
