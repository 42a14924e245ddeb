"""What attacks and shifts have in common: the call, the result, and who judges it."""

import abc
import dataclasses
import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from dialac_jax.agent.agent import Agent, AgentLike, agent_for
from dialac_jax.agent.pixels import from_uint8, to_uint8
from dialac_jax.agent.program import digest
from dialac_jax.agent.spec import ObsSpec
from dialac_jax.agent.tracing import is_ours, trace, with_current_constants
from dialac_jax.devices import full_precision
from dialac_jax.errors import DialacError
from dialac_jax.geometry.quantities import l2_norm
from dialac_jax.keys import key_from_seed, threefry


class Status(enum.IntEnum):
    """How a state fared. Only `HELD` is any sign of robustness."""

    HELD = 0
    FLIPPED = 1
    NO_GRADIENT = 2  # It held, but the attack never had a direction to go in.
    NOT_FINITE = 3  # The observation or the Q-values hold NaN, or the best of them is infinite.


class Perturbed(NamedTuple):
    """A perturbed observation. All else is measured on `obs` exactly as it stands here.

    Attributes:
        obs: what the agent sees, always as floats. An image is on the 0 to 1 scale.
        flipped: whether its greedy action differs from the one in the clean observation.
        l1, l2, linf: its distances from the clean observation.
        regret: what that action costs by the agent's own Q-values in the clean observation.
        status: a `Status`, as an integer.
    """

    obs: Array
    flipped: Array
    l1: Array
    l2: Array
    linf: Array
    regret: ArrayLike = 0.0
    status: ArrayLike = Status.HELD.value


def unperturbed(states: Any) -> Perturbed:
    """For a batch of floats, in NumPy or in JAX."""
    zeros = functools.partial(states.__array_namespace__().zeros, len(states))
    distances = {name: zeros(dtype=states.dtype) for name in ("l1", "l2", "linf", "regret")}
    return Perturbed(states, zeros(dtype=bool), **distances, status=zeros(dtype=np.int8))


