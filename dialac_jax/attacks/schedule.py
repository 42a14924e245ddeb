"""Where `worst_case` spends its next gradient.

A rival's reach is the share of its gap to the greedy action that has been closed, so 1 is a flip.
After a short opening, each rival is scouted with one gradient at the clean state. Those that may
yet reach 1 get runs of growing length, and the hope that we allow them shrinks with each run. So
nearly all the work goes to the few states and rivals that are close calls.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from dialac_jax.attacks.base import select
from dialac_jax.geometry.quantities import allowed

NO_RIVAL = -1
_OPENING_STEPS, _BLIND_STEPS = 4, 200
# By the number of runs that a rival has had, of which the first is its scouting.
_STEPS = np.array([1, 6, 16, 40, 40, 0])
_HOPE = np.array([3.0, 2.5, 1.4, 1.12, 1.04, 0.0], np.float32)
_LONGEST_STEP, _SHORTEST_STEP = 2.0, 0.1  # As shares of ε, at the ends of a run.
_STEPS_FOR_MORE_HARM = 24  # Once the action has changed, a state stops at this many.
_MISLEADING = 4.0  # A gradient that promises this many times what it gives.


class Schedule(NamedTuple):
    """The run that is under way, and what is known of each action.

    Attributes:
        step, length: within this run. At step 0 it has yet to look at its starting point.
        is_blind: whether it is the last run, which does without gradients.
        reach: the best seen so far.
        predicted: the reach that the gradient at the clean state promised.
        largest_gain: that any gradient promised, in units of Q.
    """

    rival: Array
    step: Array
    length: Array
    is_blind: Array
    is_over: Array
    steps_in_all: Array
    runs: Array
    reach: Array
    predicted: Array
    largest_gain: Array

    @property
    def progress(self) -> Array:
        return (self.step - 1) / jnp.maximum(self.length - 2, 1)

    @property
    def step_share(self) -> Array:
        return _LONGEST_STEP * (_SHORTEST_STEP / _LONGEST_STEP) ** self.progress

    @property
    def scouts(self) -> Array:
        return self.length == _STEPS[0]

    @property
    def starts_at_random(self) -> Array:
        """A rival's runs start in turn at a random corner, and at the best point so far."""
        return self.is_blind | (self.runs[self.rival] % 2 == 1)


def opening(q: Array) -> Schedule:
    zero, no, nothing = jnp.int32(0), jnp.array(False), jnp.zeros_like(q)
    return Schedule(
        rival=jnp.int32(NO_RIVAL),
        step=zero,
        length=jnp.int32(_OPENING_STEPS),
        is_blind=no,
        is_over=no,
        steps_in_all=zero,
        runs=jnp.zeros(len(q), jnp.int32),
        reach=nothing,
        predicted=nothing,
        largest_gain=nothing[0],
    )


def after_step(
    plan: Schedule, q: Array, leads: Array, gain: Array, taken: Array | None
) -> Schedule:
    """Takes in one look at the agent, and starts the next run if this one has ended.

    Args:
        q: the clean Q-values.
        leads: how far each action leads at the point that was looked at.
        gain: what the gradient there promises.
        taken: where harm is sought, the regret of the worst action reached, or less than 0.
    """
    is_rival = allowed(q) & (jnp.arange(len(q)) != jnp.argmax(q))
    gaps = jnp.maximum(q.max() - q, jnp.finfo(q.dtype).tiny)
    is_aimed_at = jnp.arange(len(q)) == plan.rival
    plan = plan._replace(
        step=plan.step + 1,
        steps_in_all=plan.steps_in_all + 1,
        reach=jnp.fmax(plan.reach, jnp.where(is_rival, 1 + leads / gaps, 0)),
        predicted=jnp.where(is_aimed_at & plan.scouts, gain / gaps, plan.predicted),
        largest_gain=jnp.fmax(plan.largest_gain, gain),
    )
    has_flipped = jnp.array(False) if taken is None else taken >= 0
    if taken is not None:
        is_rival &= gaps > taken * (1 + 1e-5)
    ended = plan._replace(runs=plan.runs + is_aimed_at)
    worth = jnp.ones_like(q) if taken is None else gaps - jnp.maximum(taken, 0)
    plan = select(
        plan.step < plan.length, plan, _next_run(ended, is_rival, gaps, worth, has_flipped)
    )
    has_enough = has_flipped & (plan.steps_in_all >= _STEPS_FOR_MORE_HARM)
    return plan._replace(is_over=plan.is_over | has_enough | ~is_rival.any())


def _next_run(
    plan: Schedule, is_rival: Array, gaps: Array, worth: Array, has_flipped: Array
) -> Schedule:
    guess = jnp.select([plan.runs == 0, plan.runs == 1], [plan.largest_gain / gaps, plan.predicted])
    expected = jnp.where(is_rival, jnp.maximum(guess, plan.reach), -1)
    # The likeliest rival always gets a run from a random corner, where other units may fire.
    is_likeliest = jnp.arange(len(gaps)) == jnp.lexsort((gaps, -expected))[0]
    is_open = (expected * jnp.asarray(_HOPE)[plan.runs] >= 1) | (is_likeliest & (plan.runs < 2))
    priority = worth / worth.max(where=is_rival, initial=0) * jnp.minimum(expected, 1) ** 4
    tie_break = 1e-3 * jnp.minimum(expected, 10)
    rival = jnp.argmax(jnp.where(is_open, priority + tie_break, -jnp.inf))

    promised = plan.predicted.max()
    misleads = (promised >= 1) & (promised > _MISLEADING * plan.reach.max())
    goes_blind = ~is_open.any() & ~has_flipped & ((plan.largest_gain == 0) | misleads)
    return plan._replace(
        rival=rival.astype(jnp.int32),
        step=jnp.int32(0),
        length=jnp.where(
            goes_blind, _BLIND_STEPS, jnp.asarray(_STEPS, jnp.int32)[plan.runs[rival]]
        ),
        is_blind=goes_blind,
        is_over=plan.is_blind | ~(is_open.any() | goes_blind),
    )
