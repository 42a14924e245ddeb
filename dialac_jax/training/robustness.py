"""SA-DDQN's regulariser (Zhang et al., 2020): κ · max(worst margin within ε, -1)."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dialac_jax.agent.agent import AgentLike, as_agent
from dialac_jax.attacks.base import Target
from dialac_jax.attacks.bounded import Aim, Ball, signed_ascent
from dialac_jax.geometry.bounds import worst_margin
from dialac_jax.geometry.quantities import margin
from dialac_jax.training.settings import TrainSettings

HINGE = -1.0
_KNEE, _POWER = 0.25, 4


def _margin(target: Target, q: Array) -> Array:
    return margin(q, target.action)


_MARGIN = Aim(objective=_margin, score=_margin)


def ramp(settings: TrainSettings, step: int) -> float | None:
    """How far along its ramp ε is, from 0 to 1, or None while the regulariser is off."""
    if not settings.robust_weight or step < settings.robust_start_steps:
        return None
    return float(np.minimum(1, (step - settings.robust_start_steps) / settings.robust_ramp_steps))


def share_of_epsilon(ramped: Array) -> Array:
    """Their schedule: a fourth power, and from its knee on the straight line that continues it.

    A trained network's bounds are loose by orders of magnitude, so ε must start very slowly.
    """
    knees = ramped / _KNEE
    curve = jnp.where(knees < 1, knees**_POWER, 1 + _POWER * (knees - 1))
    return curve / (1 + _POWER * (1 / _KNEE - 1))


def regulariser(
    settings: TrainSettings,
    q_fn: AgentLike,
    obs: Array,
    action: Array,
    key: Array,
    ramped: float | Array,
) -> Array:
    """The term for one state, whose greedy action is `action`. PGD starts where `key` says."""
    agent = as_agent(q_fn)
    epsilon = settings.robust_epsilon * share_of_epsilon(jnp.asarray(ramped))
    if settings.robust_solver == "pgd":
        steps = settings.robust_pgd_steps
        ball = Ball(epsilon, False)
        attack = signed_ascent(ball, steps, 1 / steps, aim=_MARGIN, random_start=True)
        worst = attack(key, lax.stop_gradient(agent), obs).obs
        lead = margin(agent.preferences(lax.stop_gradient(worst)), action)
    else:
        lead = worst_margin(agent, obs, action, epsilon, "interval")
        if settings.robust_solver == "crown_ibp":
            tighter = worst_margin(agent, obs, action, epsilon, "crown_ibp")
            lead = ramped * lead + (1 - ramped) * tighter
    return settings.robust_weight * jnp.maximum(lead, HINGE)
