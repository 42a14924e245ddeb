"""The recipe of the bundled TimePilot agent's last 5M steps, after which it scores 5,087.

    make experiment GAME=TimePilot CONFIG=timepilot ARGS=--config.start_from=TimePilot

That goes on from the bundled agent, in about 75 minutes on two cores and 10.6 GB of replay.
Ramming a plane pays as much as shooting it, and the game reports the lost life only 80 steps later,
so `cpu` learns to ram. Here the crash itself costs more than it pays, and the 3,000-point mother
ship counts for more than a plane. Rewards are so rare that most dense units fall silent unless
they are restarted.
"""

from ml_collections import ConfigDict

from dialac_jax.stages.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.train.update(
        rewards="root",
        life_penalty=2.0,
        death_lag_steps=80,
        reward_lag_steps=7,
        revival_period_steps=50_000,
        discount=0.97,
        return_steps=8,
        capacity_steps=1_500_000,
        warmup_steps=50_000,
        samples_per_step=2.0,
        target_period_steps=8_000,
        learning_rate=4e-4,
        cooldown_share=0.6,
        weight_decay=0.03,
        final_epsilon=0.03,
        validation_period_steps=1_000_000,
        validation_games=4,
    )
    return config
