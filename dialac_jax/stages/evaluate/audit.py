"""The traces that the audit of robust training needs of one policy."""

import dataclasses
import functools

import jax
import numpy as np
from jax import Array

from dialac_jax.agent.agent import Agent
from dialac_jax.batching import map_states
from dialac_jax.errors import DialacError
from dialac_jax.files import Arrays, Json
from dialac_jax.geometry.bounds import boundable, certified
from dialac_jax.geometry.values import ranked_values
from dialac_jax.play.episode import RANKS
from dialac_jax.policy.history import last_training
from dialac_jax.stages.config import Experiment
from dialac_jax.stages.evaluate.jobs import Advance, ComputeJob, Jobs, PlayJob
from dialac_jax.training.learner import shape_reward
from dialac_jax.training.settings import TrainSettings

SHARES = tuple(tenths / 10 for tenths in range(11))
RARELY = 0.01  # The supplement's Figure 8 has this share too.
CERTIFIED = "certified"
UNITS = (
    "discount",
    "rewards",
    "life_ends_return",
    "life_penalty",
    "death_lag_steps",
    "reward_lag_steps",
)
_UNSEEN_WEIGHT = 0.01


def modified_trace(rank: str, share: float) -> str:
    return f"modified-{rank}-{share}" if share else "unmodified"


def audit_jobs(experiment: Experiment, maker: Jobs) -> tuple[list[PlayJob | ComputeJob], Json]:
    """The jobs, and what a report needs to know besides their traces."""
    runs = [("second", 0.0), ("second", RARELY), *((r, p) for r in RANKS for p in SHARES[1:])]
    jobs: list[PlayJob | ComputeJob] = [
        maker.play_job(
            modified_trace(rank, share),
            f"{rank} action, {share:.0%} of steps",
            modify=rank,
            modify_share=share,
            measure=ranked_values,
        )
        for rank, share in runs
    ]
    trained = last_training(maker.subject.history)
    # A setting that a training does not record was at its default.
    units = dataclasses.asdict(TrainSettings() if trained else experiment.train) | (trained or {})
    facts = dataclasses.asdict(experiment.audit) | {
        "units": {name: units[name] for name in UNITS},
        "units_assumed": trained is None,
        "uncertifiable": None,
    }
    try:
        boundable(maker.agent)
    except DialacError as error:
        return jobs, facts | {"uncertifiable": str(error)}
    epsilons = experiment.audit.epsilons
    inputs = maker.sampled_inputs() | {"epsilons": epsilons}
    compute = functools.partial(_certify, maker, np.array(epsilons, np.float32))
    return [
        *jobs,
        ComputeJob(CERTIFIED, "certificates", inputs, maker.settings.episodes, compute),
    ], facts


def _certify(maker: Jobs, epsilons: np.ndarray, advance: Advance) -> Arrays:
    shares = []
    for states in maker.states:
        proved = map_states(_certified, maker.agent, states, shared=(epsilons,), batch_size=4)
        shares.append(proved.mean(0))
        advance(1)
    return {"shares": np.array(shares)}


def _certified(agent: Agent, epsilons: Array, obs: Array) -> Array:
    return jax.lax.map(lambda epsilon: certified(agent, obs, epsilon), epsilons)


def true_returns(arrays: Arrays, units: Json) -> np.ndarray:
    """The discounted return that followed each step, as the agent's training would count it.

    NaN where it says nothing of Q(s, a*): after another action, where training never looks, and
    so near the step limit that over 1% of the return's weight lies beyond it.
    """
    returns = np.full(arrays["rewards"].shape, np.nan)
    for i, steps in enumerate(arrays["steps"]):
        paid = shape_reward(arrays["rewards"][i, :steps].astype(float), units["rewards"])
        earned_at = np.maximum(np.arange(steps) - units["reward_lag_steps"], 0)
        rewards = np.bincount(earned_at, paid, steps)
        stops, counts = np.zeros(steps, bool), arrays["greedy"][i, :steps].copy()
        for reported in np.flatnonzero(arrays["life_lost"][i] & units["life_ends_return"]):
            cause = max(reported - units["death_lag_steps"], 0)
            stops[cause], counts[cause + 1 : reported + 1] = True, False
            rewards[cause] -= units["life_penalty"]
        total, unseen = 0.0, float(arrays["capped"][i])
        for t in reversed(range(steps)):
            discount = units["discount"] * (not stops[t])
            total, unseen = rewards[t] + discount * total, discount * unseen
            if counts[t] and unseen <= _UNSEEN_WEIGHT:
                returns[i, t] = total
    return returns
