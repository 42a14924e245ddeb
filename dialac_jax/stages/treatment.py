"""A condition's perturbation as one agent meets it, in a form that a recipe can hold."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from dialac_jax.agent.agent import Agent
from dialac_jax.agent.program import digest
from dialac_jax.agent.tracing import trace
from dialac_jax.files import Json
from dialac_jax.keys import key_from_seed
from dialac_jax.perturbation import Perturbation, perturb
from dialac_jax.stages.conditions import Condition, Fitted


@dataclasses.dataclass(frozen=True)
class Treatment:
    """It leaves out the condition's name and timing, which do not change the perturbation.

    Attributes:
        content: what the name and the settings do not tell: a user's code, or a mask's values.
        clean_states: gives those that a `Fitted` perturbation is fitted on.
    """

    function: str
    settings: Json
    content: Any
    clean_states: Callable[[], np.ndarray] | None
    condition: Condition = dataclasses.field(compare=False)
    agent: Agent = dataclasses.field(compare=False)

    @functools.cached_property
    def perturbation(self) -> Perturbation:
        return self.condition.made_for(self.agent, self.clean_states)


def treatment_of(c: Condition, agent: Agent, clean_states: Callable[[], np.ndarray]) -> Treatment:
    if isinstance(c.perturbation, Fitted):
        return Treatment(c.function, c.settings, c.perturbation, clean_states, c, agent)
    content = _traced_digest(c.perturbation, agent) if c.is_users else None
    return Treatment(c.function, c.settings, content, None, c, agent)


def _traced_digest(perturbation: Perturbation, agent: Agent) -> str:
    """What it computes now, through whichever modules, closures and files it has read."""
    obs = jax.ShapeDtypeStruct(agent.spec.shape, agent.dtype)
    traced = trace(functools.partial(perturb, perturbation), agent, obs, key_from_seed(0))
    return digest(traced.program, traced.constants)
