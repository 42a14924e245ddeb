"""Trains the best "Duel" agent that two cores give in about an hour, then studies it.

    make experiment GAME=RoadRunner CONFIG=cpu

The recipe is the trainer's defaults. Its 5M steps have not been run in full; docs/policies.md has
its scores after 0.45M to 1M.
"""

from ml_collections import ConfigDict

from dialac_jax.stages.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.always_train = True
    return config
