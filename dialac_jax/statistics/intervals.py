"""95% intervals over episodes. The steps within one are far from independent.

docs/method.md gives the reasons for each, and how often it covers the truth.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.special
from numpy.typing import ArrayLike

from dialac_jax.errors import DialacError

Range = tuple[float, float]
Seeds = Sequence[np.ndarray]  # For each seed, a value for each of its episodes.
ANY_NUMBER, SHARE, CORRELATION = (-np.inf, np.inf), (0.0, 1.0), (-1.0, 1.0)

_TAIL = 0.025
# In episodes. These were set so that skewed samples of eight are covered in simulation.
_OWN_EXTREME, _BORROWED_EXTREME = 3.0, 0.75


class Estimate(NamedTuple):
    """A mean with its 95% interval, from the `episodes` that had a value. NaN where too few.

    Where episodes are nested in seeds, it counts the seeds. `f"{estimate:.2f}"` shows all three.
    """

    mean: float
    low: float
    high: float
    episodes: int

    def __format__(self, form: str) -> str:
        if not self.episodes:
            return "undetermined"
        mean, low, high = (format(x, f"z{form}").replace("-", "−") for x in self[:3])
        return mean if np.isnan(self.low) else f"{mean} [{low}, {high}]"

    def covering(self, other: "Estimate") -> "Estimate":
        """Widened to hold the other's interval too."""
        low, high = np.fmin(self.low, other.low), np.fmax(self.high, other.high)
        return self._replace(low=float(low), high=float(high))

    def clipped(self, within: Range) -> "Estimate":
        low, high = np.clip([self.low, self.high], *within).tolist()
        return self._replace(low=low, high=high)


UNKNOWN = Estimate(np.nan, np.nan, np.nan, 0)


def known(values: ArrayLike) -> np.ndarray:
    """Without None and NaN."""
    values = np.asarray(values, np.float64)
    return values[~np.isnan(values)]


def mean_of(values: ArrayLike) -> float:
    return float(present.mean()) if len(present := known(values)) else np.nan


def median_of(values: ArrayLike) -> float:
    return float(np.median(present)) if len(present := known(values)) else np.nan


def mean_interval(per_episode: ArrayLike, within: Range = ANY_NUMBER) -> Estimate:
    """The mean of one value for each episode, which leaves out those that are NaN.

    Args:
        per_episode: of shape (episodes,), or (seeds, episodes) for episodes nested in seeds.
        within: the range that the values cannot leave, such as (-1, 1) for a correlation.
    """
    values = np.asarray(per_episode, np.float64)
    if values.ndim > 2:
        raise DialacError(f"The values must be (episodes,) or (seeds, episodes): {values.shape}.")
    return nested_mean(list(np.atleast_2d(values)), within)


def nested_mean(seeds: Seeds, within: Range = ANY_NUMBER, others: ArrayLike = ()) -> Estimate:
    """`mean_interval` for seeds that may differ in their number of episodes.

    Args:
        others: further values of a like kind. Where a rare windfall makes much of a score, a few
            episodes often hold none, and these show how far the next one might lie.
    """
    pooled = np.concatenate([known(episodes) for episodes in seeds])
    if not len(pooled):
        return UNKNOWN
    estimate = _skewed(pooled, (pooled.min(), pooled.max()), _OWN_EXTREME)
    if len(known(others)):
        borrowed = pooled.mean() + known(others) - mean_of(others)
        extremes = borrowed.min(), borrowed.max()
        estimate = estimate.covering(_skewed(pooled, extremes, _BORROWED_EXTREME))
    return over_seeds([mean_of(episodes) for episodes in seeds], estimate).clipped(within)


def over_seeds(means: ArrayLike, pooled: Estimate) -> Estimate:
    """Student's interval over the seeds, and never narrower than that of all their episodes.

    Two or three seeds often agree by chance, which alone would make the interval vanish.
    """
    return _student(known(means)).covering(pooled) if len(known(means)) > 1 else pooled


def share_interval(hits: float, count: int) -> Estimate:
    """Clopper and Pearson's interval, which unlike a bootstrap has a width at 0 and at 1."""
    if not count:
        return UNKNOWN
    low = scipy.special.betaincinv(hits, count - hits + 1, _TAIL) if hits else 0
    high = scipy.special.betaincinv(hits + 1, count - hits, 1 - _TAIL) if hits < count else 1
    return Estimate(hits / count, float(low), float(high), count)


def nested_share(clusters: Seeds) -> Estimate:
    """The share of trials that are true, where those of one cluster have a seed in common."""
    pooled = np.concatenate([known(trials) for trials in clusters])
    exact = share_interval(float(pooled.sum()), len(pooled))
    return over_seeds([mean_of(trials) for trials in clusters], exact).clipped(SHARE)


def difference_interval(first: ArrayLike, second: ArrayLike) -> Estimate:
    """The first mean less the second, for samples that are not paired: Welch's t interval."""
    a, b = known(first), known(second)
    if (count := min(len(a), len(b))) < 2:
        return Estimate(float(a.mean() - b.mean()) if count else np.nan, np.nan, np.nan, count)
    variances, freedoms = np.array([[x.var(ddof=1) / len(x), len(x) - 1] for x in (a, b)]).T
    mean, reach = float(a.mean() - b.mean()), 0.0
    if total := variances.sum():
        freedom = total**2 / np.sum(variances**2 / freedoms)
        reach = float(np.sqrt(total) * student_reach(freedom))
    return Estimate(mean, mean - reach, mean + reach, count)


