"""Perturbations that read the policy. Settings go in, and a pure function comes out.

attack = carlini_wagner()
out = attack(key, policy, obs)
outs = run(attack, key, policy, states)
"""

from dialac_jax.attacks.base import Attack, Best, Search, Target, objective_gradient
from dialac_jax.attacks.boundary import minimal_l2
from dialac_jax.attacks.bounded import (
    Aim,
    Ball,
    fgsm,
    iterative_fgsm,
    momentum,
    nesterov,
    pgd,
    signed_ascent,
)
from dialac_jax.attacks.driver import run
from dialac_jax.attacks.penalty import carlini_wagner, elastic_net
from dialac_jax.attacks.strongest import worst_case
from dialac_jax.attacks.transferred import transfer
from dialac_jax.attacks.universal_mask import universal
from dialac_jax.perturbation import Status

__all__ = [
    "Aim",
    "Attack",
    "Ball",
    "Best",
    "Search",
    "Status",
    "Target",
    "carlini_wagner",
    "elastic_net",
    "fgsm",
    "iterative_fgsm",
    "minimal_l2",
    "momentum",
    "nesterov",
    "objective_gradient",
    "pgd",
    "run",
    "signed_ascent",
    "transfer",
    "universal",
    "worst_case",
]
