"""Any list of agents and defences against five budgets, for one figure and one table.

    make robustness GAME=BankHeist [POLICY=BankHeist,BankHeist+median,mine.onnx]

docs/robust.md has its results and its time.
"""

from ml_collections import ConfigDict

from dialac_jax.results.records import CLOSED_LOOP, OFFLINE
from dialac_jax.stages.conditions import condition
from dialac_jax.stages.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.robustness.enabled = True  # An attack without an epsilon then runs at each budget.
    config.evaluate.update(games=8, calibration_episodes=8, offline_states=64)
    config.evaluate.update(controls=False, film_steps=0)
    config.diagnose.monitor = False
    config.conditions = ConfigDict(
        {
            "worst_case": condition("worst_case", (CLOSED_LOOP,), aim="lowest"),
            "first_flip": condition("worst_case", (OFFLINE,)),
            "pgd": condition("pgd"),
        }
    )
    return config
