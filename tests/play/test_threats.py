import gymnasium
import gymnax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dialac_jax as dx
from tests.support import cartpole_policy, linear


def stacked_cartpole():
    return gymnasium.wrappers.FrameStackObservation(gymnasium.make("CartPole-v1"), 3)


def test_only_the_newest_frame_is_attacked_and_then_stays_in_the_stack():
    agent = linear(np.random.default_rng(0).normal(size=(2, 3, 4)))
    options = {"episodes": 1, "max_steps": 8, "keep_obs": True, "measure": None}
    attack = dx.attacks.pgd(0.01, aim="worst")
    trace = dx.rollout(
        agent, stacked_cartpole, perturbation=attack, threat="newest_frame", start_step=2, **options
    )
    clean = dx.rollout(agent, stacked_cartpole, replay=trace.actions, **options).obs[0]
    (seen,) = trace.obs
    assert_array_equal(seen[1:, :-1], seen[:-1, 1:])
    changes = np.abs(seen - clean).max(2)
    assert_allclose(changes[:5], 0.01 * np.tri(5, 3, -2)[:, ::-1], atol=1e-6)
    assert_allclose(trace.effect.linf[0, 2:], 0.01, atol=1e-6)


@pytest.mark.parametrize("env", [lambda: "CartPole-v1", lambda: gymnax.make("CartPole-v1")])
def test_a_timed_attacker_takes_the_largest_gaps_within_its_budget(env):
    def balancing(s):
        return jnp.array([0, s @ jnp.array([0.1, 0.5, 10, 2])])

    options = {"episodes": 3, "max_steps": 150, "perturbation": dx.shifts.noise(0.0)}
    trace = dx.rollout(balancing, env(), threat="largest_gap", share=0.2, **options)
    assert (trace.steps == 150).all()
    for applied, gaps in zip(trace.effect.applied, trace.measured.advantage, strict=True):
        assert (applied.cumsum() <= 0.2 * np.arange(1, 151) + 1e-4).all() and applied.sum() > 5
        assert all((gaps[: t + 1] > gaps[t]).mean() < 0.2 for t in np.flatnonzero(applied))
    with pytest.raises(dx.DialacError, match="needs a stack"):
        dx.rollout(cartpole_policy(), env(), threat="newest_frame", **options)
