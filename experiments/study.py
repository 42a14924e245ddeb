"""The whole DIAL-AC study on the bundled policies: six games, and claim 2's rivals.

    make study

docs/replication.md has its results and its time.
"""

from ml_collections import ConfigDict

from dialac_jax.stages.config import default_config

# Each middle one is the shift's default. The brightness stays at 5/255.
STRENGTHS = {
    "blur": {"sigma": (0.35, 0.5, 1.0)},
    "brightness_contrast": {"contrast": (1.0, 1.05, 1.2)},
    "dct": {"quality": (95, 85, 50)},
}
ITERATIVE = ("carlini_wagner", "elastic_net", "nesterov")


def get_config() -> ConfigDict:
    config = default_config()
    del config.conditions.pgd, config.conditions.noise
    for name, settings in STRENGTHS.items():
        config.conditions[name].update(settings)
    for name in ("fgsm", *ITERATIVE):  # As the paper has them, in the agent's own units of Q.
        config.conditions[name].temperature = 1.0
    config.diagnose.monitor = False  # It is ours, not the paper's. docs/monitor.md measures it.
    only_clean = {"conditions": {name: {"modes": ()} for name in config.conditions}}
    three_seeds = {"games": ("RoadRunner",), "seeds": (0, 1, 2), **only_clean}
    config.sweep.variants = {
        "": {},
        # RoadRunner's main agent was trained for longer than these rivals.
        "duel": {"policy": "{game}-duel-{seed}", **three_seeds},
        "prior": {"policy": "{game}-prior-{seed}", **three_seeds},
        "one prior": {"policy": "{game}-prior", "games": ("BankHeist",), **only_clean},
    }
    return config
