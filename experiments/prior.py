"""The "Prior" agent: `cpu` with a plain head and proportional prioritized replay, at the same cost.

make experiment GAME=RoadRunner CONFIG=prior

It has no measured Atari score yet.
"""

from ml_collections import ConfigDict

from dialac_jax.stages.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.network.head = "plain"
    config.train.priority_exponent = 0.6
    return config
