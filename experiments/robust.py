"""SA-DDQN as Zhang et al. (2020) schedule it, on top of `vanilla`, which is its counterpart.

    make experiment GAME=BankHeist CONFIG=robust ACCELERATOR=cuda12

κ is theirs for BankHeist. They take 0.01 for RoadRunner, and 0.005 for Pong and Freeway. It has not
been run to its end. The bundled robust policies took a far shorter way: see docs/robust.md.
"""

from dialac_jax.experiments import vanilla
from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = vanilla.get_config()
    config.train.update(robust_weight=0.02, robust_solver="crown_ibp", robust_epsilon=1 / 255)
    config.train.update(robust_start_steps=1_500_000, robust_ramp_steps=4_000_000)
    return config
