"""The vanilla Double DQN that the SA-DDQN supplement prints, on the dueling Nature network.

    make experiment GAME=BankHeist CONFIG=vanilla ACCELERATOR=cuda12

The supplement gives the first group of settings below. The second is ours, with the length of its
robust agents. It prints a discount of 1, but SA-DDQN's own code has 0.99, which `robust` needs its
counterpart to share. On two cores it would take about half a day. It has not been run to its end.
"""

from ml_collections import ConfigDict

from dialac_jax.stages.config import NATURE_NETWORK, default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.network.update(NATURE_NETWORK)
    config.train.update(
        batch_size=32,
        capacity_steps=50_000,
        optimizer="adam",
        learning_rate=5e-5,
        final_epsilon=0.02,
        priority_exponent=0.6,
    )
    config.train.update(
        discount=0.99,
        steps=6_000_000,
        envs=4,
        samples_per_step=8.0,
        return_steps=1,
        target_period_steps=1_000,
        cooldown_share=0.0,
        weight_decay=0.0,
        exploration_steps=600_000,
    )
    return config
