"""What the audit of robust training reads from a state's Q-values."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from dialac_jax.agent.agent import Agent, compiled
from dialac_jax.geometry.quantities import allowed, worst_action


class Values(NamedTuple):
    """Q of the best, the second-best and the worst action, and the sum of |Q| over all.

    Each is an array: JAX's at one state, or NumPy's along a trace.
    """

    best: Any
    second: Any
    worst: Any
    total: Any

    @property
    def action_gap(self) -> Any:
        return self.best - self.second

    @property
    def normalised(self) -> tuple[Any, ...]:
        """The best, the second and the worst, each over `total`."""
        return tuple(
            q / (self.total + (self.total == 0)) for q in (self.best, self.second, self.worst)
        )


@compiled
def ranked_values(agent: Agent, obs: Array) -> Values:
    q = jnp.sort(agent(obs))
    worst = q[worst_action(q)]
    return Values(q[-1], jnp.maximum(q[-2], worst), worst, jnp.abs(q).sum(where=allowed(q)))
