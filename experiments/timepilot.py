"""A recipe for TimePilot, whose rewards come late. docs/policies.md has how far it gets.

    make experiment GAME=TimePilot CONFIG=timepilot ARGS=--config.start_from=TimePilot

That goes on from the bundled agent, at the cost of `cpu`. Ramming a plane pays as much as shooting
it, and the game reports the lost life only 80 steps later, so `cpu` learns to ram. Here the crash
itself costs more than it pays, and the 3,000-point mother ship counts for more than a plane.
"""

from ml_collections import ConfigDict

from dialac_jax.stages.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.train.update(rewards="root", life_penalty=2.0, death_lag_steps=80, reward_lag_steps=7)
    config.train.update(discount=0.96, return_steps=8, final_epsilon=0.05, capacity_steps=700_000)
    return config
