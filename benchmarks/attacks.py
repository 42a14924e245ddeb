"""Our minimal attacks beside Foolbox's: the rate of iterations, and the time to the answer.

python -m benchmarks.attacks [iterations] [answers]
"""

import functools
import sys

import foolbox
import jax
import numpy as np
import torch
from pyautoattack.autopgd_base import APGDAttack

import dialac_jax as dx
from benchmarks.common import (
    TORCH_DEVICE,
    Way,
    nature_policy,
    played_states,
    reference_policies,
    side_by_side,
    timed,
    torch_twin,
)
from benchmarks.figures import record
from dialac_jax.devices import on_cpu

STATES, REPEATS = 32, 3
ITERATIONS, BATCH_SIZES = (40, (8, 16, 32, 64)) if on_cpu() else (100, (1024,))
PAPER = {"steps": 1000, "initial_const": 10}
BUNDLED = ("Jamesbond", "Seaquest")
KEY = jax.random.key(0)


def foolbox_runner(policy, states):
    """A function of an attack and a batch size, which gives the attacked states."""
    twin = torch_twin(policy).to(memory_format=torch.channels_last)  # Its faster layout.
    model = foolbox.PyTorchModel(twin, bounds=(0, 1), device=TORCH_DEVICE)
    inputs = torch.tensor(states, device=TORCH_DEVICE)
    labels = twin(inputs).argmax(1)

    def run(attack, size):
        batches = zip(inputs.split(size), labels.split(size), strict=True)
        attacked = [attack.run(model, x, foolbox.Misclassification(y)) for x, y in batches]
        return torch.cat(attacked).cpu()

    def flips(attacked):
        return (twin(attacked.to(TORCH_DEVICE)).argmax(1) != labels).cpu().numpy()

    return run, flips


def iterations():
    """One search for the constant, with no early stop on either side."""
    policy = nature_policy()
    states = played_states(policy, max(BATCH_SIZES))
    fixed = {
        "steps": ITERATIONS,
        "binary_search_steps": 1,
        "abort_early": False,
        "initial_const": 10,
    }
    pairs = (
        (dx.attacks.carlini_wagner, foolbox.attacks.L2CarliniWagnerAttack),
        (dx.attacks.elastic_net, foolbox.attacks.EADAttack),
    )

    def ways(call):
        return [Way(functools.partial(call, size), size * ITERATIONS) for size in BATCH_SIZES]

    def our_ways(attack):
        return ways(
            lambda size: dx.attacks.run(attack, KEY, policy, states[:size], batch_size=size)
        )

    runners = {size: foolbox_runner(policy, states[:size])[0] for size in BATCH_SIZES}
    for make_ours, make_theirs in pairs:
        ours = our_ways(make_ours(steps=ITERATIONS, searches=1, early_stop=False))
        theirs = ways(lambda size: runners[size](make_theirs(**fixed), size))
        yield side_by_side(f"`{make_ours.__name__}` iterations", ours, "Foolbox", theirs, REPEATS)

    twin = torch_twin(policy).to(memory_format=torch.channels_last)
    apgd = APGDAttack(twin, n_iter=ITERATIONS, eps=1 / 255, device=TORCH_DEVICE)
    ours = our_ways(dx.attacks.pgd(steps=ITERATIONS))
    theirs = ways(lambda size: apgd.perturb(torch.tensor(states[:size], device=TORCH_DEVICE)).cpu())
    yield side_by_side("`pgd` iterations", ours, "AutoAttack's APGD", theirs, REPEATS)


def quickest(function):
    """The best of as many calls as fit in a second, and its result."""
    calls = [timed(function)]
    while sum(seconds for seconds, _ in calls) < 1:
        calls.append(timed(function))
    return min(calls, key=lambda call: call[0])


def answers():
    """Foolbox runs at the paper's settings, at the batch size where a short trial is fastest."""
    rivals = (
        (dx.attacks.carlini_wagner, 2, foolbox.attacks.L2CarliniWagnerAttack, PAPER),
        (dx.attacks.elastic_net, 1, foolbox.attacks.EADAttack, PAPER),
        (dx.attacks.minimal_l2, 2, foolbox.attacks.L2DeepFoolAttack, {}),
    )
    for policy in reference_policies() + [dx.load_policy(name) for name in BUNDLED]:
        states = played_states(policy, STATES)
        run, flips = foolbox_runner(policy, states)
        for make_ours, norm, make_theirs, settings in rivals:
            brief = make_theirs(steps=10, binary_search_steps=1) if settings else make_theirs()
            sizes = {min(size, STATES) for size in BATCH_SIZES}
            size = min(sizes, key=lambda size: timed(lambda: run(brief, size))[0])
            their_seconds, attacked = quickest(lambda: run(make_theirs(**settings), size))
            attack = make_ours()
            first, _ = timed(lambda: dx.attacks.run(attack, KEY, policy, states))
            seconds, out = quickest(lambda: dx.attacks.run(attack, KEY, policy, states))
            cells = []
            for result, flipped in ((out.obs, out.flipped), (attacked.numpy(), flips(attacked))):
                distances = np.linalg.norm((result - states).reshape(STATES, -1), norm, axis=1)
                cells.append((flipped.sum(), np.median(np.where(flipped, distances, np.inf))))
            (our_flips, our_distance), (their_flips, their_distance) = cells
            yield {
                "policy": policy.game,
                "attack": f"`{make_ours.__name__}`",
                "our seconds": seconds,
                "with compiling": first,
                "Foolbox's seconds": their_seconds,
                "ratio": their_seconds / seconds,
                "flips, ours and theirs": f"{our_flips} and {their_flips}",
                "our median distance": our_distance,
                "Foolbox's median": their_distance,
            }


if __name__ == "__main__":
    parts = sys.argv[1:] or ("iterations", "answers")
    if "iterations" in parts:
        record("iterations", iterations(), "torch", "foolbox", "pyautoattack")
    if "answers" in parts:
        record("answers", answers(), "torch", "foolbox")
