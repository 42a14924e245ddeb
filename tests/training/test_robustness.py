import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dialac_jax as dx
from dialac_jax.stages.config import load_config, resolve
from dialac_jax.training.learner import batch_loss
from dialac_jax.training.replay import Batch
from dialac_jax.training.robustness import ramp, regulariser, share_of_epsilon
from tests.support import KEY, TINY_MLP, cartpole_policy

SOLVERS = ("interval", "crown_ibp", "pgd")


def test_the_regulariser_waits_then_ramps():
    settings = dx.TrainSettings(robust_weight=0.01, robust_start_steps=10, robust_ramp_steps=20)
    assert [ramp(settings, step) for step in (9, 10, 20, 30, 99)] == [None, 0, 0.5, 1, 1]
    assert ramp(dx.TrainSettings(), 10**6) is None


@pytest.mark.parametrize("solver", SOLVERS)
def test_each_solver_finds_the_worst_margin_of_a_linear_network(solver, monkeypatch):
    params = {"advantage_out": {"kernel": jnp.array([[2.0, 0], [0, 1]]), "bias": jnp.zeros(2)}}
    policy = dx.Policy(params, dx.Architecture((), head="plain", stream=()), (2,), 2)
    settings = dx.TrainSettings(robust_weight=0.5, robust_solver=solver, robust_epsilon=0.8)
    if solver == "pgd":  # Its steps cover ε, so it needs a start that lies on the way.
        monkeypatch.setattr(jax.random, "uniform", lambda key, shape, *_: jnp.zeros(shape))

    def term(policy, obs, ramped):
        return regulariser(settings, policy, jnp.array(obs), jnp.array(0), KEY, ramped)

    value, slope = jax.value_and_grad(term)(policy, [1.0, 0.0], 1.0)
    # The worst point is (0.2, 0.8). A bound is rounded upwards by a millionth of its terms.
    assert value == pytest.approx(0.5 * (0.8 - 2 * 0.2), abs=2e-6)
    np.testing.assert_allclose(slope.weights["advantage_out/kernel"][0], [-0.1, 0.1], rtol=1e-5)
    halfway = 0.8 * 5 / 13
    assert term(policy, [0.25, 0.0], 0.5) == pytest.approx(0.5 * (3 * halfway - 0.5), abs=2e-6)
    assert term(policy, [9.0, 0.0], 1.0) == -0.5  # The hinge.


def test_the_robust_recipe_is_sa_dqns():
    shares = share_of_epsilon(jnp.array([0, 0.25, 0.5, 0.75, 1]))
    np.testing.assert_allclose(shares, [0, 0.077, 0.385, 0.692, 1], atol=1e-3)
    assert resolve(load_config("robust")).train.discount == 0.99

    policy, frames = cartpole_policy(), np.float32(np.random.default_rng(0).normal(size=(8, 4)))
    settings = dx.TrainSettings(robust_weight=1.0, robust_solver="pgd", robust_epsilon=0.5)
    starts = (
        regulariser(settings, policy, frames[0], 0, key, 1.0) for key in jax.random.split(KEY)
    )
    assert len(set(map(float, starts))) == 2

    def term(weight):
        slots, zeros = np.arange(8)[:, None], np.zeros(8, int)
        given = {"slots": slots, "next_slots": slots, "weight": np.full(8, weight)}
        batch = Batch(**dict.fromkeys(Batch._fields, zeros) | given)
        arguments = (
            policy.params,
            policy.params,
            policy.network,
            settings,
            jnp.asarray(frames),
            batch,
        )
        return float(batch_loss(*arguments, ramped=1.0)[0] - batch_loss(*arguments)[0])

    assert term(0.25) == pytest.approx(term(1.0) / 4, rel=1e-3) != 0


@pytest.mark.slow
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
