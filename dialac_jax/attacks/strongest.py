"""The strongest attack that we have within a budget, with nothing to tune.

Each step is one gradient, so a batch of states can be at different stages. What a state does next
is decided by its `schedule`.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dialac_jax.agent import straight_through
from dialac_jax.agent.agent import Agent
from dialac_jax.attacks import schedule
from dialac_jax.attacks.base import Attack, Best, Search, Target, finite, select
from dialac_jax.attacks.bounded import Ball
from dialac_jax.attacks.moves import Region, random_signs, with_patch
from dialac_jax.attacks.schedule import Schedule
from dialac_jax.errors import DialacError, check_choice
from dialac_jax.geometry.bounds import INTERVAL, boundable, worst_margin
from dialac_jax.geometry.quantities import allowed, margin, without

_DRAWS = 4  # Of a stochastic agent, at each step.
_MOMENTUM = 0.5
_SOFTNESS = 0.05  # Of the maximum over the actions that a rival must beat.


def worst_case(
    epsilon: Any = None, *, norm: str = "linf", aim: str = "any", uint8: bool = False
) -> Attack:
    """Finds a change of action wherever we can, also behind defences that hide their gradients.

    Args:
        epsilon: the budget. Under "linf" it may be an array with one for each entry, and for an
            image the default is 1/255.
        norm: "linf" or "l2".
        aim: "any" stops at the first change of action. "lowest" goes on to the reachable action
            with the lowest clean Q-value, which does more harm.
        uint8: whether to stay on whole grey levels, under "linf".
    """
    check_choice("norm", norm, ("linf", "l2"))
    check_choice("aim", aim, ("any", "lowest"))
    epsilon = Ball.checked(epsilon, uint8).epsilon
    if norm == "l2" and (uint8 or epsilon is None or jnp.ndim(epsilon)):
        raise DialacError('With norm="l2", give epsilon as one number, and no uint8.')
    return dataclasses.replace(_hunting(norm, aim == "lowest", uint8), epsilon=epsilon)


class _Hunt(NamedTuple):
    """One state's search.

    Attributes:
        q: the clean Q-values. A stochastic agent's are a mean over draws.
        memory: the sum of recent gradients, or without gradients the best point of that search.
        memory_score: that point's score.
    """

    obs: Array
    q: Array
    memory: Array
    memory_score: Array
    plan: Schedule
    is_certified: Array
    key: Array


@functools.cache
def _hunting(norm: str, seeks_harm: bool, uint8: bool) -> Attack:
    def region_of(agent: Agent, target: Target) -> Region:
        return Region(agent, target.obs, Ball(target.epsilon, uint8), norm)

    def init(key: Array, agent: Agent, target: Target) -> _Hunt:
        q = target.q
        if agent.stochastic:
            keys = jax.random.split(key, 4 * _DRAWS)
            q = jax.vmap(lambda key: agent.with_key(key)(target.obs))(keys).mean(0)
        proved = _is_certified(agent, target, region_of(agent, target).radius)
        nothing = jnp.zeros_like(target.obs), jnp.array(-jnp.inf, q.dtype)
        return _Hunt(target.obs, q, *nothing, schedule.opening(q), proved, key)

    def step(agent: Agent, target: Target, hunt: _Hunt, best: Best) -> Search:
        target = target._replace(q=hunt.q, action=jnp.argmax(hunt.q))
        region, plan = region_of(agent, target), hunt.plan
        key = jax.random.fold_in(hunt.key, plan.steps_in_all)
        seen = region.ball.rounded(agent, hunt.obs)
        gradient, draws = _mean_gradient(agent, target, plan.rival, seeks_harm, seen, key)
        scores = jax.vmap(functools.partial(_score, target, seeks_harm))(draws)
        best = best.offer(seen, scores.mean())

        gain = region.linear_gain(gradient) * target.scale
        leads = _leads(target, draws.mean(0), seeks_harm)
        taken = best.score * target.scale if seeks_harm else None
        plan = schedule.after_step(plan, target.q, leads, gain, taken)

        seed = jax.random.bits(key, (), jnp.uint32)
        heading = _MOMENTUM * hunt.memory + gradient
        kept = Best(hunt.memory, hunt.memory_score).offer(hunt.obs, scores.mean())
        patched = with_patch(kept.obs - target.obs, region.reach, plan.progress, key)
        at_random = target.obs + region.reach * random_signs(seed, seen.shape)
        start = select(plan.starts_at_random, at_random, select(plan.scouts, target.obs, best.obs))
        climbed = hunt.obs + plan.step_share * region.steepest(hunt.obs, heading)
        obs = select(plan.step == 0, start, select(plan.is_blind, target.obs + patched, climbed))
        hunt = hunt._replace(
            obs=region.project(obs),
            memory=jnp.where(plan.step == 0, 0, select(plan.is_blind, kept.obs, heading)),
            memory_score=jnp.where(plan.is_blind & (plan.step > 0), kept.score, -jnp.inf),
            plan=plan,
        )
        has_won = False if seeks_harm else scores.min() > 0
        is_lost = hunt.is_certified | jnp.isnan(target.q).any()
        return Search(hunt, best, plan.is_over | has_won | is_lost, (gain != 0) | hunt.is_certified)

    return Attack(init, step, scan_length=2, stops_early=True, norm=norm)


def _is_certified(agent: Agent, target: Target, radius: Any) -> Array:
    """By intervals, which cost two passes. An L2 ball lies inside the box of its radius."""
    try:
        boundable(agent)
    except DialacError:
        return jnp.array(False)
    return worst_margin(agent, target.obs, target.action, jnp.asarray(radius), INTERVAL) < 0


def _mean_gradient(
    agent: Agent, target: Target, rival: Array, seeks_harm: bool, obs: Array, key: Array
) -> tuple[Array, Array]:
    """The gradient of the rival's lead, and the values of each draw: one, if nothing is random."""

    def objective(obs: Array) -> tuple[Array, Array]:
        def values_of(key: Array) -> Array:
            return straight_through.preferences(agent.with_key(key), obs)

        if agent.stochastic:
            draws = jax.vmap(values_of)(jax.random.split(key, _DRAWS))
        else:
            draws = values_of(key)[None]
        values = draws.mean(0)
        weights = jax.lax.stop_gradient(_weights(target, values, rival, seeks_harm))
        return jnp.sum(weights * jnp.where(allowed(target.q), values, 0)) / target.scale, draws

    gradient, draws = jax.grad(objective, has_aux=True)(obs)
    return finite(gradient), draws


