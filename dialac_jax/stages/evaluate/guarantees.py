"""What bounds say of an agent at each budget: certificates, and the greedy worst-case reward."""

import dataclasses

import jax
import numpy as np
from jax import Array

from dialac_jax.agent.agent import Agent, as_agent
from dialac_jax.batch_sizes import batch_sizes
from dialac_jax.batching import map_states
from dialac_jax.errors import DialacError
from dialac_jax.geometry.bounds import boundable, certified, greedy_worst_case
from dialac_jax.play.loop import play
from dialac_jax.play.trace import join
from dialac_jax.results.records import CERTIFIED_BY_BUDGET, RobustnessFacts, worst_case_trace
from dialac_jax.results.traces import Certified, Games, fields_of
from dialac_jax.stages.evaluate.orders import Order
from dialac_jax.stages.evaluate.recipes import Computing, Playing, Sample
from dialac_jax.workers import Advance


def why_uncertifiable(agent: Agent) -> str | None:
    try:
        boundable(agent)
    except DialacError as error:
        return str(error)
    return None


def orders_for(sample: Sample, facts: RobustnessFacts, episodes: int) -> list[Order]:
    if facts.uncertifiable:
        return []
    certifying = Certifying(sample, facts.epsilons)
    orders = [Order(CERTIFIED_BY_BUDGET, "certificates", certifying, episodes)]
    for epsilon in facts.epsilons:
        title, recipe = f"greedy worst case, ε {epsilon:.3g}", PlayingWorst(sample.clean, epsilon)
        orders.append(Order(worst_case_trace(epsilon), title, recipe, episodes))
    return orders


@dataclasses.dataclass(frozen=True)
class Certifying(Computing):
    sample: Sample
    epsilons: tuple[float, ...]

    def compute(self, indices: range, advance: Advance) -> Certified:
        agent, shared = self.sample.subject.agent, (np.array(self.epsilons, np.float32),)

        def certify(states: np.ndarray, *randomness: object) -> Certified:
            proved = map_states(
                _certified, agent, states, shared=shared, batch_size=batch_sizes().heavy
            )
            return Certified(proved.mean(0))

        return self.sample.each(indices, certify, advance)


@dataclasses.dataclass(frozen=True)
class PlayingWorst(Computing):
    """The clean episodes, with the worst action that the bounds cannot rule out at each step."""

    clean: Playing
    epsilon: float

    def compute(self, indices: range, advance: Advance) -> Games:
        subject = self.clean.subject
        player = as_agent(greedy_worst_case(subject.agent, self.epsilon))
        played = play(player, subject.env, self.clean.episodes(indices), None, lambda _: advance(0))
        return Games(**fields_of(Games, join(list(played))))


def _certified(agent: Agent, epsilons: Array, obs: Array) -> Array:
    return jax.lax.map(lambda epsilon: certified(agent, obs, epsilon), epsilons)
