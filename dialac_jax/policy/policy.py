"""A Q-network with its weights and what is known about it."""

import dataclasses
import functools
import hashlib
import json
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
from flax import struct, traverse_util
from jax import Array
from jax.typing import ArrayLike

from dialac_jax.agent.agent import (
    Q_VALUES,
    Agent,
    as_agent,
    call,
    declared,
    fingerprint,
    trace_agent,
)
from dialac_jax.agent.convolution import reading_agent
from dialac_jax.agent.layers import Activations
from dialac_jax.agent.preprocessing import ALWAYS_STORED, Preprocessing
from dialac_jax.agent.program import Program, digest
from dialac_jax.agent.spec import VECTOR, ObsSpec
from dialac_jax.devices import full_precision
from dialac_jax.files import Json
from dialac_jax.policy.graph import Graph
from dialac_jax.policy.network import Architecture, Params, QNetwork
from dialac_jax.policy.scaling import Scaling

Limits = tuple[tuple[float, ...], tuple[float, ...]]

_USUAL_LAYOUTS = {1: VECTOR, 2: "hw", 3: "chw"}  # What a policy file means where it names none.
_UNKNOWN_LAYOUT = "unknown"


def _static(default: Any = dataclasses.MISSING) -> Any:
    return struct.field(pytree_node=False, default=default)


class Policy(struct.PyTreeNode):
    """A function from one observation to Q-values, and a pytree whose leaves are its weights.

    Attributes:
        architecture: one of our family, or the graph of an ONNX model.
        game: EnvPool's name for the game, where known.
        limits: the lowest and highest value of each entry, or of all at once. None for pixels, and
            where they are unknown.
        history_json: `history` as text, because `jit` hashes the fields that are not weights.
        layout: of an observation that is neither a row of numbers nor an image with frames first.
        outputs: "q", or "logits" for an actor.
        scaling: of an observation, before the network reads it.
    """

    params: Params
    architecture: Architecture | Graph = _static()
    obs_shape: tuple[int, ...] = _static()
    actions: int = _static()
    game: str | None = _static(None)
    preprocessing: Preprocessing = _static(Preprocessing())
    limits: Limits | None = _static(None)
    name: str = _static("policy")
    history_json: str = _static("[]")
    layout: str | None = _static(None)
    outputs: str = _static(Q_VALUES)
    scaling: Scaling | None = _static(None)

    def __call__(self, obs: ArrayLike) -> Array:
        self.obs.check(obs)
        # Inside a traced agent, the entry has seen to the scale, and an attack may go anywhere.
        floats = jnp.asarray(obs) if reading_agent.value else self.obs.admit(obs)
        return _forward(self.network, self.params, floats)

    def activations(self, obs: ArrayLike) -> Activations:
        return as_agent(self).activations(self.obs.admit(obs))

    @property
    def obs(self) -> ObsSpec:
        return _spec(self.obs_shape, self.layout, self.limits)

    @property
    def network(self) -> QNetwork:
        return QNetwork(self.architecture, self.obs, self.actions, self.scaling)

    @property
    def bounds(self) -> tuple[ArrayLike, ArrayLike]:
        """The box that attacks keep an observation in."""
        return self.obs.bounds

    @property
    def history(self) -> list[Json]:
        """How it came to be, oldest first: an entry for its import and one for each training."""
        return json.loads(self.history_json)

    @property
    def weights(self) -> dict[str, Array]:
        """The parameters under flat names, such as "conv0/kernel"."""
        return traverse_util.flatten_dict(self.params, sep="/")

    def optional_facts(self) -> Json:
        """The fields that a file and a digest hold only where they are not at their default."""
        outputs = self.outputs if self.outputs != Q_VALUES else None
        facts = {"layout": self.layout, "outputs": outputs, "scaling": self.scaling}
        return msgspec.to_builtins({name: value for name, value in facts.items() if value})

    def digest(self) -> str:
        """Identifies the function and its preprocessing, whatever the name or history."""
        if type(self) is not Policy:
            agent = as_agent(self)
            return digest(agent.program, agent.params)
        design = self.architecture  # The weights' names and shapes tell the rest of it.
        optional = self.preprocessing.stored() | self.optional_facts()
        if isinstance(design, Graph):
            facts: Any = msgspec.to_builtins(design), self.obs_shape
        else:
            facts = design.gain, design.convolutions, design.support, self.obs_shape
            optional |= design.later_fields()
        # Saved monitors hold this digest, so a field at its default must leave it as it is.
        required = [optional.pop(name) for name in ALWAYS_STORED]
        parts = [facts, required, optional] if optional else [facts, required]
        sha = hashlib.sha256(json.dumps(parts).encode())
        for name, array in sorted(self.weights.items()):
            sha.update(name.encode() + np.asarray(array).tobytes())
        return sha.hexdigest()[:16]

    def __repr__(self) -> str:
        return (
            f"Policy({self.name!r}, game={self.game!r}, {self.obs_shape} -> {self.actions} actions)"
        )


