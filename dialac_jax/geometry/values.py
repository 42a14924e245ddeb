"""What the audit of robust training reads from a state's Q-values."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.typing import ArrayLike

from dialac_jax.qfunction import QFunction, as_input, compiled, full_precision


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
        """The first three, each over `total`."""
        return tuple(q / (self.total + (self.total == 0)) for q in self[:3])


@compiled
@full_precision
def ranked_values(q_fn: QFunction, obs: ArrayLike) -> Values:
    q = jnp.sort(q_fn(as_input(q_fn, obs)))
    return Values(q[-1], q[-2], q[0], jnp.abs(q).sum())
