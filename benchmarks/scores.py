"""The table of docs/policies.md: each bundled policy over 30 whole games, beside random play.

python -m benchmarks.scores [POLICY ...]

A policy that is not named keeps its row, unless none is named.
"""

import sys

import dialac_jax as dx
from benchmarks.figures import record, rows_so_far
from dialac_jax.analysis.wording import points
from dialac_jax.policy.history import trained_steps

GAMES_PLAYED = 30


def score(policy, **options):
    trace = dx.rollout(policy, episodes=GAMES_PLAYED, measure=None, **options)
    return points(dx.mean_interval(trace.scores))


def rows(names):
    kept = {row["policy"]: row for row in rows_so_far("scores") if names}
    for name in sorted(dx.bundled_policies(), key=lambda name: ("-" in name, name)):
        if name in kept and name not in names:
            yield kept[name]
            continue
        policy = dx.load_policy(name)
        row = {"policy": name, "steps": trained_steps(policy.history), "score": score(policy)}
        yield row | {"random play": score(policy, epsilon=1.0) if name == policy.game else ""}


if __name__ == "__main__":
    record("scores", rows(sys.argv[1:]), "envpool")
