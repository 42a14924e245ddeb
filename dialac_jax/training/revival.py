"""Restarts dense units that have stopped firing, after ReDo (Sokar et al., 2023).

Where rewards are rare, the quickest way to a small loss is to say nothing. The ReLUs of the last
shared layer then switch off one by one, and a unit that is off gets no gradient to bring it back.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from dialac_jax.errors import DialacError
from dialac_jax.policy.graph import Graph
from dialac_jax.policy.network import Architecture, Layer, Params, QNetwork
from dialac_jax.policy.policy import network_agent

DORMANT_SHARE = 0.01  # A unit that fires in fewer of the states is restarted.


def check_revivable(design: Architecture | Graph) -> None:
    if (
        isinstance(design, Graph)
        or design.later_fields()
        or not design.shared
        or len(design.convolutions) + len(design.shared) < 2
    ):
        raise DialacError(
            "train.revival_period_steps needs plain ReLU layers, with one in network.shared that "
            "follows another. Set it to 0 for this network."
        )


@functools.partial(jax.jit, static_argnums=0)
def revived(network: QNetwork, params: Params, states: Array, key: Array) -> Params:
    """Draws each dormant unit anew, to fire in half of `states`. Nothing reads it at first."""
    design = network.architecture
    assert isinstance(design, Architecture)
    name, depth = f"shared{len(design.shared) - 1}", len(design.convolutions) + len(design.shared)
    hidden = jax.vmap(network_agent(network, params).activations)(states).hidden
    inputs, outputs = (x.reshape(len(states), -1) for x in hidden[depth - 2 : depth])
    dormant = (outputs > 0).mean(0) < DORMANT_SHARE
    kernel = Layer(len(dormant)).init(key, inputs[0])["params"]["kernel"]
    fresh = {"kernel": kernel, "bias": -jnp.median(inputs @ kernel, axis=0)}
    changed = {name: jax.tree.map(functools.partial(_where, dormant), fresh, params[name])}
    for stream in ("advantage", "value"):
        if reader := next((n for n in (f"{stream}0", f"{stream}_out") if n in params), None):
            muted = jnp.where(dormant[:, None], 0, params[reader]["kernel"])
            changed[reader] = {**params[reader], "kernel": muted}
    return {**params, **changed}


def _where(units: Array, new: Array, old: Array) -> Array:
    return jnp.where(jnp.broadcast_to(units, new.shape), new, old)