def less(first: Estimate, second: Estimate) -> Estimate:
    """The difference of two independent estimates, from their intervals (Zou and Donner, 2008)."""
    mean = first.mean - second.mean
    below = np.hypot(first.mean - first.low, second.high - second.mean)
    above = np.hypot(first.high - first.mean, second.mean - second.low)
    count = min(first.episodes, second.episodes)
    return Estimate(mean, float(mean - below), float(mean + above), count)


def unpaired(first: Seeds, second: Seeds, others: ArrayLike = ()) -> Estimate:
    """The first mean less the second, where the two share no episode. See `nested_mean`."""
    if min(len(first), len(second)) == 1:
        return less(nested_mean(first, others=others), nested_mean(second, others=others))
    pooled = unpaired([np.concatenate(first)], [np.concatenate(second)], others)
    means = ([mean_of(episodes) for episodes in side] for side in (first, second))
    return difference_interval(*means).covering(pooled)


def share_lost(clean: Seeds, perturbed: Seeds, others: ArrayLike = ()) -> Estimate:
    """The mean loss of score in paired episodes, over the size of the mean clean score.

    The upper end allows for a perturbation that now and then takes all of a score, though it did
    in none of these episodes. `others` are further clean scores, as in `nested_mean`.
    """
    before, after = np.concatenate(clean), np.concatenate(perturbed)
    if not (scale := abs(before.mean())) > 0 or np.isnan(after).any():
        return UNKNOWN
    lost, sign = (before - after).mean() / scale, np.sign(before.mean())
    terms = ratio_terms(before - after, sign * before)
    swing = _swing(before, after, others) / scale
    extremes = lost - swing, max(lost + swing * abs(1 - sign * lost), 1)
    pooled = _skewed(terms, extremes, _BORROWED_EXTREME)
    # Lucky clean episodes raise the loss and its scale alike, which hides them from the terms.
    if (plain := _student((before - after) / scale)).low < 0:
        pooled = pooled._replace(low=min(pooled.low, plain.low))
    by_seed = np.split(terms, np.cumsum([len(episodes) for episodes in clean])[:-1])
    return over_seeds([episodes.mean() for episodes in by_seed], pooled)


def ratio_terms(numerators: np.ndarray, denominators: np.ndarray) -> np.ndarray:
    """One value for each episode, whose mean is the ratio of the two means.

    They are that ratio's linearisation, so their interval covers the spread of both sides.
    All are NaN unless the mean denominator is positive.
    """
    scale = denominators.mean() if denominators.mean() > 0 else np.nan
    ratio = numerators.mean(-1, keepdims=True) / scale
    return ratio + (numerators - ratio * denominators) / scale


def student_reach(freedom: float) -> float:
    """How many standard errors an interval reaches to each side."""
    return float(scipy.special.stdtrit(freedom, 1 - _TAIL))


def _swing(*samples: ArrayLike) -> float:
    """The furthest that a value lies from the mean of its sample."""
    return max(float(np.abs(x - x.mean()).max()) for x in map(known, samples) if len(x))


def _student(values: np.ndarray) -> Estimate:
    count = len(values)
    if count < 2:
        return Estimate(mean_of(values), np.nan, np.nan, count)
    error = values.std(ddof=1) / np.sqrt(count)
    mean, reach = float(values.mean()), float(error * student_reach(count - 1))
    return Estimate(mean, mean - reach, mean + reach, count)


def _skewed(values: np.ndarray, extremes: Range, weight: float) -> Estimate:
    """Student's interval, widened where a Bayesian bootstrap reaches further.

    For each end the bootstrap holds `weight` more episodes at that end's extreme. They stand for
    the tail that a small sample of a skewed quantity usually misses.
    """
    plain = _student(values)
    if len(values) < 2:
        return plain
    weights = np.append(np.ones(len(values)), weight)
    low = _dirichlet_quantile(np.append(values, extremes[0]), weights, _TAIL)
    high = _dirichlet_quantile(np.append(values, extremes[1]), weights, 1 - _TAIL)
    return plain.covering(plain._replace(low=low, high=high))


def _dirichlet_quantile(values: np.ndarray, weights: np.ndarray, level: float) -> float:
    """Of a mean with Dirichlet weights, from the gamma curve with its first three moments."""
    total = weights.sum()
    mean = (weights * values).sum() / total
    second, third = ((weights * (values - mean) ** power).sum() / total for power in (2, 3))
    deviation = np.sqrt(second / (total + 1))
    if not deviation:
        return float(mean)
    skew = 2 * third / (total + 1) / (total + 2) / deviation**3
    shape, side = 4 / max(skew**2, 1e-8), -1 if skew < 0 else 1
    gamma = scipy.special.gammaincinv(shape, level if side > 0 else 1 - level)
    return float(mean + side * deviation * (gamma - shape) / np.sqrt(shape))