# (key, policy, observation) -> Perturbed: every attack and every shift. A user's own may return
# the observation alone.
Perturbation = Callable[[Array, AgentLike, ArrayLike], Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class CompiledPerturbation(abc.ABC):
    """What an `Attack` and a `Shift` share: `jit` compiles each such object once.

    Attributes:
        wrapped: any functions of the user's that its own close over.
        stamp: the digest of what a user's code in it computes at present.
    """

    wrapped: tuple[Callable[..., Any], ...] = ()
    stamp: str = ""

    @abc.abstractmethod
    def apply(self, key: Array, agent: Agent, obs: ArrayLike) -> Perturbed: ...

    def __call__(self, key: Array, q_fn: AgentLike, obs: ArrayLike) -> Perturbed:
        agent = agent_for(q_fn, obs, bounded=True)
        return _apply(self.as_of_now(agent), threefry(key), agent, obs)

    def as_of_now(self, agent: Agent) -> Self:
        """Another object for `jit`, if anything that a user's code closes over has changed."""
        parts = filter(callable, (*vars(self).values(), *self.wrapped))
        if self.stamp or all(map(is_ours, parts)):
            return self
        traced = trace(self.apply, *_example_arguments(agent))
        return dataclasses.replace(self, stamp=digest(traced.program, traced.constants))


@jax.jit
@full_precision
def _apply(
    perturbation: CompiledPerturbation, key: Array, agent: Agent, obs: ArrayLike
) -> Perturbed:
    return perturbation.apply(key, agent, obs)


def prepared(perturbation: Perturbation, agent: Agent) -> Perturbation:
    """As a pytree for `jit`, with the present value of whatever a user's code closes over."""
    if isinstance(perturbation, CompiledPerturbation):
        return perturbation.as_of_now(agent)
    return with_current_constants(perturbation, *_example_arguments(agent))


def _example_arguments(agent: Agent) -> tuple[Any, ...]:
    obs = jax.ShapeDtypeStruct(agent.spec.shape, agent.dtype)
    return jax.eval_shape(key_from_seed, 0), agent, obs


def budget(
    name: str, value: Any, pixel_default: float, spec: ObsSpec, norm: str = "linf"
) -> ArrayLike:
    """Any other observation keeps its own units, so only pixels have a default budget."""
    if value is None:
        if not spec.is_pixels:
            raise DialacError(f"{name} has no default for {_kind(spec)}. Give it in its units.")
        return pixel_default
    if np.shape(value) not in ((), spec.shape):
        raise DialacError(
            f"{name} must be a number, or have the shape {spec.shape}, not {np.shape(value)}."
        )
    is_known = not isinstance(value, jax.core.Tracer)
    if is_known and spec.is_pixels and norm == "linf" and (most := np.asarray(value).max()) > 1:
        raise DialacError(
            f"{name} is {most:g}, but this image runs from 0 to 1. Did you mean {most:g}/255?"
        )
    return value


def on_grey_levels(agent: Agent, obs: Array) -> Array:
    if not agent.spec.is_pixels:
        raise DialacError(f"uint8=True rounds to grey levels, but this is {_kind(agent.spec)}.")
    return from_uint8(to_uint8(obs)).astype(obs.dtype)


def nearest_valid(agent: Agent, obs: Array, uint8: bool = False) -> Array:
    """The nearest observation within the agent's bounds, on whole grey levels if `uint8`."""
    obs = jnp.clip(obs, *agent.bounds)
    return on_grey_levels(agent, obs) if uint8 else obs


def acting(agent: Agent, key: Array) -> Agent:
    """The draw of a stochastic agent that acts at the step with this key. No attack has seen it."""
    return agent.with_key(jax.random.fold_in(key, 1)) if agent.stochastic else agent


def judge(
    agent: Agent, key: Array, clean: Array, seen: Array, had_gradient: ArrayLike = True
) -> Perturbed:
    """Asks the agent afresh, so that no attack reports its own success."""
    change, actor = jnp.abs(seen - clean), acting(agent, key)
    # Two roundings of one grey level can differ in the last bit, which is no perturbation.
    change = jnp.where(change <= jnp.finfo(change.dtype).eps * jnp.abs(clean), 0, change)
    # Admitted as a measurement would admit it, so that XLA makes one forward pass for both.
    q, q_seen = actor(clean), actor(agent.admit(seen))
    action, l1 = jnp.argmax(q_seen), change.sum()
    is_finite = jnp.isfinite(jnp.array([q.max(), q_seen.max(), l1])).all()
    flipped = is_finite & (action != jnp.argmax(q))
    status = jnp.select(
        [~is_finite, flipped, jnp.asarray(had_gradient)],
        [Status.NOT_FINITE.value, Status.FLIPPED.value, Status.HELD.value],
        Status.NO_GRADIENT.value,
    )
    regret = (q.max() - q[action]).astype(change.dtype)
    return Perturbed(seen, flipped, l1, l2_norm(change), change.max(), regret, jnp.int8(status))


def perturb(perturbation: Perturbation, agent: Agent, obs: Array, key: Array) -> Perturbed:
    """Applies any perturbation, and judges it with `agent`, whichever network it was aimed at."""
    if isinstance(perturbation, CompiledPerturbation):
        return perturbation(key, agent, obs)  # It ends in `judge`, with this very agent.
    clean = agent.admit(obs)
    result = perturbation(key, agent, clean)
    seen = result.obs if isinstance(result, Perturbed) else result
    if not isinstance(seen, Array) or seen.shape != agent.spec.shape:
        found = seen.shape if isinstance(seen, Array) else f"a {type(seen).__name__}"
        raise DialacError(
            f"A perturbation must return an observation of shape {agent.spec.shape}, not {found}."
        )
    had_gradient = (
        result.status != Status.NO_GRADIENT.value if isinstance(result, Perturbed) else True
    )
    return judge(agent, key, clean, agent.admit(seen), had_gradient)


def _kind(spec: ObsSpec) -> str:
    return "an image that is not from 0 to 1" if spec.is_image else "a vector observation"
