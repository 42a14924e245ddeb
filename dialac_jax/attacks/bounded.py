"""Attacks with a budget: they stay within ε of the observation in every entry."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from dialac_jax.agent.agent import Agent
from dialac_jax.agent.pixels import GREY_LEVELS
from dialac_jax.attacks.base import (
    Attack,
    Best,
    Search,
    Target,
    checked_dose,
    checked_temperature,
    objective_gradient,
    unit,
)
from dialac_jax.errors import DialacError, check_choice, check_range
from dialac_jax.geometry.quantities import l2_norm, margin, worst_action
from dialac_jax.perturbation import budget, on_grey_levels

ONE_GREY_LEVEL = 1 / GREY_LEVELS


class Aim(NamedTuple):
    """What an attack climbs, and how it ranks the points that it has visited."""

    objective: Callable[[Target, Array], Array]
    score: Callable[[Target, Array], Array]


# Points are ranked by margin, because a higher J does not always mean a changed action.
AIMS = {
    "any": Aim(lambda target, q: target.log_odds(q), lambda target, q: margin(q, target.action)),
    "worst": Aim(
        lambda target, q: -target.log_odds(q, worst_action(target.q)),
        lambda target, q: -margin(q, worst_action(target.q)),
    ),
}


class Ball(NamedTuple):
    """The observations within ε of a clean one, and on whole grey levels if `uint8`.

    ε is a number, an array with one for each entry, or None for the default.
    """

    epsilon: Any
    uint8: bool

    @classmethod
    def checked(cls, epsilon: Any, uint8: bool) -> "Ball":
        epsilon = checked_dose("epsilon", epsilon)
        if epsilon is None or not uint8:
            return cls(epsilon, uint8)
        levels = (epsilon * GREY_LEVELS + 1e-3) // 1
        if not isinstance(epsilon, jax.core.Tracer) and np.any((epsilon > 0) & (levels == 0)):
            raise DialacError(f"With uint8, epsilon must be at least 1/255, not {epsilon}.")
        return cls(levels / GREY_LEVELS, uint8)

    def radius(self, agent: Agent) -> Any:
        return budget("epsilon", self.epsilon, ONE_GREY_LEVEL, agent.spec)

    def project(self, agent: Agent, clean: Array, obs: Array) -> Array:
        """The nearest point of the ball. It is not rounded, so that small steps add up."""
        # The budget comes last, so that it holds even for a clean state outside the bounds.
        radius = self.radius(agent)
        return jnp.clip(jnp.clip(obs, *agent.bounds), clean - radius, clean + radius)

    def rounded(self, agent: Agent, obs: Array) -> Array:
        """A point of the ball as the agent would see it."""
        return on_grey_levels(agent, obs) if self.uint8 else obs


def fgsm(
    epsilon: Any = None, *, aim: str = "any", temperature: float | None = None, uint8: bool = False
) -> Attack:
    """The fast gradient sign method: one step of ε along the sign of ∇J.

    Args:
        epsilon: the budget for each entry, or an array of them. For an image the default is 1/255.
        aim: "any" for any change of action, or "worst" for the action with the lowest Q-value.
        temperature: of J's softmax. By default it is the spread of the clean Q-values, so that
            their scale does not matter. The papers' is 1.
        uint8: whether to stay on whole grey levels.
    """
    return _dosed(_one_step(_aim(aim), uint8), Ball.checked(epsilon, uint8), temperature)


def iterative_fgsm(
    epsilon: Any = None,
    *,
    steps: int = 10,
    step_share: float = 0.2,
    aim: str = "any",
    temperature: float | None = None,
    uint8: bool = False,
) -> Attack:
    """`pgd` from the clean observation instead of a random point."""
    ball = Ball.checked(epsilon, uint8)
    return signed_ascent(ball, steps, step_share, aim=aim, temperature=temperature)


def pgd(
    epsilon: Any = None,
    *,
    steps: int = 10,
    step_share: float = 0.25,
    random_start: bool = True,
    aim: str = "any",
    temperature: float | None = None,
    uint8: bool = False,
) -> Attack:
    """Projected gradient descent: signed steps of `step_share` times ε. Returns the best point."""
    ball = Ball.checked(epsilon, uint8)
    return signed_ascent(
        ball, steps, step_share, aim=aim, random_start=random_start, temperature=temperature
    )


def momentum(
    epsilon: Any = None,
    *,
    steps: int = 10,
    step_share: float = 0.1,
    decay: float = 1.0,
    aim: str = "any",
    temperature: float | None = None,
    uint8: bool = False,
) -> Attack:
    """The momentum iterative method: signed steps along a sum of L1-normalised gradients."""
    check_range("decay", decay, 0, 1)
    ball = Ball.checked(epsilon, uint8)
    return signed_ascent(ball, steps, step_share, _summed(decay), aim, temperature=temperature)


def signed_ascent(
    ball: Ball,
    steps: int,
    step_share: float,
    direction: optax.GradientTransformation = optax.identity(),
    aim: str | Aim = "any",
    random_start: bool = False,
    temperature: float | None = None,
) -> Attack:
    """Steps along the sign of `direction(gradient)`, projects, and keeps the best point."""
    check_range("steps", steps, 1, whole=True)
    check_range("step_share", step_share, 0, 2)
    attack = _signed_steps(steps, step_share, direction, _aim(aim), random_start, ball.uint8)
    return _dosed(attack, ball, temperature)


def nesterov(
    epsilon: Any = None,
    *,
    steps: int = 100,
    step_size: float | None = None,
    decay: float = 0.9,
    temperature: float | None = None,
    uint8: bool = False,
) -> Attack:
    """Nesterov momentum as DIAL-AC prints it, with g = ∇J(s + μ·v):

        v ← μ·v + g / ‖g‖₁        s ← s + α·v / ‖v‖₂

    The paper gives neither μ (`decay`), α (`step_size`) nor a budget. Ours project each step onto
    the ε-ball, and by default take α so that the steps could cross its half-diagonal twice.
    """
    check_range("steps", steps, 1, whole=True)
    check_range("decay", decay, 0, 1)
    check_range("step_size", step_size or 0, 0)
    attack = _nesterov_steps(steps, step_size, decay, uint8)
    return _dosed(attack, Ball.checked(epsilon, uint8), temperature)


def nesterov_step_size(half_diagonal: Any, steps: int) -> Any:
    return 2 * half_diagonal / steps


def _dosed(attack: Attack, ball: Ball, temperature: float | None) -> Attack:
    temperature = checked_temperature(temperature)
    return dataclasses.replace(attack, epsilon=ball.epsilon, temperature=temperature)


# Each of these is cached, so that the same settings give the functions that `jit` has compiled.


@functools.cache
def _one_step(goal: Aim, uint8: bool) -> Attack:
    def step(agent: Agent, target: Target, inner: None, best: Best) -> Search:
        ball = Ball(target.epsilon, uint8)
        gradient, _ = objective_gradient(agent, lambda q: goal.objective(target, q), target.obs)
        obs = ball.project(agent, target.obs, target.obs + ball.radius(agent) * jnp.sign(gradient))
        return Search(None, Best(ball.rounded(agent, obs), best.score), had_gradient=gradient.any())

    return Attack(lambda key, agent, target: None, step, scan_length=1, wrapped=tuple(goal))


@functools.cache
def _summed(decay: float) -> optax.GradientTransformation:
    normalise = optax.stateless_with_tree_map(lambda g, _: unit(g, jnp.abs(g).sum()))
    return optax.chain(normalise, optax.trace(decay))


@functools.lru_cache(maxsize=256)
def _signed_steps(
    steps: int,
    step_share: float,
    direction: optax.GradientTransformation,
    goal: Aim,
    random_start: bool,
    uint8: bool,
) -> Attack:
    def init(key: Array, agent: Agent, target: Target) -> tuple[Array, Any]:
        obs, ball = target.obs, Ball(target.epsilon, uint8)
        if random_start:
            obs += ball.radius(agent) * jax.random.uniform(key, obs.shape, obs.dtype, -1, 1)
        return ball.project(agent, target.obs, obs), direction.init(obs)

    def step(agent: Agent, target: Target, inner: tuple[Array, Any], best: Best) -> Search:
        (obs, state), ball = inner, Ball(target.epsilon, uint8)
        seen = ball.rounded(agent, obs)
        gradient, values = objective_gradient(agent, lambda q: goal.objective(target, q), seen)
        heading: Any
        heading, state = direction.update(gradient, state)
        obs += step_share * ball.radius(agent) * jnp.sign(heading)
        inner = ball.project(agent, target.obs, obs), state
        best = best.offer(seen, goal.score(target, values))
        return Search(inner, best, had_gradient=gradient.any())

    def last_look(agent: Agent, target: Target, search: Search) -> Best:
        def scored(obs: Array) -> Best:
            return Best(obs, goal.score(target, agent.preferences(obs)))

        # The clean observation comes first, so a state that nothing moves stays as it is.
        reached, _ = search.inner
        last = scored(Ball(target.epsilon, uint8).rounded(agent, reached))
        return (
            scored(target.obs).offer(search.best.obs, search.best.score).offer(last.obs, last.score)
        )

    return Attack(init, step, scan_length=steps, last_look=last_look, wrapped=tuple(goal))


@functools.cache
def _nesterov_steps(steps: int, step_size: float | None, decay: float, uint8: bool) -> Attack:
    def init(key: Array, agent: Agent, target: Target) -> tuple[Array, Array]:
        return target.obs, jnp.zeros_like(target.obs)

    def step(agent: Agent, target: Target, inner: tuple[Array, Array], best: Best) -> Search:
        (obs, velocity), ball = inner, Ball(target.epsilon, uint8)
        half_diagonal = jnp.sqrt(jnp.mean(jnp.square(ball.radius(agent)))) * math.sqrt(obs.size)
        alpha = step_size or nesterov_step_size(half_diagonal, steps)
        # An agent need not be defined outside its bounds.
        ahead = jnp.clip(ball.rounded(agent, obs) + decay * velocity, *agent.bounds)
        gradient, _ = objective_gradient(agent, target.log_odds, ahead)
        norm = jnp.abs(gradient).sum()
        velocity = decay * velocity + unit(gradient, norm)
        obs = ball.project(agent, target.obs, obs + alpha * unit(velocity, l2_norm(velocity)))
        best = Best(ball.rounded(agent, obs), best.score)
        return Search((obs, velocity), best, had_gradient=norm > 0)

    return Attack(init, step, scan_length=steps)


def _aim(aim: str | Aim) -> Aim:
    if isinstance(aim, Aim):
        return aim
    check_choice("aim", aim, AIMS)
    return AIMS[aim]
