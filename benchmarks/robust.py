"""What each solver of the regulariser adds to an update."""

import dataclasses

import jax
import numpy as np

import dialac_jax as dx
from benchmarks.common import alternating
from benchmarks.figures import record
from dialac_jax.training.learner import new_learner, update
from dialac_jax.training.replay import Batch
from dialac_jax.training.settings import SMALL_NETWORK

SOLVERS = ("interval", "pgd", "crown_ibp")
RECIPES = {
    "Small, batches of 256": (SMALL_NETWORK, dx.TrainSettings()),
    "Nature, batches of 32": (
        dx.Architecture(),
        dx.TrainSettings(batch_size=32, optimizer="adam"),
    ),
}


def updater(architecture, settings):
    policy, rng = dx.new_policy(jax.random.key(0), architecture), np.random.default_rng(0)
    frames = jax.numpy.asarray(rng.integers(256, size=(4096, 84, 84), dtype=np.uint8))
    slots, next_slots = rng.integers(len(frames), size=(2, settings.batch_size, 4), dtype=np.int32)
    reward, discount, weight = rng.random((3, settings.batch_size), np.float32)
    batch = Batch(slots, slots[:, 0] % policy.actions, reward, discount, next_slots, weight)
    learner, ramped = new_learner(settings, policy.params), 0.5 if settings.robust_weight else None

    def step():
        nonlocal learner
        learner, errors = update(policy.network, settings, learner, frames, batch, 1e-6, ramped)
        return learner, errors

    return step


def rows():
    for name, (architecture, settings) in RECIPES.items():
        robust = [
            dataclasses.replace(settings, robust_weight=0.01, robust_solver=solver)
            for solver in SOLVERS
        ]
        steps = [updater(architecture, each) for each in (settings, *robust)]
        vanilla, *others = alternating(*steps, repeats=5)
        ratios = {f"`{solver}`": x / vanilla for solver, x in zip(SOLVERS, others, strict=True)}
        yield {"network": name, "vanilla, ms": 1000 * vanilla, **ratios}


if __name__ == "__main__":
    record("robust training", rows())
