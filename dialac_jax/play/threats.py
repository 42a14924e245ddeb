"""Attackers who cannot touch everything: only the newest frame, or only a few steps."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from dialac_jax.agent.agent import Agent, as_agent
from dialac_jax.agent.tracing import Traced, trace
from dialac_jax.attacks.base import Attack
from dialac_jax.devices import full_precision
from dialac_jax.errors import DialacError
from dialac_jax.geometry.quantities import margin
from dialac_jax.keys import key_from_seed, key_from_words
from dialac_jax.perturbation import Perturbation, Perturbed, Status, judge, perturb

WHOLE, NEWEST_FRAME, LARGEST_GAP = THREATS = "whole", "newest_frame", "largest_gap"
NO_STACK = (
    f'threat="{NEWEST_FRAME}" needs a stack of frames along the first axis, with the newest last, '
    "in EnvPool or Gymnasium."
)
_REMEMBERED_GAPS = 1000


class OnNewestFrame(struct.PyTreeNode):
    """A perturbation, prepared for `jit`, that finds the older frames as it left them."""

    traced: Traced

    @classmethod
    def prepared(cls, perturbation: Perturbation, agent: Agent) -> "OnNewestFrame":
        stack = jax.ShapeDtypeStruct(agent.spec.shape, agent.dtype)
        examples = jax.eval_shape(key_from_seed, 0), agent, stack, stack
        return cls(trace(functools.partial(_perturb_newest, perturbation), *examples))

    def __call__(self, agent: Agent, key_words: Array, clean: Array, held: Array) -> Perturbed:
        return self.traced(key_from_words(key_words), agent, clean, held)


def pushed(stacks: np.ndarray, newer: np.ndarray) -> np.ndarray:
    """Each stack with its oldest frame dropped, and the newest of `newer` added."""
    return np.concatenate([stacks[:, 1:], newer[:, -1:]], axis=1)


def check_stacked(before: np.ndarray, after: np.ndarray) -> None:
    """A user's environment does not say whether it stacks frames, but one step shows it."""
    if before.ndim < 3 or not np.array_equal(before[:, 1:], after[:, :-1]):
        raise DialacError(NO_STACK)


@full_precision
def _perturb_newest(
    perturbation: Perturbation, key: Array, agent: Agent, clean: Array, held: Array
) -> Perturbed:
    def with_newest(stack: Array) -> Array:
        return jnp.concatenate([held[:-1], stack[-1:]])

    def through_newest(agent: Agent, stack: Array, *draw: Array) -> Array:
        return (agent.with_key(*draw) if draw else agent)(with_newest(stack))

    narrowed = as_agent(agent.replace(apply=through_newest, params=agent), dtype=agent.dtype)
    found = perturb(perturbation, narrowed, held, key)
    had_gradient = found.status != Status.NO_GRADIENT.value
    result = judge(agent, key, clean, with_newest(found.obs), had_gradient)
    if not isinstance(perturbation, Attack):
        return result
    # The older frames may have changed the action already, and an attack would change it back.
    idle = judge(agent, key, clean, held, had_gradient)
    return jax.tree.map(
        functools.partial(jnp.where, jnp.greater(idle.regret, result.regret)), idle, result
    )


class Timing(NamedTuple):
    """What the attacker of one episode remembers, or of several along a first axis.

    Attributes:
        share: of the steps that it may take. NaN for an episode under another threat.
        open_steps: those so far since its start, of which it has `spent` some.
    """

    share: Any
    gaps: Any
    steps: Any
    open_steps: Any
    spent: Any

    @classmethod
    def start(cls, shares: np.ndarray) -> "Timing | None":
        if np.isnan(shares).all():
            return None
        gaps = np.full((len(shares), _REMEMBERED_GAPS), -np.inf, np.float32)
        return cls(shares.astype(np.float32), gaps, *np.zeros((3, len(shares)), np.int32))


@full_precision
def timed(agent: Agent, obs: Array, timing: Timing, is_open: Array) -> tuple[Timing, Array]:
    """Strikes where the action gap is among the largest `share` so far, and the budget allows."""
    q = agent(obs)
    gap = -margin(q, jnp.argmax(q)).astype(jnp.float32)
    gaps = timing.gaps.at[timing.steps % _REMEMBERED_GAPS].set(gap)
    steps, open_steps = timing.steps + 1, timing.open_steps + is_open
    is_large = jnp.sum(gaps > gap) < timing.share * jnp.minimum(steps, _REMEMBERED_GAPS)
    can_afford = timing.spent + 1 <= timing.share * open_steps
    strikes = is_open & (jnp.isnan(timing.share) | (is_large & can_afford))
    return Timing(timing.share, gaps, steps, open_steps, timing.spent + strikes), strikes
