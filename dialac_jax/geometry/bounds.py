"""Bounds on Q over all observations within ε of one, in every entry, and the certificate they give.

They are read from the function that is really called. "interval" pushes a box through it (Gowal et
al., 2018). "crown_ibp" then walks back from the output, with each activation held between two lines
over its box (Zhang et al., 2020). That is mostly tighter, at a backward pass for each action.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from dialac_jax.agent.agent import Agent, AgentLike, agent_for, as_agent
from dialac_jax.agent.layers import layers_of
from dialac_jax.agent.program import is_jax_function
from dialac_jax.agent.tracing import Traced, trace
from dialac_jax.devices import full_precision
from dialac_jax.errors import DialacError, check_choice, check_range
from dialac_jax.geometry.boxes import Box, check_boundable, propagate
from dialac_jax.geometry.quantities import allowed, without
from dialac_jax.geometry.relaxation import upper_bounds

INTERVAL, CROWN_IBP = METHODS = "interval", "crown_ibp"


def q_bounds(q_fn: AgentLike, obs: ArrayLike, epsilon: ArrayLike, method: str = CROWN_IBP) -> Box:
    """The least and the most that each Q-value can be within ε of `obs`."""
    return _q_bounds(_checked(q_fn, obs, epsilon, method), obs, epsilon, method)


def worst_margin(
    q_fn: AgentLike, obs: ArrayLike, action: ArrayLike, epsilon: ArrayLike, method: str = CROWN_IBP
) -> Array:
    """An upper bound on how far another action can lead `action` within ε of `obs`."""
    agent = _checked(q_fn, obs, epsilon, method)
    if not isinstance(action, jax.Array):
        check_range("action", action, 0, agent.actions - 1, whole=True)
    return _worst_margin(agent, obs, action, epsilon, method)


def certified(q_fn: AgentLike, obs: ArrayLike, epsilon: ArrayLike) -> Array:
    """Whether either method proves that nothing within ε changes the greedy action."""
    return _certified(_checked(q_fn, obs, epsilon, CROWN_IBP), obs, epsilon)


def greedy_worst_case(q_fn: AgentLike, epsilon: float) -> Agent:
    """An agent that takes the lowest-valued action which interval bounds cannot rule out.

    Its score is the greedy worst-case reward of Oikarinen et al. (2021).
    """
    check_range("epsilon", epsilon, 0)
    agent = as_agent(q_fn)
    boundable(agent)
    return agent.replace(apply=_possible_losses, params=(agent, jnp.asarray(epsilon, agent.dtype)))


def _possible_losses(params: tuple[Agent, Array], obs: Array) -> Array:
    agent, epsilon = params
    q, rows = agent(obs), jnp.eye(agent.actions, dtype=agent.dtype)
    best = jnp.argmax(q)
    sums = jnp.concatenate([rows, -rows, rows - rows[best, None]])
    upper, below, leads = jnp.split(_upper(agent, obs, epsilon, sums, INTERVAL, False), 3)
    is_ruled_out = (upper < -below.min()) | (leads < 0) | ~allowed(q)
    return jnp.where(is_ruled_out & (jnp.arange(len(q)) != best), -jnp.inf, -q)


def boundable(agent: Agent) -> Traced:
    """Its program without custom derivatives, which change no value. Refuses what has no bounds."""
    if agent.stochastic:
        raise DialacError("Cannot bound a stochastic agent: a proof would hold for one draw only.")

    example = jax.ShapeDtypeStruct(agent.spec.shape, agent.dtype)
    # The insides of softplus hide that it rises.
    keep = functools.partial(is_jax_function, name="logaddexp")
    traced = trace(Partial(agent.program, agent.params), example, keep=keep)
    check_boundable(traced.program)
    return traced


def _checked(q_fn: AgentLike, obs: ArrayLike, epsilon: ArrayLike, method: str) -> Agent:
    check_choice("method", method, METHODS)
    if not isinstance(epsilon, jax.Array):
        check_range("epsilon", epsilon, 0)
    return agent_for(q_fn, obs, bounded=True)


@functools.partial(jax.jit, static_argnames="method")
def _q_bounds(agent: Agent, obs: ArrayLike, epsilon: ArrayLike, method: str) -> Box:
    rows = jnp.eye(agent.actions, dtype=agent.dtype)
    highest = _upper(agent, obs, epsilon, jnp.concatenate([-rows, rows]), method, shared_terms=True)
    below, above = jnp.split(highest, 2)
    return Box(-below, above)


@functools.partial(jax.jit, static_argnames="method")
def _worst_margin(
    agent: Agent, obs: ArrayLike, action: Array, epsilon: ArrayLike, method: str
) -> Array:
    rows = jnp.eye(agent.actions, dtype=agent.dtype)
    # Bounding each difference as one sum is tighter than subtracting two bounds.
    leads = _upper(agent, obs, epsilon, rows - rows[action, None], method, shared_terms=False)
    return without(leads, action).max()


@jax.jit
def _certified(agent: Agent, obs: ArrayLike, epsilon: ArrayLike) -> Array:
    action = jnp.argmax(agent(obs))
    return jnp.stack([_worst_margin(agent, obs, action, epsilon, m) for m in METHODS]).min() < 0


@full_precision
def _upper(
    agent: Agent, obs: ArrayLike, epsilon: ArrayLike, rows: Array, method: str, shared_terms: bool
) -> Array:
    """Upper bounds on weighted sums of Q. A difference can do without the terms that all share."""
    traced, x = boundable(agent), agent.admit(obs)
    program = traced.program
    low, high = agent.bounds
    # A negative radius would turn the box inside out, and prove anything.
    radius = jnp.where(jnp.asarray(epsilon) >= 0, epsilon, jnp.nan).astype(x.dtype)
    # An observation can lie outside its task's stated limits, and is still in its own ball.
    ball = Box(jnp.clip(low, x - radius, x), jnp.clip(high, x, x + radius))
    fixed, boxes = propagate(program, traced.constants, ball)
    output = program.outputs[0] if shared_terms else layers_of(program).preferences
    return upper_bounds(program, fixed, boxes, output, rows, relax=method == CROWN_IBP)
