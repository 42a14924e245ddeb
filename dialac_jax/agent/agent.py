"""The `Agent`, and how anything that a user passes becomes one."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from dialac_jax.agent import convolution
from dialac_jax.agent.layers import Activations, layers_of, read_activations
from dialac_jax.agent.preprocessing import Preprocessing
from dialac_jax.agent.program import Program, Values, digest
from dialac_jax.agent.spec import ObsSpec, shape_of
from dialac_jax.agent.tracing import Traced, trace
from dialac_jax.devices import full_precision
from dialac_jax.errors import DialacError, check_choice
from dialac_jax.keys import key_from_seed, threefry

# An `Agent`, a `Policy`, a Flax NNX or Equinox module, or a function of one observation.
AgentLike = Callable[..., Any]

Q_VALUES, LOGITS = "q", "logits"


def _static(default: Any = dataclasses.MISSING) -> Any:
    return struct.field(pytree_node=False, default=default)


class Agent(struct.PyTreeNode):
    """A function, its weights and what it sees. It is a pytree whose leaves are the weights.

        agent = Agent(network.apply, params, obs=ObsSpec((10, 10, 4), "hwc"))

    Each public function traces what it is given, and works on an `Agent` whose `apply` is the
    resulting `Program`. That is also what your own attacks and measures receive.

    Attributes:
        apply: `apply(params, obs)` gives a value for each action, from one observation as floats.
        obs: by default the environment's, or else read from the array at hand.
        outputs: "q", or "logits" for an actor. Its logits then stand in for Q-values.
        stochastic: whether it is `apply(params, obs, key)`. Play draws a new key at each step.
        game: the environment to play where none is named.
        preprocessing: how it sees an Atari game.
        key: the draw of a stochastic agent that attacks and measurements see.
    """

    apply: Callable[..., Any] = _static()
    params: Any = None
    obs: ObsSpec | None = _static(None)
    outputs: str = _static(Q_VALUES)
    stochastic: bool = _static(False)
    game: str | None = _static(None)
    preprocessing: Preprocessing = _static(Preprocessing())
    name: str = _static("agent")
    key: Array | None = None

    def __call__(self, obs: ArrayLike) -> Array:
        if not isinstance(self.apply, Program):
            return _q_values(self, obs)
        return jnp.asarray(self.run(obs)[self.program.outputs[0]])

    def activations(self, obs: ArrayLike) -> Activations:
        agent = self if isinstance(self.apply, Program) else agent_for(self, obs)
        return read_activations(agent.program, agent.run(obs))

    def preferences(self, obs: ArrayLike) -> Array:
        """The Q-values up to a term that all actions share. See `Activations`."""
        return self.activations(obs).preferences

    def with_key(self, key: Array) -> "Agent":
        """Another draw of a stochastic agent. Any other agent stays as it is."""
        return self.replace(key=threefry(key)) if self.stochastic else self

    def floats(self, obs: ArrayLike) -> Array:
        """An observation as `apply` takes it: uint8 pixels become floats from 0 to 1."""
        return self.spec.floats(jnp.asarray(obs), self.dtype)

    def admit(self, obs: ArrayLike) -> Array:
        """`floats` for an observation that comes from outside, and so may be on the wrong scale."""
        return self.spec.admit(obs, self.dtype)

    def run(self, obs: ArrayLike) -> Values:
        """Every value that the program computes."""
        if shape_of(obs) != self.spec.shape:
            self.spec.check(obs)
        inputs = (self.floats(obs), self.key) if self.stochastic else (self.floats(obs),)
        return self.program.run(self.params, inputs, convolution.RULES)

    @property
    def spec(self) -> ObsSpec:
        if self.obs is None:
            raise DialacError("This agent does not say what it sees. Give it obs=dx.ObsSpec(...).")
        return self.obs

    @property
    def bounds(self) -> tuple[ArrayLike, ArrayLike]:
        return self.spec.bounds

    @property
    def program(self) -> Program:
        return self.apply if isinstance(self.apply, Program) else as_agent(self).program

    @property
    def dtype(self) -> DTypeLike:
        return self.program.types[self.program.inputs[0]].dtype

    @property
    def actions(self) -> int:
        return self.program.types[self.program.outputs[0]].shape[0]

    @property
    def has_hidden_layers(self) -> bool:
        return bool(layers_of(self.program).hidden)

    def __repr__(self) -> str:
        return f"Agent({self.name!r}, obs={self.obs})"


@functools.singledispatch
def declared(source: Any) -> Agent:
    """What `source` says of itself, as an `Agent`. `Policy` registers a rule of its own."""
    if isinstance(source, Agent):
        return source
    if not callable(source):
        raise DialacError(
            f"A policy must be a function of one observation, not a {type(source).__name__}. "
            "Use dx.Agent(apply, params), or dx.load_policy for a name or a file."
        )
    name = getattr(source, "__name__", type(source).__name__).strip("<>")
    return Agent(call, source, name=name)


def call(function: Callable[[Array], Array], obs: Array) -> Array:
    """The `apply` of an agent whose `params` are a function that holds its own weights."""
    return function(obs)


def as_agent(
    source: AgentLike, spec: ObsSpec | None = None, dtype: DTypeLike = np.float32
) -> Agent:
    """Traces `source` as it is now. `spec` serves where it does not say what it sees."""
    agent = declared(source)
    if isinstance(agent.apply, Program):
        return agent
    check_choice("outputs", agent.outputs, (Q_VALUES, LOGITS))
    if not isinstance(agent.obs, ObsSpec | None):
        raise DialacError(f"An agent's obs must be a dx.ObsSpec, not {agent.obs!r}.")
    if agent.obs is None and spec:
        if (bounds := getattr(source, "bounds", None) if agent.apply is call else None) is not None:
            spec = dataclasses.replace(spec, low=bounds[0], high=bounds[1], assumed=False)
        agent = agent.replace(obs=spec)
    if agent.stochastic:
        agent = agent.with_key(key_from_seed(0) if agent.key is None else agent.key)
    traced = trace_agent(agent, dtype)
    return agent.replace(apply=traced.program, params=tuple(map(jnp.asarray, traced.constants)))


def agent_for(
    source: AgentLike, obs: Any, *, batched: bool = False, bounded: bool = False
) -> Agent:
    """`as_agent` for work on an observation, or on a batch of them, which it checks.

    Args:
        bounded: whether the work relies on the bounds, so that even assumed ones must hold.
    """
    agent = declared(source)
    if not isinstance(agent.apply, Program):
        shape = shape_of(obs)[1:] if batched else shape_of(obs)
        is_double = jax.dtypes.canonicalize_dtype(getattr(obs, "dtype", float)) == np.float64
        agent = as_agent(source, ObsSpec.of_array(shape), np.float64 if is_double else np.float32)
    agent = with_firm_bounds(agent) if bounded else agent
    agent.spec.check(obs, batched=batched)
    return agent


def with_firm_bounds(agent: Agent) -> Agent:
    if not agent.spec.assumed:
        return agent
    return agent.replace(obs=dataclasses.replace(agent.spec, assumed=False))


def trace_agent(agent: Agent, dtype: DTypeLike) -> Traced:
    """The program of an agent's `apply`: in full precision, from floats to as many floats."""
    examples = [jax.ShapeDtypeStruct(agent.spec.shape, dtype)]
    examples += [jax.eval_shape(key_from_seed, 0)] if agent.stochastic else []

    def values(params: Any, obs: Array, *key: Array) -> Array:
        return _one_value_each(agent.apply(params, obs, *key)).astype(dtype)

    try:
        with convolution.reading_agent(True):
            return full_precision(trace)(jax.tree_util.Partial(values, agent.params), *examples)
    except DialacError:
        raise
    except Exception as error:  # It is the user's own code.
        cause = f"{type(error).__name__}: {error}".splitlines()[0][:200]
        raise DialacError(
            f"The policy {agent.name} must be a JAX function of one observation of shape "
            f"{agent.spec.shape}, without a batch axis. Calling it so gave {cause}"
        ) from error