def new_policy(
    key: Array,
    architecture: Architecture = Architecture(),
    obs_shape: tuple[int, ...] = (4, 84, 84),
    actions: int = 18,
    **about: Any,
) -> Policy:
    """An untrained policy. `about` sets the other fields of `Policy`."""
    outline = Policy({}, architecture, obs_shape, actions, **about)
    return outline.replace(params=outline.network.initial_params(key))


def fields_for(obs: ObsSpec) -> dict[str, Any]:
    """The `limits` and `layout` of a policy that sees such observations."""
    layout = obs.layout or _UNKNOWN_LAYOUT
    is_usual = layout == _USUAL_LAYOUTS.get(len(obs.shape))
    edges = [np.broadcast_to(e, obs.shape) if len(obs.shape) == 1 else e for e in obs.bounds]
    limits = tuple(tuple(np.ravel(edge).tolist()) for edge in edges)
    return {
        "limits": None if obs.is_image and obs.is_pixels else limits,
        "layout": None if is_usual else layout,
    }


@functools.lru_cache(maxsize=256)
def _spec(shape: tuple[int, ...], layout: str | None, limits: Limits | None) -> ObsSpec:
    layout = None if layout == _UNKNOWN_LAYOUT else layout or _USUAL_LAYOUTS.get(len(shape))
    return ObsSpec(shape, layout, *(limits or ()))


@functools.partial(jax.jit, static_argnums=0)
@full_precision
def _forward(network: QNetwork, params: Params, obs: Array) -> Array:
    return network.apply({"params": params}, obs)  # type: ignore[return-value]


class _Outline(NamedTuple):
    """A network's program. Each of `constants` is an array, or the index of one of the weights."""

    program: Program
    constants: list[Any]


def network_agent(network: QNetwork, params: Params) -> Agent:
    """Our own network is a pure function of its weights, so one trace serves for all of them."""
    leaves, tree = jax.tree.flatten(params)
    weights = [leaf if isinstance(leaf, Array) else jnp.asarray(leaf) for leaf in leaves]
    outline = _outline(network, tree, tuple((weight.shape, weight.dtype) for weight in weights))
    constants = (weights[c] if isinstance(c, int) else c for c in outline.constants)
    return Agent(outline.program, tuple(constants), obs=network.obs)


@declared.register
def _declared_by(policy: Policy) -> Agent:
    is_ours = type(policy) is Policy  # A subclass may compute anything.
    agent = (
        network_agent(policy.network, policy.params) if is_ours else Agent(call, policy, policy.obs)
    )
    return agent.replace(
        game=policy.game,
        preprocessing=policy.preprocessing,
        name=policy.name,
        outputs=policy.outputs,
    )


@functools.lru_cache(maxsize=64)
def _outline(network: QNetwork, tree: Any, types: tuple[Any, ...]) -> _Outline:
    weights = [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in types]
    agent = Agent(functools.partial(_forward, network), tree.unflatten(weights), obs=network.obs)
    traced = trace_agent(agent, np.float32)
    indices = {id(weight): index for index, weight in enumerate(weights)}
    return _Outline(traced.program, [indices.get(id(c), c) for c in traced.constants])


@fingerprint.register
def _fingerprint_of(policy: Policy, agent: Agent) -> str:
    return policy.digest()
