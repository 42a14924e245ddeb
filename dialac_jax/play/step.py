"""Seeing and acting at one state, as pure functions that both loops share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from dialac_jax.agent.agent import Agent
from dialac_jax.devices import full_precision
from dialac_jax.errors import DialacError
from dialac_jax.geometry.quantities import probe, without, worst_action
from dialac_jax.keys import key_from_words
from dialac_jax.perturbation import Perturbation, acting
from dialac_jax.play.episode import BY_POLICY
from dialac_jax.play.threats import OnNewestFrame

Measure = Callable[[Agent, Array], Any]


class View(NamedTuple):
    """How some episodes of a wave see their game. Each function in it is `prepared` for `jit`.

    Attributes:
        rows: those episodes' places in the wave.
    """

    perturbation: Perturbation | OnNewestFrame | None
    background: Perturbation | None
    measure: Measure | None
    rows: np.ndarray

    @property
    def is_clean(self) -> bool:
        return self.perturbation is None and self.background is None


class Decision(NamedTuple):
    action: Any
    greedy: Any
    has_nan: Any
    measured: Any


@full_precision
def decide(
    measure: Measure | None,
    agent: Agent,
    obs: Array,
    key_words: Array,
    fixed_action: Array,
    rank: Array,
) -> Decision:
    measured: Any = None if measure is None else measure(agent, obs)
    # XLA does not always see that the probe's forward pass is the one needed here.
    if isinstance(measure, Partial) and measure.func is probe and not agent.stochastic:
        q = measured.q
    else:
        q = acting(agent, key_from_words(key_words))(agent.admit(obs))
    # `RANKS` has only these three, and a sort would cost more than a small network does.
    best, worst = jnp.argmax(q), worst_action(q)
    second = jnp.where(worst == best, best, jnp.argmax(without(q, best)))
    chosen = jnp.where(rank == 0, best, jnp.where(rank < 0, worst, second))
    action = jnp.where(fixed_action == BY_POLICY, chosen, fixed_action).astype(jnp.int32)
    return Decision(action, action == best, jnp.isnan(q).any(), measured)


def background_words(key_words: Any) -> Any:
    """A key that no step's perturbation has."""
    return ~key_words


def refuse_nan(has_nan: np.ndarray) -> None:
    if has_nan.any():
        raise DialacError(
            "The policy gave Q-values that are NaN, so it has no greedy action. Check its weights, "
            "and that any perturbation of an image returns it on the 0 to 1 scale."
        )
