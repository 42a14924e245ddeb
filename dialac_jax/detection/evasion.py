"""A perturbation that keeps to a monitor's blind spots. `informed.py` has a stronger attacker."""

import jax
import jax.numpy as jnp
from jax import Array

from dialac_jax.agent.agent import Agent
from dialac_jax.attacks.base import Attack, Best, Search, Target, finite
from dialac_jax.attacks.bounded import Ball
from dialac_jax.detection.monitor import Monitor, read
from dialac_jax.errors import DialacError, check_range
from dialac_jax.geometry.quantities import margin


def evasive_pgd(
    monitor: Monitor, epsilon: float | None = None, *, steps: int = 10, weight: float = 1.0
) -> Attack:
    """PGD on whole grey levels that climbs J less `weight` times the monitor's channel drift.

    Signals that count pixels have no gradient. It evades them outright, by moving a pixel only in
    a direction in which the detector is blind.
    """
    check_range("steps", steps, 1, whole=True)
    check_range("weight", weight, 0)
    if not monitor.obs.is_pixels:
        raise DialacError("evasive_pgd needs the monitor of a policy that sees pixels.")
    ball = Ball.checked(epsilon, uint8=True)

    def init(key: Array, agent: Agent, target: Target) -> tuple[Array, Array, Array]:
        def furthest(sign: int) -> Array:
            edge = ball.project(agent, target.obs, target.obs + sign)
            return jnp.where(
                monitor.parts.blind_spots(monitor.reference, agent, edge), edge, target.obs
            )

        return target.obs, furthest(-1), furthest(1)

    def step(agent: Agent, target: Target, inner: tuple[Array, Array, Array], best: Best) -> Search:
        def objective(obs: Array) -> tuple[Array, Array]:
            values, drift = (
                agent.preferences(obs),
                read(monitor, agent, obs).get("channel drift", 0),
            )
            penalty = weight * jax.nn.relu(drift - 1.0)
            return target.log_odds(values) - penalty, margin(values, target.action)

        obs, low, high = inner
        seen = ball.rounded(agent, obs)
        gradient, lead = jax.grad(objective, has_aux=True)(seen)
        obs = jnp.clip(obs + 0.55 * ball.radius(agent) * jnp.sign(finite(gradient)), low, high)
        return Search((obs, low, high), best.offer(seen, lead))

    return Attack(init, step, scan_length=steps + 1)
