import jax
import numpy as np
import pytest
import scipy.signal
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import dialac_jax as dx

PEERS = {
    dx.spearman: scipy.stats.spearmanr,
    dx.kendall: scipy.stats.kendalltau,
    dx.pearson: scipy.stats.pearsonr,
}


@given(st.integers(0, 10_000), st.sampled_from([2, 3, 10, 1000]), st.floats(0.3, 1))
def test_match_scipy_on_tied_masked_data_in_any_order(seed, levels, share):
    rng = np.random.default_rng(seed)
    x = rng.integers(levels, size=120).astype(np.float32)
    y, mask, order = (
        np.float32(x + rng.integers(levels, size=120)),
        rng.random(120) < share,
        rng.permutation(120),
    )
    x[~mask] = np.nan  # Padding may hold anything.
    for ours, theirs in PEERS.items():
        assert_allclose(
            ours(x[order], y[order], mask[order]), theirs(x[mask], y[mask])[0], atol=2e-6
        )


def test_long_series_and_extreme_scales():
    x, noise = np.float32(np.random.default_rng(0).normal(size=(2, 5000)))
    for ours, theirs in PEERS.items():
        a, b = np.float32(1e4 + x), np.float32(1e-25 * (x + noise))
        assert_allclose(ours(a, b), theirs(np.float64(a), np.float64(b))[0], atol=1e-5)


@pytest.mark.parametrize(
    ("x", "y", "reason"),
    [
        ([0.1] * 5, [1, 2, 3, 4, 5], "first series is constant (n = 5)"),
        ([1, 2, 3], [7, 7, 7], "second series is constant (n = 3)"),
        ([1, 2], [2, 1], "fewer than 3 samples (n = 2)"),
        ([], [], "fewer than 3 samples (n = 0)"),
        ([1, 2, np.nan], [1, 2, 3], "not finite"),
    ],
)
def test_undefined_is_nan_with_a_reason(x, y, reason):
    x, y = np.array(x), np.array(y)
    assert all(np.isnan(function(x, y)) for function in PEERS)
    assert reason in dx.why_undetermined(x, y)


def test_one_constant_episode_leaves_the_others_alone():
    x, y = np.array([[1, 1, 1, 1], [1, 2, 3, 4.0]]), np.array([[1, 2, 3, 4], [4, 3, 2, 1.0]])
    for function in PEERS:
        assert_allclose(jax.vmap(function)(x, y), [np.nan, -1], rtol=1e-6)
    assert dx.why_undetermined(x[1], y[1]) is None
    with pytest.raises(dx.DialacError, match="vmap"):
        dx.spearman(x, y)


def test_intervals_cover_the_truth_on_autocorrelated_episodes():
    noise = np.random.default_rng(0).normal(size=(2, 1000 * 8, 100))
    x, y = np.float32(scipy.signal.lfilter([1], [1, -0.95], noise))  # Independent, so ρ is 0.
    studies = np.asarray(jax.vmap(dx.spearman)(x, y)).reshape(1000, 8)
    assert studies.std() > 3 / 100**0.5  # Counting steps as independent would be far too sure.
    assert 0.92 <= np.mean([e.low <= 0 <= e.high for e in map(dx.mean_interval, studies)]) <= 0.97


def test_an_interval_leaves_out_undetermined_episodes():
    assert dx.mean_interval([1, np.nan, 3])[::3] == (2, 2)
    assert np.isnan(dx.mean_interval([5]).low)
    assert np.isnan(dx.mean_interval([np.nan]).mean)
