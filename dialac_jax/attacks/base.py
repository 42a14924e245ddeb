"""The shape of an iterative attack, and the parts that all of ours share."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from dialac_jax.agent.agent import Agent
from dialac_jax.devices import full_precision
from dialac_jax.errors import check_range
from dialac_jax.geometry.quantities import allowed, log_odds, margin, worst_action
from dialac_jax.perturbation import CompiledPerturbation, Perturbed, budget, judge


class Target(NamedTuple):
    """The state under attack: the clean observation, its Q-values and its greedy action.

    Attributes:
        scale: the unit that attacks measure Q-values in. See `Attack.temperature`.
        epsilon, confidence: the attack's, as arrays.
    """

    obs: Array
    q: Array
    action: Array
    scale: Any = 1.0
    epsilon: Any = None
    confidence: Any = 0.0

    @classmethod
    def at(cls, agent: Agent, obs: ArrayLike, temperature: float | None = None) -> "Target":
        clean = agent.admit(obs)
        q = agent(clean)
        spread = q.max() - q[worst_action(q)]
        scale = jnp.where(spread > 0, spread, 1) if temperature is None else temperature
        return cls(clean, q, jnp.argmax(q), jnp.asarray(scale, q.dtype))

    def log_odds(self, values: Array, action: Array | None = None) -> Array:
        """Against `action`, or the greedy one. Its gradient has the direction of ∇J."""
        return log_odds(values / self.scale, self.action if action is None else action)

    def surplus(self, values: Array, rival: Array | None = None) -> Array:
        """Positive where `rival`, or any other action, wins by more than the confidence.

        A flip by the last bit would come and go with the batch size or the device, so it must also
        survive rounding.
        """
        lead = margin(values, self.action) if rival is None else values[rival] - values[self.action]
        size = jnp.abs(self.q).max(where=allowed(self.q), initial=0)
        gap = jnp.minimum(-margin(self.q, self.action), 2 * size)
        rounding = 16 * jnp.finfo(self.q.dtype).eps * size + 1e-4 * gap
        return (lead - rounding) / self.scale - self.confidence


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
    """An attack's state between steps. `inner` is whatever else its next step needs.

    A step that does not say whether it `had_gradient` is taken to have had one.
    """

    inner: Any
    best: Best
    done: Array | bool = False
    had_gradient: Array | bool = True


def as_found(agent: Agent, target: Target, best: Array) -> Array:
    return best


def _nothing_more(agent: Agent, target: Target, search: Search) -> Best:
    return search.best


@dataclasses.dataclass(frozen=True, eq=False)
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
        temperature: the unit of Q-values in its objective. None is their spread in the clean
            state, which makes the attack indifferent to their scale.
        epsilon, confidence: its dose. They are its leaves as a pytree, so another dose compiles
            nothing anew, and steps read them from the `Target`.
        norm: that `epsilon` bounds.
    """

    init: Callable[[Array, Agent, Target], Any]
    step: Callable[[Agent, Target, Any, Best], Search]
    scan_length: int
    stops_early: bool = False
    last_look: Callable[[Agent, Target, Search], Best] = _nothing_more
    finish: Callable[[Agent, Target, Array], Array] = as_found
    temperature: float | None = None
    epsilon: Any = None
    confidence: Any = 0.0
    norm: str = "linf"

    __eq__, __hash__ = object.__eq__, object.__hash__

    def as_of_now(self, agent: Agent) -> Self:
        if self.epsilon is not None:  # Inside `jit` its value is hidden.
            budget("epsilon", self.epsilon, 0, agent.spec, self.norm)
        return super().as_of_now(agent)

    def apply(self, key: Array, agent: Agent, obs: ArrayLike) -> Perturbed:
        target, search = self.start(agent, key, obs)
        advance = functools.partial(self.advance, agent, target)
        if self.stops_early:
            search = lax.while_loop(lambda search: ~search.done, advance, search)
        else:
            search = advance(search)
            search = search._replace(best=self.last_look(agent, target, search))
        return self.conclude(agent, obs, key, search.best.obs, search.had_gradient)

    @full_precision
    def start(self, agent: Agent, key: Array, obs: ArrayLike) -> tuple[Target, Search]:
        target, no = self._target(agent, obs), jnp.array(False)
        return target, Search(self.init(key, agent, target), Best.none(target), no, no)

    @full_precision
    def advance(self, agent: Agent, target: Target, search: Search) -> Search:
        """Scans `scan_length` steps. Those after `done` leave the result as it is."""

        def step(old: Search, _: None) -> tuple[Search, None]:
            new = self.step(agent, target, old.inner, old.best)
            best = select(old.done, old.best, new.best) if self.stops_early else new.best
            had_gradient = old.had_gradient | (new.had_gradient & ~jnp.asarray(old.done))
            return Search(new.inner, best, old.done | new.done, had_gradient), None

        return lax.scan(step, search, length=self.scan_length)[0]

    @full_precision
    def conclude(
        self, agent: Agent, obs: ArrayLike, key: Array, best: Array, had_gradient: ArrayLike
    ) -> Perturbed:
        target = self._target(agent, obs)
        return judge(agent, key, target.obs, self.finish(agent, target, best), had_gradient)

    def _target(self, agent: Agent, obs: ArrayLike) -> Target:
        dose = jax.tree.map(lambda x: jnp.asarray(x, agent.dtype), (self.epsilon, self.confidence))
        target = Target.at(agent, obs, self.temperature)
        return target._replace(epsilon=dose[0], confidence=dose[1])


_DOSE = ["epsilon", "confidence"]
jax.tree_util.register_dataclass(
    Attack, _DOSE, [field.name for field in dataclasses.fields(Attack) if field.name not in _DOSE]
)


def checked_dose(name: str, value: Any) -> Any:
    """A number or an array of them, none negative. One under a JAX transformation passes unseen."""
    if value is None or isinstance(value, jax.core.Tracer):
        return value
    is_array = isinstance(value, list | tuple | np.ndarray | Array)
    for entry in np.unique(np.asarray(value)).tolist() if is_array else [value]:
        check_range(name, entry, 0)
    return np.asarray(value, np.float32) if is_array else float(value)


def checked_temperature(temperature: float | None) -> float | None:
    if temperature is not None:
        check_range("temperature", temperature, 1e-30)
    return temperature


def select[T](condition: Array | bool, if_true: T, if_false: T) -> T:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def objective_gradient(
    agent: Agent, objective: Callable[[Array], Array], obs: Array
) -> tuple[Array, Array]:
    """The gradient of `objective(Q-values)` at `obs`, and those values up to a shared term.

    An entry that is not finite, as a square root gives at a black pixel, becomes zero.
    """

    def evaluate(obs: Array) -> tuple[Array, Array]:
        values = agent.preferences(obs)
        return objective(values), values

    gradient, values = jax.grad(evaluate, has_aux=True)(obs)
    return finite(gradient), values


def finite(gradient: Array) -> Array:
    return jnp.where(jnp.isfinite(gradient), gradient, 0)


def unit(x: Array, norm: Array) -> Array:
    """`x / norm`, and zero where there is no direction."""
    return x / jnp.where(norm > 0, norm, 1)