def _weights(target: Target, values: Array, rival: Array, seeks_harm: bool) -> Array:
    """The opening raises each action by what it would cost, so that a first flip is a bad one."""
    regret = jnp.where(allowed(target.q), target.q.max() - target.q, 0) / target.scale
    costly = jax.nn.softmax(jnp.where(regret > 0, regret / _SOFTNESS, -1 / _SOFTNESS))
    raised = jnp.where(rival == schedule.NO_RIVAL, costly, jnp.arange(len(values)) == rival)
    if not seeks_harm:
        return raised - (jnp.arange(len(values)) == target.action)
    others = without(values, jnp.argmax(raised))
    return raised - jax.nn.softmax(others / target.scale / _SOFTNESS)


def _leads(target: Target, values: Array, seeks_harm: bool) -> Array:
    """Of each action: over the greedy one, or where it is to be taken, over all the others."""
    if seeks_harm:
        return -jax.vmap(margin, (None, 0))(values, jnp.arange(len(values)))
    return values - values[target.action]


def _score(target: Target, seeks_harm: bool, values: Array) -> Array:
    """Negative until the action changes. For harm it is then the new action's regret."""
    surplus = target.surplus(values)
    regret = (target.q.max() - target.q[jnp.argmax(values)]) / target.scale
    return jnp.where(seeks_harm & (surplus > 0), regret, surplus)
