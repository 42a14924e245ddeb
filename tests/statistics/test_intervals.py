import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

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
