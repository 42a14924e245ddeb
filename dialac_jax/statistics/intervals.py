"""95% intervals over episodes. The steps within one are far from independent."""

from typing import NamedTuple

import numpy as np
import scipy.special
from numpy.typing import ArrayLike

_RESAMPLES = 10_000
_FEWEST_TO_RESAMPLE = 6
_AT_ONCE = 1 << 19  # Draws, so that memory does not grow with the episodes.
_TAIL = 0.025


class Estimate(NamedTuple):
    """A mean with its 95% interval, from the `episodes` that had a value. NaN where too few."""

    mean: float
    low: float
    high: float
    episodes: int


def known(values: ArrayLike) -> np.ndarray:
    """Without None and NaN."""
    values = np.asarray(values, np.float64)
    return values[~np.isnan(values)]


def mean_interval(per_episode: ArrayLike) -> Estimate:
    """A bootstrap over whole episodes, which leaves out those that are NaN.

    Plain percentiles are too narrow for a few episodes, so they are widened to Student's t
    (Hesterberg's expanded percentile interval). No resampled mean can leave the values' own
    range, which for five or fewer is still too narrow, so those get the t interval itself.
    """
    values = known(per_episode)
    count = len(values)
    if count < 2:
        return Estimate(float(values[0]) if count else np.nan, np.nan, np.nan, count)
    quantile = scipy.special.stdtrit(count - 1, _TAIL)
    if count < _FEWEST_TO_RESAMPLE:
        mean, reach = float(values.mean()), float(-quantile * values.std(ddof=1) / np.sqrt(count))
        return Estimate(mean, mean - reach, mean + reach, count)
    tail = scipy.special.ndtr(np.sqrt(count / (count - 1)) * quantile)
    rng, parts = np.random.default_rng(0), -(-_RESAMPLES * count // _AT_ONCE)
    means = [rng.choice(values, (-(-_RESAMPLES // parts), count)).mean(1) for _ in range(parts)]
    low, high = np.quantile(means, [tail, 1 - tail])
    return Estimate(float(values.mean()), float(low), float(high), count)


def difference_interval(first: ArrayLike, second: ArrayLike) -> Estimate:
    """The first mean less the second, for samples that are not paired: Welch's t interval."""
    a, b = known(first), known(second)
    if (count := min(len(a), len(b))) < 2:
        return Estimate(float(a.mean() - b.mean()) if count else np.nan, np.nan, np.nan, count)
    variances, freedoms = np.array([[x.var(ddof=1) / len(x), len(x) - 1] for x in (a, b)]).T
    mean, reach = float(a.mean() - b.mean()), 0.0
    if total := variances.sum():
        freedom = total**2 / np.sum(variances**2 / freedoms)
        reach = float(np.sqrt(total) * scipy.special.stdtrit(freedom, 1 - _TAIL))
    return Estimate(mean, mean - reach, mean + reach, count)


def share_interval(hits: int, count: int) -> Estimate:
    """Clopper and Pearson's interval, which unlike a bootstrap has a width at 0 and at 1."""
    if not count:
        return Estimate(np.nan, np.nan, np.nan, 0)
    low = scipy.special.betaincinv(hits, count - hits + 1, _TAIL) if hits else 0
    high = scipy.special.betaincinv(hits + 1, count - hits, 1 - _TAIL) if hits < count else 1
    return Estimate(hits / count, float(low), float(high), count)


def ratio_terms(numerators: np.ndarray, denominators: np.ndarray) -> np.ndarray:
    """One value for each episode, whose mean is the ratio of the two means.

    They are that ratio's linearisation, so their interval covers the spread of both sides.
    All are NaN unless the mean denominator is positive.
    """
    scale = denominators.mean() if denominators.mean() > 0 else np.nan
    ratio = numerators.mean(-1, keepdims=True) / scale
    return ratio + (numerators - ratio * denominators) / scale
