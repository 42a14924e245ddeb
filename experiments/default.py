"""The main job: the game's bundled policy under all six of the paper's conditions.

    make experiment GAME=TimePilot

It takes about 15 minutes on two slow cores, over half of it in the three iterative attacks.
A game with no bundled policy is first trained as in `cpu`.
"""

from ml_collections import ConfigDict

from dialac_jax.stages.config import default_config


def get_config() -> ConfigDict:
    return default_config()
