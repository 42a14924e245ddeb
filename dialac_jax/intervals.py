"""Intervals over episodes. The steps within one are far from independent."""

from typing import NamedTuple

import numpy as np
import scipy.special
from numpy.typing import ArrayLike

_RESAMPLES = 10_000


class Estimate(NamedTuple):
    """A mean with its 95% interval, from the `episodes` that had a value. NaN where too few."""

    mean: float
    low: float
    high: float
    episodes: int


def mean_interval(per_episode: ArrayLike) -> Estimate:
    """A bootstrap over whole episodes, which leaves out those that are NaN.

    Plain percentiles are too narrow for a few episodes, so they are widened to Student's t
    (Hesterberg's expanded percentile interval).
    """
    values = np.asarray(per_episode, np.float64)
    values = values[~np.isnan(values)]
    count = len(values)
    if count < 2:
        return Estimate(float(values[0]) if count else np.nan, np.nan, np.nan, count)
    tail = scipy.special.ndtr(
        np.sqrt(count / (count - 1)) * scipy.special.stdtrit(count - 1, 0.025)
    )
    means = np.random.default_rng(0).choice(values, (_RESAMPLES, count)).mean(1)
    low, high = np.quantile(means, [tail, 1 - tail])
    return Estimate(float(values.mean()), float(low), float(high), count)
