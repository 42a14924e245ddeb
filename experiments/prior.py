"""The "Prior" agent: `cpu` with a plain head and proportional prioritized replay, at the same cost.

make experiment GAME=RoadRunner CONFIG=prior

Its 5M steps have not been run in full; docs/policies.md has its scores after 0.7M and 1M.
"""

from ml_collections import ConfigDict

from dialac_jax.stages.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.network.head = "plain"
    config.train.priority_exponent = 0.6
    return config
