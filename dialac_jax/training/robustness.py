"""SA-DDQN's regulariser (Zhang et al., 2020): κ · max(worst margin within ε, -1)."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random

from dialac_jax.agent.agent import AgentLike, as_agent
from dialac_jax.attacks.base import Target
from dialac_jax.attacks.bounded import Aim, Ball, signed_ascent
from dialac_jax.geometry.bounds import worst_margin
from dialac_jax.geometry.quantities import margin
from dialac_jax.training.settings import TrainSettings

HINGE = -1.0


def _margin(target: Target, q: Array) -> Array:
    return margin(q, target.action)


_MARGIN = Aim(objective=_margin, score=_margin)


def ramp(settings: TrainSettings, step: int) -> float | None:
    """How far along its ramp ε is, from 0 to 1, or None while the regulariser is off."""
    if not settings.robust_weight or step < settings.robust_start_steps:
        return None
    return float(np.minimum(1, (step - settings.robust_start_steps) / settings.robust_ramp_steps))


def regulariser(
    settings: TrainSettings, q_fn: AgentLike, obs: Array, action: Array, ramped: float | Array
) -> Array:
    """The term for one state, whose greedy action is `action`."""
    agent = as_agent(q_fn)
    # A trained network's bounds are loose by orders of magnitude, so ε must start very slowly.
    epsilon = settings.robust_epsilon * jnp.asarray(ramped) ** 3
    if settings.robust_solver == "pgd":
        steps = settings.robust_pgd_steps
        attack = signed_ascent(Ball(epsilon, False), steps, 1 / steps, aim=_MARGIN)  # type: ignore[arg-type]
        worst = attack(random.key(0), lax.stop_gradient(agent), obs).obs
        lead = margin(agent.preferences(lax.stop_gradient(worst)), action)
    else:
        lead = worst_margin(agent, obs, action, epsilon, "interval")
        if settings.robust_solver == "crown_ibp":
            tighter = worst_margin(agent, obs, action, epsilon, "crown_ibp")
            lead = ramped * lead + (1 - ramped) * tighter
    return settings.robust_weight * jnp.maximum(lead, HINGE)
