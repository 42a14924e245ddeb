"""Trains the best "Duel" agent that two cores give in about an hour, then studies it.

    make experiment GAME=RoadRunner CONFIG=cpu

The recipe is the trainer's defaults.
"""

from ml_collections import ConfigDict

from dialac_jax.stages.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.always_train = True
    return config
