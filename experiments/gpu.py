"""`cpu` scaled up for one GPU and 16 cores: more games at once, and more replay for each step.

    make experiment GAME=RoadRunner CONFIG=gpu ACCELERATOR=cuda12

It is sized for about ten minutes, with the emulators as the limit, and keeps 4.2 GB of replay on the
device. It has not been run on a GPU, so it has no measured time or score.
"""

from ml_collections import ConfigDict

from dialac_jax.stages.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.train.update(
        steps=10_000_000,
        envs=128,
        capacity_steps=600_000,
        warmup_steps=50_000,
        batch_size=1024,
        samples_per_step=16.0,
        return_steps=5,
        target_period_steps=4_000,
        learning_rate=1e-3,
        cooldown_share=0.6,
        exploration_steps=200_000,
        final_epsilon=0.01,
        validation_period_steps=1_000_000,
    )
    return config
