import dataclasses

import jax
import numpy as np
import pytest

import dialac_jax as dx
from dialac_jax.training.revival import revived
from tests.support import TINY, TINY_MLP

TWO_LAYERS = dataclasses.replace(TINY_MLP, shared=(8, 16))


def with_silent_units(design, obs_shape, silent, **about):
    policy = dx.new_policy(jax.random.key(0), design, obs_shape, 2, **about)
    name = f"shared{len(design.shared) - 1}"
    layer = {**policy.params[name], "bias": np.where(silent, -100, 100).astype(np.float32)}
    return policy.replace(params={**policy.params, name: layer})


def outputs(policy, params, states):
    return jax.vmap(policy.replace(params=params).activations)(states)


@pytest.mark.parametrize(
    ("design", "obs_shape"),
    [
        (dataclasses.replace(TINY, shared=(16,)), (4, 36, 36)),
        (dataclasses.replace(TINY, shared=(16,), head="plain", stream=()), (4, 36, 36)),
        (TWO_LAYERS, (4,)),
    ],
)
def test_silent_units_fire_again_and_q_stays_as_it_was(design, obs_shape):
    rng = np.random.default_rng(0)
    silent, states = rng.random(16) < 0.5, rng.random((200, *obs_shape), np.float32)
    policy = with_silent_units(design, obs_shape, silent)
    params = revived(policy.network, policy.params, states, jax.random.key(1))
    before, after = (outputs(policy, p, states) for p in (policy.params, params))
    layer = len(design.convolutions) + len(design.shared) - 1
    firing = np.mean(np.asarray(after.hidden[layer]) > 0, axis=0)
    np.testing.assert_allclose(firing, np.where(silent, 0.5, 1), atol=0.02)
    np.testing.assert_allclose(after.q, before.q, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("period", "fires"), [(0, False), (400, True), (1000, False)])
def test_training_revives_units_except_in_its_last_period(tmp_path, period, fires):
    start = with_silent_units(TWO_LAYERS, (4,), np.ones(16, bool), game="CartPole-v1")
    settings = dx.TrainSettings(
        steps=1200, envs=16, warmup_steps=200, batch_size=64, validation_max_steps=20,
        revival_period_steps=period,
    )  # fmt: skip
    policy = dx.train("CartPole-v1", tmp_path, settings, start)
    assert (policy.params["shared1"]["bias"].min() > -10) == fires


def test_a_network_with_no_such_layer_is_refused(tmp_path):
    with pytest.raises(dx.DialacError, match="revival_period_steps"):
        dx.train("CartPole-v1", tmp_path, dx.TrainSettings(revival_period_steps=1), TINY_MLP)
