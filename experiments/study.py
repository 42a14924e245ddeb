"""The whole DIAL-AC study on the bundled policies: six games, and claim 2's rivals.

    make study

docs/replication.md has its results and its time.
"""

from ml_collections import ConfigDict

from dialac_jax.stages.config import default_config

# Each middle one is the shift's default. The brightness stays at 5/255.
SHIFT_STRENGTHS = {
    "blur": {"sigma": (0.35, 0.5, 1.0)},
    "brightness_contrast": {"contrast": (1.0, 1.05, 1.2)},
    "dct": {"quality": (95, 85, 50)},
}
# Each first one is the attack's default, and each next moves a state several times as far.
ATTACK_STRENGTHS = {
    "carlini_wagner": {"confidence": (0.0, 0.1, 1.0)},
    "elastic_net": {"confidence": (0.0, 0.1, 1.0)},
    "nesterov": {"epsilon": (1 / 255, 4 / 255, 16 / 255)},
}


def get_config() -> ConfigDict:
    config = default_config()
    del config.conditions.pgd, config.conditions.noise
    for name, settings in (SHIFT_STRENGTHS | ATTACK_STRENGTHS).items():
        config.conditions[name].update(settings)
    for name in ("fgsm", *ATTACK_STRENGTHS):  # In the agent's own units of Q, as in the paper.
        config.conditions[name].temperature = 1.0
    config.evaluate.update(offline_episodes=16, offline_states=64)
    config.diagnose.monitor = False  # It is ours, not the paper's. docs/monitor.md measures it.
    only_clean = {"conditions": {name: {"modes": ()} for name in config.conditions}}
    three_seeds = {"games": ("RoadRunner", "BankHeist"), "seeds": (0, 1, 2), **only_clean}
    config.sweep.variants = {
        "": {},
        # These rivals had equal budgets. A game's main agent may have been trained for longer.
        "duel": {"policy": "{game}-duel-{seed}", **three_seeds},
        "prior": {"policy": "{game}-prior-{seed}", **three_seeds},
    }
    return config
