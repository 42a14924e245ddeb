"""The theory checks, on Q functions whose answers are known."""

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dialac_jax as dx
from tests.support import fixture_states, linear, tiny_policy


def bowl(curvature):
    """Ω(s) = 50 + curvature · ‖s‖² / 2, and action 0 is always the best."""
    return lambda s: jnp.stack([100 + curvature * s @ s, jnp.zeros(())])


@pytest.mark.parametrize("curvature", [1.0, -1.0, 0.25])
@given(seed=st.integers(0, 1000), corners=st.sampled_from([2, 5]))
def test_the_gap_of_a_quadratic_is_its_curvature_times_half_the_variance(curvature, seed, corners):
    rng = np.random.default_rng(seed)
    states, weights = rng.normal(size=(corners, 3)), rng.dirichlet(np.ones(corners))
    variance = weights @ np.sum((states - weights @ states) ** 2, axis=1)
    gap = dx.theory.convexity_gap(bowl(curvature), states, weights)
    assert gap == pytest.approx(curvature * variance / 2, abs=1e-4)


def test_a_linear_q_has_no_gap_and_a_level_ascent():
    q_fn = linear([[3, 4], [0, 0]], [50, 0])
    weights = np.array([[0.5, 0.5], [0.1, 0.9]])
    gaps = dx.theory.convexity_gap(q_fn, np.array([[1.0, 2], [-3, 5]]), weights)
    np.testing.assert_allclose(gaps, [0, 0], atol=1e-5)
    np.testing.assert_allclose(dx.theory.steepest_ascent(q_fn, np.ones(2), 7, 3), [2.5] * 4)


@pytest.mark.parametrize(("curvature", "norms"), [(1.0, [5, 6, 7]), (-1.0, [5, 4, 3])])
def test_the_gradient_grows_up_a_convex_slope_and_shrinks_up_a_concave_one(curvature, norms):
    found = dx.theory.steepest_ascent(bowl(curvature), np.array([3.0, 4.0]), length=2, steps=2)
    np.testing.assert_allclose(found, norms, rtol=1e-5)


def test_the_lemma_by_hand():
    # The softmax is (3/4, 1/4), and the two gradients are opposite, so the bound is met exactly.
    q_fn = linear([[3, 4], [-3, -4]], [np.log(3), 0])
    near = dx.theory.proximity(q_fn, np.zeros(2))
    np.testing.assert_allclose(near, [0, 2.5, 2.5, 0.5, 5], atol=1e-5)


@given(seed=st.integers(0, 1000), scale=st.sampled_from([0.01, 1.0, 10.0]))
def test_the_identity_and_the_bound_hold_for_any_function(seed, scale):
    rng = np.random.default_rng(seed)
    inner, outer = np.float32(rng.normal(size=(2, 5, 5)))
    near = dx.theory.proximity(lambda s: scale * outer @ jnp.tanh(inner @ s), rng.normal(size=5))
    assert near.identity_error < 1e-5
    assert near.distance <= near.bound * (1 + 1e-3)


def test_rescaling_q_changes_the_softmax_and_not_the_policy():
    policy, state = tiny_policy(), fixture_states()[0]
    plain, scaled = dx.probe(policy, state), dx.probe(dx.theory.rescaled(policy, 10), state)
    assert scaled.action == plain.action
    assert scaled.advantage == pytest.approx(10 * float(plain.advantage), rel=1e-4)
    assert scaled.loss < plain.loss


def test_ranked_values_by_hand():
    values = dx.ranked_values(lambda s: s, np.array([1.0, -4.0, 3.0, 2.0]))
    assert (*values, values.action_gap) == (3, 2, -4, 10, 1)
    np.testing.assert_allclose(values.normalised, [0.3, 0.2, -0.4])
