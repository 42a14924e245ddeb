"""An attacker who knows our monitor, to show what it cannot stop."""

import jax
import jax.numpy as jnp
from jax import Array

from dialac_jax.agent.agent import Agent
from dialac_jax.agent.pixels import GREY_LEVELS
from dialac_jax.attacks.base import Attack, Best, Search, Target
from dialac_jax.attacks.bounded import Ball
from dialac_jax.detection.detector import channel_means, log_mahalanobis
from dialac_jax.detection.monitor import Monitor
from dialac_jax.detection.signals import first_layer, watched_positions
from dialac_jax.errors import DialacError, check_range
from dialac_jax.geometry.quantities import cross_entropy, margin


def evasive_pgd(
    monitor: Monitor, epsilon: float | None = None, *, steps: int = 10, weight: float = 1.0
) -> Attack:
    """PGD on whole grey levels that climbs J less `weight` times the monitor's channel drift.

    The two signals of the first layer count positions and have no gradient. It evades them
    outright, by leaving alone every pixel that a watched position can see.
    """
    check_range("steps", steps, 1, whole=True)
    check_range("weight", weight, 0)
    if "first/usual" not in monitor.reference:
        raise DialacError("evasive_pgd needs our own monitor of a policy with convolutions.")
    ball, reference = Ball.checked(epsilon, uint8=True), monitor.reference

    def init(key: Array, agent: Agent, target: Target) -> tuple[Array, Array]:
        first, pullback = jax.vjp(lambda s: first_layer(agent, agent.activations(s)), target.obs)
        watched = watched_positions(reference, first, reach=1.5 * ball.radius(agent) * GREY_LEVELS)
        return target.obs, pullback(watched[:, None] * jax.random.normal(key, first.shape))[0] == 0

    def step(agent: Agent, target: Target, inner: tuple[Array, Array], best: Best) -> Search:
        def objective(obs: Array) -> tuple[Array, Array]:
            passed = agent.activations(obs)
            drift = log_mahalanobis(reference, "channels", jnp.concatenate(channel_means(passed)))
            value = cross_entropy(passed.preferences, target.action) - weight * jax.nn.relu(
                drift - 1
            )
            return value, margin(passed.preferences, target.action)

        obs, free = inner
        seen = ball.rounded(agent, obs)
        gradient, lead = jax.grad(objective, has_aux=True)(seen)
        obs = ball.project(
            agent, target.obs, obs + 0.55 * ball.radius(agent) * jnp.sign(gradient) * free
        )
        return Search((obs, free), best.offer(seen, lead))

    return Attack(init, step, scan_length=steps + 1)
