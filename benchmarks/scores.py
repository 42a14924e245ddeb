"""The table of docs/policies.md: each bundled policy over 30 whole games, beside random play."""

import sys

import dialac_jax as dx
from dialac_jax.analysis.wording import points
from dialac_jax.policy.history import trained_steps

if __name__ == "__main__":
    for name in sys.argv[1:] or dx.bundled_policies():
        policy = dx.load_policy(name)
        own, chance = (
            dx.rollout(policy, episodes=30, epsilon=e, measure=None).scores for e in (0.01, 1.0)
        )
        cells = (
            f"{trained_steps(policy.history):,}",
            points(dx.mean_interval(own)),
            points(dx.mean_interval(chance)),
        )
        print("", name, *cells, "", sep=" | ", flush=True)