@functools.singledispatch
def fingerprint(source: Any, agent: Agent) -> str:
    """Identifies the function and the weights of `source`, which was traced into `agent`."""
    return digest(agent.program, agent.params)


def compiled[F: Callable[..., Any]](function: F) -> F:
    """Makes `function(agent, floats, ...)` public: it takes any policy, and runs as one call."""

    @functools.wraps(function)
    @full_precision
    def admitted(agent: Agent, obs: ArrayLike, *arguments: Any, **named: Any) -> Any:
        return function(agent, agent.admit(obs), *arguments, **named)

    jitted = jax.jit(admitted)

    @functools.wraps(function)
    def public(q_fn: AgentLike, obs: Any, *arguments: Any, **named: Any) -> Any:
        obs = np.asarray(obs) if isinstance(obs, list | tuple) else obs
        return jitted(agent_for(q_fn, obs), obs, *arguments, **named)

    return public  # type: ignore[return-value]


@compiled
def _q_values(agent: Agent, obs: ArrayLike) -> Array:
    return agent(obs)


def _one_value_each(outputs: Any) -> Array:
    if not isinstance(outputs, Array | np.ndarray):
        raise DialacError(
            f"A policy must return one array of action values, not a {type(outputs).__name__}. "
            "Wrap it in a function that picks out the Q-values or the logits."
        )
    if not outputs.ndim or outputs.size != outputs.shape[-1] or outputs.size < 2:
        raise DialacError(
            "A policy must give one value for each of two or more actions, but this one gives "
            f"an array of shape {outputs.shape}."
        )
    return jnp.reshape(outputs, -1)
