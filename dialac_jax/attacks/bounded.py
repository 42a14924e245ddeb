"""Attacks with a budget: they stay within ε of the observation in every entry."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from dialac_jax.agent.agent import Agent
from dialac_jax.agent.pixels import GREY_LEVELS
from dialac_jax.attacks.base import Attack, Best, Search, Target, objective_gradient, unit
from dialac_jax.errors import DialacError, check_choice, check_range
from dialac_jax.geometry.quantities import cross_entropy, l2_norm, margin
from dialac_jax.perturbation import budget, on_grey_levels

ONE_GREY_LEVEL = 1 / GREY_LEVELS


class Aim(NamedTuple):
    """What an attack climbs, and how it ranks the points that it has visited."""

    objective: Callable[[Target, Array], Array]
    score: Callable[[Target, Array], Array]


# Points are ranked by margin, because a higher J does not always mean a changed action.
AIMS = {
    "any": Aim(
        lambda target, q: cross_entropy(q, target.action),
        lambda target, q: margin(q, target.action),
    ),
    "worst": Aim(
        lambda target, q: -cross_entropy(q, jnp.argmin(target.q)),
        lambda target, q: -margin(q, jnp.argmin(target.q)),
    ),
}


class Ball(NamedTuple):
    """The observations within ε of a clean one, and on whole grey levels if `uint8`."""

    epsilon: float | None
    uint8: bool

    @classmethod
    def checked(cls, epsilon: float | None, uint8: bool) -> "Ball":
        if epsilon is None:
            return cls(None, uint8)
        check_range("epsilon", epsilon, 0)
        levels = math.floor(epsilon * GREY_LEVELS + 1e-3)
        if uint8 and epsilon > 0 and levels == 0:
            raise DialacError(f"With uint8, epsilon must be at least 1/255, not {epsilon:g}.")
        return cls(levels / GREY_LEVELS if uint8 else epsilon, uint8)

    def radius(self, agent: Agent) -> float:
        return budget("epsilon", self.epsilon, ONE_GREY_LEVEL, agent.spec)

    def project(self, agent: Agent, clean: Array, obs: Array) -> Array:
        """The nearest point of the ball. It is not rounded, so that small steps add up."""
        # The budget comes last, so that it holds even for a clean state outside the bounds.
        radius = self.radius(agent)
        return jnp.clip(jnp.clip(obs, *agent.bounds), clean - radius, clean + radius)

    def rounded(self, agent: Agent, obs: Array) -> Array:
        """A point of the ball as the agent would see it."""
        return on_grey_levels(agent, obs) if self.uint8 else obs


def fgsm(epsilon: float | None = None, *, aim: str = "any", uint8: bool = False) -> Attack:
    """The fast gradient sign method: one step of ε along the sign of ∇J.

    Args:
        epsilon: the budget for each entry. For an image the default is 1/255.
        aim: "any" for any change of action, or "worst" for the action with the lowest Q-value.
        uint8: whether to stay on whole grey levels.
    """
    ball, goal = Ball.checked(epsilon, uint8), _aim(aim)

    def step(agent: Agent, target: Target, inner: None, best: Best) -> Search:
        gradient, _ = objective_gradient(agent, lambda q: goal.objective(target, q), target.obs)
        obs = ball.project(agent, target.obs, target.obs + ball.radius(agent) * _sign(gradient))
        return Search(None, Best(ball.rounded(agent, obs), best.score))

    return Attack(lambda key, agent, target: None, step, scan_length=1, wrapped=tuple(goal))


def iterative_fgsm(
    epsilon: float | None = None,
    *,
    steps: int = 10,
    step_share: float = 0.2,
    aim: str = "any",
    uint8: bool = False,
) -> Attack:
    """`pgd` from the clean observation instead of a random point."""
    return signed_ascent(Ball.checked(epsilon, uint8), steps, step_share, aim=aim)


def pgd(
    epsilon: float | None = None,
    *,
    steps: int = 10,
    step_share: float = 0.25,
    random_start: bool = True,
    aim: str = "any",
    uint8: bool = False,
) -> Attack:
    """Projected gradient descent: signed steps of `step_share` times ε. Returns the best point."""
    ball = Ball.checked(epsilon, uint8)
    return signed_ascent(ball, steps, step_share, aim=aim, random_start=random_start)


def momentum(
    epsilon: float | None = None,
    *,
    steps: int = 10,
    step_share: float = 0.1,
    decay: float = 1.0,
    aim: str = "any",
    uint8: bool = False,
) -> Attack:
    """The momentum iterative method: signed steps along a sum of L1-normalised gradients."""
    check_range("decay", decay, 0, 1)
    normalise = optax.stateless_with_tree_map(lambda g, _: unit(g, jnp.abs(g).sum()))
    direction = optax.chain(normalise, optax.trace(decay))
    return signed_ascent(Ball.checked(epsilon, uint8), steps, step_share, direction, aim)


def signed_ascent(
    ball: Ball,
    steps: int,
    step_share: float,
    direction: optax.GradientTransformation = optax.identity(),
    aim: str | Aim = "any",
    random_start: bool = False,
) -> Attack:
    """Steps along the sign of `direction(gradient)`, projects, and keeps the best point."""
    check_range("steps", steps, 1, whole=True)
    check_range("step_share", step_share, 0, 2)
    goal = _aim(aim)

    def init(key: Array, agent: Agent, target: Target) -> tuple[Array, Any]:
        obs, radius = target.obs, ball.radius(agent)
        if random_start:
            obs += jax.random.uniform(key, obs.shape, obs.dtype, -radius, radius)
        return ball.project(agent, target.obs, obs), direction.init(obs)

    def step(agent: Agent, target: Target, inner: tuple[Array, Any], best: Best) -> Search:
        obs, state = inner
        seen = ball.rounded(agent, obs)
        gradient, values = objective_gradient(agent, lambda q: goal.objective(target, q), seen)
        heading: Any
        heading, state = direction.update(gradient, state)
        obs += step_share * ball.radius(agent) * _sign(heading)
        inner = ball.project(agent, target.obs, obs), state
        return Search(inner, best.offer(seen, goal.score(target, values)))

    def last_look(agent: Agent, target: Target, search: Search) -> Best:
        def scored(obs: Array) -> Best:
            return Best(obs, goal.score(target, agent.preferences(obs)))

        # The clean observation comes first, so a state that nothing moves stays as it is.
        reached, _ = search.inner
        last = scored(ball.rounded(agent, reached))
        return (
            scored(target.obs).offer(search.best.obs, search.best.score).offer(last.obs, last.score)
        )

    return Attack(init, step, scan_length=steps, last_look=last_look, wrapped=tuple(goal))


def nesterov(
    epsilon: float | None = None,
    *,
    steps: int = 100,
    step_size: float | None = None,
    decay: float = 0.9,
    uint8: bool = False,
) -> Attack:
    """Nesterov momentum as DIAL-AC prints it, with g = ∇J(s + μ·v):

        v ← μ·v + g / ‖g‖₁        s ← s + α·v / ‖v‖₂

    The paper gives neither μ (`decay`), α (`step_size`) nor a budget. Ours project each step onto
    the ε-ball, and by default take α so that the steps could cross its half-diagonal twice.
    """
    ball = Ball.checked(epsilon, uint8)
    check_range("steps", steps, 1, whole=True)
    check_range("decay", decay, 0, 1)
    check_range("step_size", step_size or 0, 0)

    def init(key: Array, agent: Agent, target: Target) -> tuple[Array, Array]:
        return target.obs, jnp.zeros_like(target.obs)

    def step(agent: Agent, target: Target, inner: tuple[Array, Array], best: Best) -> Search:
        obs, velocity = inner
        alpha = step_size or 2 * ball.radius(agent) * math.sqrt(obs.size) / steps
        ahead = ball.rounded(agent, obs) + decay * velocity
        gradient, _ = objective_gradient(agent, lambda q: cross_entropy(q, target.action), ahead)
        velocity = decay * velocity + unit(gradient, jnp.abs(gradient).sum())
        obs = ball.project(agent, target.obs, obs + alpha * unit(velocity, l2_norm(velocity)))
        return Search((obs, velocity), Best(ball.rounded(agent, obs), best.score))

    return Attack(init, step, scan_length=steps)


def _aim(aim: str | Aim) -> Aim:
    if isinstance(aim, Aim):
        return aim
    check_choice("aim", aim, AIMS)
    return AIMS[aim]


def _sign(gradient: Array) -> Array:
    return jnp.sign(jnp.nan_to_num(gradient))
