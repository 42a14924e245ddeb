"""The return that really followed each step, which a Q-value claims to foresee."""

import numpy as np

from dialac_jax.results.records import ReturnUnits
from dialac_jax.results.traces import Games
from dialac_jax.training.learner import shape_reward

_UNSEEN_WEIGHT = 0.01


def true_returns(games: Games, units: ReturnUnits) -> np.ndarray:
    """The discounted return that followed each step, as the agent's training would count it.

    NaN where it says nothing of Q(s, a*): after another action, where training never looks, and
    so near the step limit that over 1% of the return's weight lies beyond it.
    """
    assert games.rewards is not None and games.life_lost is not None and games.greedy is not None
    returns = np.full(games.rewards.shape, np.nan)
    for i, steps in enumerate(games.steps):
        paid = shape_reward(games.rewards[i, :steps].astype(float), units.rewards)
        earned_at = np.maximum(np.arange(steps) - units.reward_lag_steps, 0)
        rewards = np.bincount(earned_at, paid, steps)
        stops, counts = np.zeros(steps, bool), games.greedy[i, :steps].copy()
        for reported in np.flatnonzero(games.life_lost[i] & units.life_ends_return).tolist():
            cause = max(reported - units.death_lag_steps, 0)
            stops[cause], counts[cause + 1 : reported + 1] = True, False
            rewards[cause] -= units.life_penalty
        total, unseen = 0.0, float(games.capped[i])
        for t in reversed(range(steps)):
            discount = units.discount * (not stops[t])
            total, unseen = rewards[t] + discount * total, discount * unseen
            if counts[t] and unseen <= _UNSEEN_WEIGHT:
                returns[i, t] = total
    return returns
