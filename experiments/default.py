"""The main job: the game's bundled policy under all six of the paper's conditions.

    make experiment GAME=TimePilot

It takes 12 minutes or more on two cores, half of it in closed-loop play.
A game with no bundled policy is first trained as in `cpu`.
"""

from ml_collections import ConfigDict

from dialac_jax.stages.config import default_config


def get_config() -> ConfigDict:
    return default_config()
