"""`cpu` scaled up for one GPU and 16 cores: more games at once, and more replay for each step.

    make experiment GAME=RoadRunner CONFIG=gpu ACCELERATOR=cuda12

It keeps 4.2 GB of replay on the device. Five such runs shared one H100 and 16 cores at 3,550 steps
a second each, which makes 47 minutes for its 10M steps. None has run to its end, so it has no
measured score, and one run alone has not been timed.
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
