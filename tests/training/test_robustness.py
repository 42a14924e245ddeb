import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dialac_jax as dx
from dialac_jax.training.robustness import ramp, regulariser
from tests.support import TINY_MLP

SOLVERS = ("interval", "crown_ibp", "pgd")


def test_the_regulariser_waits_then_ramps():
    settings = dx.TrainSettings(robust_weight=0.01, robust_start_steps=10, robust_ramp_steps=20)
    assert [ramp(settings, step) for step in (9, 10, 20, 30, 99)] == [None, 0, 0.5, 1, 1]
    assert ramp(dx.TrainSettings(), 10**6) is None


@pytest.mark.parametrize("solver", SOLVERS)
def test_each_solver_finds_the_worst_margin_of_a_linear_network(solver):
    params = {"advantage_out": {"kernel": jnp.array([[2.0, 0], [0, 1]]), "bias": jnp.zeros(2)}}
    policy = dx.Policy(params, dx.Architecture((), head="plain", stream=()), (2,), 2)
    settings = dx.TrainSettings(robust_weight=0.5, robust_solver=solver, robust_epsilon=0.8)

    def term(policy, obs, ramped):
        return regulariser(settings, policy, jnp.array(obs), jnp.array(0), ramped)

    value, slope = jax.value_and_grad(term)(policy, [1.0, 0.0], 1.0)
    # The worst point is (0.2, 0.8). A bound is rounded upwards by a millionth of its terms.
    assert value == pytest.approx(0.5 * (0.8 - 2 * 0.2), abs=2e-6)
    np.testing.assert_allclose(slope.weights["advantage_out/kernel"][0], [-0.1, 0.1], rtol=1e-5)
    assert term(policy, [0.25, 0.0], 0.5) == pytest.approx(
        0.5 * (3 * 0.1 - 0.5), abs=2e-6
    )  # ε is 0.8 / 2³.
    assert term(policy, [9.0, 0.0], 1.0) == -0.5  # The hinge.


def test_going_on_from_a_vanilla_policy_with_it_certifies_more_states(tmp_path):
    base = dx.TrainSettings(
        steps=4_000, envs=8, warmup_steps=500, batch_size=32, samples_per_step=4.0, optimizer="adam"
    )
    base = dataclasses.replace(base, validation_max_steps=50, exploration_steps=2_000)
    vanilla = dx.train("CartPole", tmp_path / "vanilla", base, TINY_MLP)
    more = dataclasses.replace(base, robust_weight=2.0, robust_epsilon=0.05, robust_ramp_steps=1000)
    counterpart, robust = (
        dx.train("CartPole", tmp_path / name, settings, vanilla)
        for name, settings in (("more", base), ("robust", more))
    )
    states = np.concatenate(dx.rollout(vanilla, keep_obs=True, measure=None).obs)
    epsilons = np.full(len(states), 0.05)
    before, after = (
        dx.map_states(dx.certified, policy, states, epsilons).mean()
        for policy in (counterpart, robust)
    )
    assert after > before + 0.1
