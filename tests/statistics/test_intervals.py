import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

import dialac_jax as dx
from dialac_jax.statistics.aggregates import interquartile_mean, probability_of_improvement
from dialac_jax.statistics.intervals import (
    difference_interval,
    mean_interval,
    ratio_terms,
    share_interval,
)


@given(st.integers(0, 1000), st.integers(2, 9), st.integers(2, 9))
def test_a_difference_has_welchs_interval(seed, first, second):
    rng = np.random.default_rng(seed)
    a, b = rng.normal(size=first), 3 * rng.normal(size=second)
    expected = scipy.stats.ttest_ind(a, b, equal_var=False).confidence_interval()
    assert difference_interval([*a, np.nan], b)[1:3] == pytest.approx(tuple(expected))


@given(st.integers(0, 30), st.integers(0, 30))
def test_a_share_has_the_exact_interval(hits, misses):
    if count := hits + misses:
        expected = scipy.stats.binomtest(hits, count).proportion_ci()
        assert share_interval(hits, count)[1:3] == pytest.approx(tuple(expected), abs=1e-9)


def test_a_ratios_interval_covers_the_noise_in_its_denominator():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(200):
        above, below = rng.normal(5, 0.1, 8), rng.normal(10, 2, 8)
        ratio = mean_interval(ratio_terms(above, below))
        assert ratio.mean == pytest.approx(above.mean() / below.mean())
        covered += ratio.low < 0.5 < ratio.high
    assert 175 <= covered < 200
    assert np.isnan(ratio_terms(np.ones(3), np.zeros(3))).all()


def test_seeds_and_episodes_are_nested_and_never_flattened():
    values = np.array([[0, 0.1], [1, 1.1], [2, 2.1]])
    assert mean_interval(values) == pytest.approx((1.05, -1.434, 3.534, 3), abs=1e-3)
    with pytest.raises(dx.DialacError, match="seeds, episodes"):
        mean_interval(values[None])


@given(st.integers(0, 1000), st.integers(2, 40))
def test_a_mean_has_at_least_students_interval_and_little_less_than_a_bayesian_bootstrap(
    seed, count
):
    rng = np.random.default_rng(seed)
    values = rng.lognormal(size=count)
    found, student = mean_interval(values), scipy.stats.ttest_1samp(values, 0).confidence_interval()
    assert found.low <= student.low + 1e-9 < student.high - 1e-9 <= found.high
    drawn = rng.dirichlet([1] * count + [3], 4000) @ np.append(values, values.max())
    assert np.mean(drawn <= found.high) > 0.96


@pytest.mark.parametrize(
    ("shape", "iqm", "improvement"),
    [
        ((1, 3), 13.0, 0.7777777777777778),
        ((1, 8), 13.75, 0.9765625),
        ((3, 7), 8.727272727272727, 0.5079365079365079),
        ((5, 30), 11.710526315789474, 0.6271333333333333),
    ],
)
def test_the_aggregates_are_those_of_rliable(shape, iqm, improvement):
    """The values are from `aggregate_iqm` and `probability_of_improvement` of rliable 1.2.0."""
    rng = np.random.default_rng(0)
    first, second = (list(np.round(rng.lognormal(size=shape) * scale)) for scale in (10, 8))
    assert interquartile_mean(first).mean == pytest.approx(iqm)
    assert probability_of_improvement(first, second).mean == pytest.approx(improvement)


def test_ties_do_not_take_the_width_from_an_interquartile_mean():
    capped = interquartile_mean([np.array([500.0] * 6 + [120, 300])])
    assert capped.low < 400 < capped.mean == 500
