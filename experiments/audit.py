"""The audit of a robust policy's Q-values, beside its vanilla counterpart's.

    make audit GAME=BankHeist [VANILLA=name-or-file] [ROBUST=name-or-file]

docs/replication.md has its results and its time.
"""

from typing import Any

from dialac_jax.experiments.study import SHIFT_STRENGTHS
from ml_collections import ConfigDict

from dialac_jax.results.records import CLOSED_LOOP
from dialac_jax.stages.conditions import condition
from dialac_jax.stages.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.audit.enabled = True
    config.evaluate.update(max_steps=3_000, offline_states=64, controls=False, film_steps=0)
    config.evaluate.calibration_episodes = 8
    config.diagnose.monitor = False
    budgets = {"epsilon": (0.25 / 255, 1 / 255, 4 / 255), "max_steps": 1_000}
    strengths: dict[str, Any] = {"worst_case": budgets | {"aim": "lowest"}, "pgd": budgets}
    for name, settings in SHIFT_STRENGTHS.items():  # Each one's default, and its strongest.
        strengths[name] = {setting: values[1:] for setting, values in settings.items()}
    config.conditions = ConfigDict(
        {name: condition(name, (CLOSED_LOOP,), **settings) for name, settings in strengths.items()}
    )
    return config
