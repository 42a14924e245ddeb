"""What an experiment studies: one traced agent in its environment."""

import dataclasses

from dialac_jax.agent.agent import LOGITS, Agent, AgentLike, declared, fingerprint
from dialac_jax.envs.interface import Environment
from dialac_jax.envs.loading import fitted
from dialac_jax.envs.resolve import pair_up
from dialac_jax.files import Json
from dialac_jax.policy.file import describe
from dialac_jax.policy.network import Architecture
from dialac_jax.policy.policy import Policy


@dataclasses.dataclass(frozen=True)
class Subject:
    """`identity` is what of the two decides a result. `policy` is None for a user's code."""

    agent: Agent = dataclasses.field(compare=False)
    env: Environment = dataclasses.field(compare=False)
    identity: Json
    policy: Policy | None = dataclasses.field(compare=False)

    @property
    def digest(self) -> str:
        return self.identity["policy"]

    @property
    def own_network(self) -> Policy | None:
        """The policy, if it is of our family and so can be given fresh weights."""
        is_ours = self.policy and isinstance(self.policy.architecture, Architecture)
        return self.policy if is_ours else None

    @property
    def history(self) -> list[Json]:
        return self.policy.history if self.policy else []

    @property
    def description(self) -> Json:
        spec = self.agent.spec
        own = {"obs_shape": spec.shape, "actions": self.agent.actions, "history": []}
        own |= {"outputs": self.agent.outputs, "is_pixels": spec.is_pixels}
        own |= describe(self.policy) if self.policy else {}
        return {name: value for name, value in own.items() if name != "graph"}

    @property
    def notes(self) -> list[str]:
        """What a reader must know of the agent to read its results."""
        notes = []
        if self.agent.outputs == LOGITS:
            notes.append(
                "This agent is an actor. Its logits stand in for Q-values, and its best action is "
                "its likeliest. Results that need true Q-values are left out."
            )
        if self.agent.stochastic:
            notes.append(
                "This agent is stochastic. It acts on a new draw at each step, while attacks, Ω "
                "and G see one fixed draw."
            )
        return notes


def subject_of(
    q_fn: AgentLike, env: Environment, preprocessing_changes: Json, name: str | None = None
) -> Subject:
    preprocessing = None
    if preprocessing_changes:
        preprocessing = dataclasses.replace(declared(q_fn).preprocessing, **preprocessing_changes)
    policy = q_fn if type(q_fn) is Policy else None
    if policy:
        policy = fitted(policy.replace(preprocessing=preprocessing or policy.preprocessing), env)
    source = policy or q_fn
    agent, env = pair_up(source, env, preprocessing)
    agent = agent.replace(name=name or agent.name)
    identity = {
        "policy": fingerprint(source, agent),
        "obs": dataclasses.asdict(agent.spec),
        "game": env.name,
        "environment": env.identity(),
    }
    return Subject(agent, env, identity, policy)
