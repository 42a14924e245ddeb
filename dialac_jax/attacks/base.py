"""The shape of an iterative attack, and the parts that all of ours share."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from dialac_jax.agent.agent import Agent
from dialac_jax.devices import full_precision
from dialac_jax.geometry.quantities import margin
from dialac_jax.perturbation import CompiledPerturbation, Perturbed, judge

T = TypeVar("T")


class Target(NamedTuple):
    """The state under attack: the clean observation, its Q-values and its greedy action."""

    obs: Array
    q: Array
    action: Array

    @classmethod
    def at(cls, agent: Agent, obs: ArrayLike) -> "Target":
        clean = agent.admit(obs)
        q = agent(clean)
        return cls(clean, q, jnp.argmax(q))

    def surplus(self, values: Array, rival: Array | None = None) -> Array:
        """Positive where `rival`, or any other action, wins by enough to survive rounding.

        A flip by the last bit would come and go with the batch size or the device.
        """
        lead = margin(values, self.action) if rival is None else values[rival] - values[self.action]
        rounding = 16 * jnp.finfo(self.q.dtype).eps * jnp.abs(self.q).max()
        return lead + 1e-4 * margin(self.q, self.action) - rounding


class Best(NamedTuple):
    """The best observation so far, and the score that was measured at that very point."""

    obs: Array
    score: Array

    @classmethod
    def none(cls, target: Target) -> "Best":
        """Nothing found yet: the fallback is the clean observation."""
        return cls(target.obs, jnp.array(-jnp.inf, target.obs.dtype))

    def offer(self, obs: Array, score: Array) -> "Best":
        """Keeps the higher score. NaN never wins."""
        return select(score > self.score, Best(obs, score.astype(self.score.dtype)), self)


class Search(NamedTuple):
    """An attack's state between steps. `inner` is whatever else its next step needs."""

    inner: Any
    best: Best
    done: Array | bool = False


def as_found(agent: Agent, target: Target, best: Array) -> Array:
    return best


def _nothing_more(agent: Agent, target: Target, search: Search) -> Best:
    return search.best


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Attack(CompiledPerturbation):
    """An init/step/done triple, and a pure function `(key, policy, obs) -> Perturbed`.

    Attributes:
        init: gives the first `inner` state.
        step: takes one iteration. An attack that `stops_early` sets `done` when it has converged
            or has no iterations left.
        scan_length: the steps of a fixed-length attack, or those between two looks at `done`.
        stops_early: whether some states need fewer steps than others.
        last_look: lets a fixed-length attack score the point that its last step reached.
        finish: turns the best point into what the agent sees.
    """

    init: Callable[[Array, Agent, Target], Any]
    step: Callable[[Agent, Target, Any, Best], Search]
    scan_length: int
    stops_early: bool = False
    last_look: Callable[[Agent, Target, Search], Best] = _nothing_more
    finish: Callable[[Agent, Target, Array], Array] = as_found

    def apply(self, key: Array, agent: Agent, obs: ArrayLike) -> Perturbed:
        target, search = self.start(agent, key, obs)
        advance = functools.partial(self.advance, agent, target)
        if self.stops_early:
            best = lax.while_loop(lambda search: ~search.done, advance, search).best
        else:
            best = self.last_look(agent, target, advance(search))
        return self.conclude(agent, obs, key, best.obs)

    @full_precision
    def start(self, agent: Agent, key: Array, obs: ArrayLike) -> tuple[Target, Search]:
        target = Target.at(agent, obs)
        return target, Search(self.init(key, agent, target), Best.none(target), jnp.array(False))

    @full_precision
    def advance(self, agent: Agent, target: Target, search: Search) -> Search:
        """Scans `scan_length` steps. Those after `done` leave the result as it is."""

        def step(old: Search, _: None) -> tuple[Search, None]:
            new = self.step(agent, target, old.inner, old.best)
            best = select(old.done, old.best, new.best) if self.stops_early else new.best
            return Search(new.inner, best, old.done | new.done), None

        return lax.scan(step, search, length=self.scan_length)[0]

    @full_precision
    def conclude(self, agent: Agent, obs: ArrayLike, key: Array, best: Array) -> Perturbed:
        target = Target.at(agent, obs)
        return judge(agent, key, target.obs, self.finish(agent, target, best))


def select(condition: Array | bool, if_true: T, if_false: T) -> T:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def objective_gradient(
    agent: Agent, objective: Callable[[Array], Array], obs: Array
) -> tuple[Array, Array]:
    """The gradient of `objective(Q-values)` at `obs`, and those values up to a shared term."""

    def evaluate(obs: Array) -> tuple[Array, Array]:
        values = agent.preferences(obs)
        return objective(values), values

    return jax.grad(evaluate, has_aux=True)(obs)


def unit(x: Array, norm: Array) -> Array:
    """`x / norm`, and zero where there is no direction."""
    return x / jnp.where(norm > 0, norm, 1)
