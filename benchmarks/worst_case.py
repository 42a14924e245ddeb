"""`worst_case` beside AutoAttack: the states that each flips, and how soon.

    python -m benchmarks.worst_case [standard]

The peer is APGD followed by targeted APGD, at their usual settings. With `standard` it is the whole
suite, which adds FAB and Square Attack and takes far longer, so it runs on the first agent only.
"""

import sys

import jax
import numpy as np
import torch
from pyautoattack import AutoAttack

import dialac_jax as dx
from benchmarks.common import TORCH_DEVICE, played_states, rate, timed, torch_twin
from benchmarks.figures import record

STATES, KEY = 96, jax.random.key(0)
# In grey levels. At each, the peer flips from 20% to 80% of the states.
BUDGETS = {
    "RoadRunner-robust": 1.5,
    "BankHeist-robust": 6.0,
    "Jamesbond": 0.04,
    "BankHeist-prior": 0.06,
}


def autoattack_flips(policy, states, epsilon, whole_suite=False):
    twin = torch_twin(policy).to(memory_format=torch.channels_last)  # Its faster layout.
    suite = AutoAttack(twin, norm="Linf", eps=epsilon, seed=0, device=TORCH_DEVICE)
    if not whole_suite:
        suite.attacks_to_run = ["apgd-ce", "apgd-t"]
    inputs = torch.tensor(states, device=TORCH_DEVICE)
    greedy = twin(inputs).argmax(1)
    attacked, _ = suite.run_standard_evaluation(inputs, greedy, batch_size=32)
    return (twin(attacked.to(TORCH_DEVICE)).argmax(1) != greedy).cpu().numpy()


def rows(whole_suite):
    for name, levels in list(BUDGETS.items())[: 1 if whole_suite else None]:
        policy, epsilon = dx.load_policy(name), levels / 255
        states = played_states(policy, STATES)

        def flips(attack):
            return dx.attacks.run(attack, KEY, policy, states).flipped

        their_seconds, theirs = timed(
            lambda: autoattack_flips(policy, states, epsilon, whole_suite)
        )
        first_seconds, ours = timed(lambda: flips(dx.attacks.worst_case(epsilon)))
        seconds = 1 / rate(lambda: flips(dx.attacks.worst_case(epsilon)), 1)
        yield {
            "policy": name,
            "grey levels": levels,
            "PGD flips": int(flips(dx.attacks.pgd(epsilon)).sum()),
            "our flips": int(ours.sum()),
            "their flips": int(theirs.sum()),
            "only theirs": int(np.sum(theirs & ~ours)),
            "our seconds": seconds,
            "with compiling": first_seconds,
            "their seconds": their_seconds,
            "ratio": their_seconds / seconds,
        }


if __name__ == "__main__":
    whole_suite = sys.argv[1:] == ["standard"]
    table = "worst case, whole suite" if whole_suite else "worst case"
    record(table, rows(whole_suite), "torch", "pyautoattack")
