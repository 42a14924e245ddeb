"""Every stage in miniature, to check an installation. Its numbers mean nothing.

    make experiment GAME=TimePilot CONFIG=smoke

It takes under two minutes on two cores.
"""

from ml_collections import ConfigDict

from dialac_jax.stages.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.train.update(
        steps=2_000, envs=8, warmup_steps=500, batch_size=32, target_period_steps=500
    )
    config.train.update(
        exploration_steps=1_000, validation_period_steps=1_000, validation_max_steps=50
    )
    config.evaluate.update(
        games=8, game_max_steps=200, max_steps=60, calibration_episodes=8, offline_states=8
    )
    config.evaluate.film_steps = 8
    config.diagnose.update(
        false_alarm_rate=0.2,
        calibration_episodes=12,
        clean_episodes=8,
        max_steps=42,
        deadline_steps=16,
    )
    config.conditions = ConfigDict(
        {name: config.conditions[name] for name in ("fgsm", "pgd", "blur")}
    )
    config.monitor_conditions = ConfigDict({"noise": config.monitor_conditions.noise})
    return config
