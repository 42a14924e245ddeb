"""The robust summaries of Agarwal et al. (2021). Each takes one array of episodes for each seed."""

import numpy as np

from dialac_jax.statistics.intervals import (
    SHARE,
    UNKNOWN,
    Estimate,
    Seeds,
    difference_interval,
    known,
    nested_mean,
    share_interval,
    student_reach,
)


def interquartile_mean(seeds: Seeds) -> Estimate:
    """The mean of the middle half of all episodes.

    It varies as the mean of the episodes does once each is clipped to that half and stretched by
    the share cut off (Tukey and McLaughlin, 1963), which gives the interval.
    """
    ordered = np.sort(np.concatenate([known(episodes) for episodes in seeds]))
    if not len(ordered):
        return UNKNOWN
    cut = len(ordered) // 4
    middle = ordered[cut : len(ordered) - cut]
    centre, stretch = np.clip(ordered, *middle[[0, -1]]).mean(), len(ordered) / len(middle)
    if cut:  # Only the episodes that are kept count as degrees of freedom.
        stretch *= student_reach(len(middle) - 1) / student_reach(len(ordered) - 1)
    terms = [middle.mean() + stretch * (np.clip(x, *middle[[0, -1]]) - centre) for x in seeds]
    estimate = nested_mean(terms)._replace(mean=float(middle.mean()))
    # Ties, as at a game's highest score, hide how much the middle half could move.
    is_tied = len(np.unique(middle)) <= len(middle) / 2
    return estimate.covering(nested_mean(seeds)) if is_tied else estimate


def probability_of_improvement(first: Seeds, second: Seeds) -> Estimate:
    """The chance that an episode of the first beats one of the second, with ties as a half.

    It varies no more than a share of the smaller sample does (Birnbaum and Klose, 1957).
    """
    first, second = ([known(x) for x in side if len(known(x))] for side in (first, second))
    if not (first and second):
        return UNKNOWN
    ours, theirs = np.concatenate(first), np.concatenate(second)
    chance, count = _wins(ours, theirs), min(len(ours), len(theirs))
    estimate = share_interval(chance * count, count)
    if min(len(first), len(second)) == 1:
        return estimate
    spread = difference_interval(
        [_wins(x, theirs) for x in first], [_wins(x, ours) for x in second]
    )
    reach = spread.high - spread.mean
    seeds = Estimate(chance, chance - reach, chance + reach, spread.episodes)
    return seeds.covering(estimate).clipped(SHARE)


def _wins(own: np.ndarray, rivals: np.ndarray) -> float:
    below, through = (np.searchsorted(np.sort(rivals), own, side) for side in ("left", "right"))
    return float(np.mean(below + through) / 2 / len(rivals))
