"""An attack by someone who has another agent's weights, and not the victim's."""

import functools

from jax import Array
from jax.typing import ArrayLike

from dialac_jax.agent.agent import Agent, AgentLike, agent_for, as_agent
from dialac_jax.keys import threefry
from dialac_jax.perturbation import Perturbation, Perturbed, perturb


def transfer(attack: Perturbation, source: AgentLike) -> Perturbation:
    """Makes `attack` against `source`, and judges the result with the agent that it is given."""
    return functools.partial(_transferred, attack, source)


def _transferred(
    attack: Perturbation, source: AgentLike, key: Array, q_fn: AgentLike, obs: ArrayLike
) -> Perturbed:
    victim = agent_for(q_fn, obs, bounded=True)

    def against_source(key: Array, victim: Agent, clean: Array) -> Perturbed:
        return attack(key, as_agent(source, victim.spec, victim.dtype), clean)

    return perturb(against_source, victim, obs, threefry(key))  # type: ignore[arg-type]
