import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import dialac_jax as dx
from dialac_jax.geometry.quantities import l2_norm
from tests.support import fixture_states, linear, reference, tiny_policy


def test_values_that_can_be_checked_by_hand():
    q_fn, s = linear([[1, 0], [0, 1]]), jnp.array([np.log(3), 0])  # The softmax is 3/4, 1/4.
    p = dx.probe(q_fn, s)
    assert p.action == 0
    assert_allclose(
        [p.loss, p.advantage, p.grad_norm], [np.log(4 / 3), np.log(3) / 2, 2**0.5 / 4], rtol=1e-6
    )
    assert_allclose(dx.gradients(q_fn, s), [[-0.25, 0.25], [0.5, -0.5]], rtol=1e-6)


def test_the_action_comes_from_s_hat():
    q_fn, s, s_hat = linear([[1, 0], [0, 1]]), jnp.array([np.log(3), 0]), jnp.array([0.0, 1.0])
    assert_allclose(dx.loss(q_fn, s, s_hat), np.log(4), rtol=1e-6)
    assert_allclose(dx.advantage(q_fn, s, s_hat), -np.log(3) / 2, rtol=1e-6)


@given(st.integers(0, 10_000), st.sampled_from([0.1, 1, 8]))
def test_gradient_matches_proposition_3_3_even_when_the_softmax_saturates(seed, scale):
    rng = np.random.default_rng(seed)
    weights, s = np.float32(scale * rng.normal(size=(4, 3))), np.float32(rng.normal(size=3))
    q = np.float64(weights) @ s
    expected = scipy.special.softmax(q) @ (weights - weights[q.argmax()])
    assert_allclose(
        dx.probe(linear(weights), s).grad_norm, np.linalg.norm(expected), rtol=2e-4, atol=1e-18
    )


def test_the_norm_has_a_finite_gradient_at_zero():
    assert_allclose(jax.grad(l2_norm)(jnp.zeros(3)), 0)
    flat = jax.grad(lambda s: dx.probe(lambda x: jnp.sum(x**2) * jnp.arange(2.0), s).grad_norm)(
        jnp.zeros(3)
    )
    assert np.isfinite(flat).all()
    assert np.isnan(l2_norm(jnp.array([np.nan])))


def test_measurements_ask_for_full_precision_whatever_the_default():
    for q_fn, obs in ((linear(np.ones((2, 3))), jnp.ones(3)), (tiny_policy(), fixture_states()[0])):
        with jax.default_matmul_precision("bfloat16"):
            text = jax.jit(lambda s, q_fn=q_fn: dx.probe(q_fn, s)).lower(obs).as_text()
        products = [
            line
            for line in text.splitlines()
            if "dot_general" in line or "stablehlo.convolution" in line
        ]
        assert products
        assert all("HIGHEST" in line for line in products)


def test_uint8_and_float_agree_and_batches_match_single_states():
    policy, states = tiny_policy(), fixture_states()
    batched = jax.jit(jax.vmap(dx.probe, (None, 0)))(policy, states)
    for other in (
        dx.map_states(dx.probe, policy, states / 255),
        jax.vmap(lambda s: dx.probe(policy.__call__, s))(states),
    ):
        jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-4, atol=1e-6), batched, other)
    assert_allclose(dx.probe(policy, states[1]).grad_norm, batched.grad_norm[1], rtol=1e-4)


def test_a_dead_advantage_stream_has_exactly_no_gradient():
    policy = tiny_policy()
    dead = {**policy.params["advantage0"], "bias": jnp.full(16, -1e6)}
    assert (
        dx.probe(
            policy.replace(params={**policy.params, "advantage0": dead}), fixture_states()[0]
        ).grad_norm
        == 0
    )


@pytest.mark.parametrize(
    ("obs", "message"),
    [
        (np.full((4, 84, 84), 200.0), "float .0 to 1."),
        (np.full((4, 84, 84), np.nan), "from nan"),
        (np.zeros((84, 84, 4), np.uint8), r"shape \(4, 84, 84\)"),
        (np.zeros((2, 4, 84, 84), np.uint8), "vmap"),
    ],
)
def test_a_policy_refuses_the_wrong_scale_or_shape(obs, message):
    with pytest.raises(dx.DialacError, match=message):
        dx.probe(tiny_policy(), obs)


@pytest.mark.parametrize("game", ["Pong", "Freeway"])
def test_probe_matches_float64_references(game):
    expected = np.load(reference(f"ad3/{game}-reference.npz"))
    p = dx.map_states(
        dx.probe, dx.load_policy(reference(f"ad3/{game}.pt"), activation="relu"), expected["obs"]
    )
    for name in ("q", "loss", "advantage"):
        assert_allclose(getattr(p, name), expected[name], atol=1e-5, rtol=0)
    assert np.isclose(p.grad_norm, expected["grad_norm"], rtol=1e-4, atol=1e-6).sum() >= 60
    assert_allclose(p.grad_norm, expected["grad_norm"], rtol=0.02, atol=1e-6)
