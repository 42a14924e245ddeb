"""What would settle a verdict that is still open."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from dialac_jax.analysis.study import Group
from dialac_jax.results.request import Request
from dialac_jax.statistics.intervals import Estimate

Narrow = Callable[[Estimate], Estimate]

_GROWTHS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_MOST_SEED_GROWTH = 8  # A command lists each seed.
HALVING = 4  # A sample this many times larger halves an interval.


class Remedy(NamedTuple):
    """It changes this experiment by `overrides`, or is an `other` in the same game, or neither."""

    sentence: str
    overrides: dict[str, str] | None = None
    other: Request | None = None


def narrowed(estimate: Estimate, growth: float = 1) -> Estimate:
    """As a sample that many times larger would give it, if its mean stayed where it is."""
    if growth == 1:
        return estimate
    low, high = (estimate.mean + (end - estimate.mean) / math.sqrt(growth) for end in estimate[1:3])
    return estimate._replace(low=low, high=high)


def growth_to_settle(group: Group, is_settled: Callable[[Narrow], bool]) -> int | None:
    """How many times larger the sample must be. None if no size within reach would do."""
    within_reach = (g for g in _GROWTHS if len(group.runs) == 1 or g <= _MOST_SEED_GROWTH)
    return next(
        (g for g in within_reach if is_settled(functools.partial(narrowed, growth=g))), None
    )


def larger_sample(group: Group, growth: int | None, what: str = "this") -> Remedy:
    """More episodes, or more seeds where the intervals are over those."""
    seeds = [run.evaluation.seed for run in group.runs]
    if len(seeds) > 1:
        added = len(seeds) * ((growth or HALVING) - 1)
        seeds += range(max(seeds) + 1, max(seeds) + 1 + added)
        size, overrides = f"{len(seeds)} seeds", {"sweep.seeds": ",".join(map(str, seeds))}
    else:
        settings, factor = group.first.evaluation.settings, growth or HALVING
        size = f"{settings.episodes * factor:,} episodes"
        overrides = {"evaluate.episodes": str(settings.episodes * factor)}
        if settings.offline_episodes:
            size += f", and {settings.offline_episodes * factor:,} offline,"
            overrides["evaluate.offline_episodes"] = str(settings.offline_episodes * factor)
    if growth:
        return Remedy(f"If the means stay where they are, {size} should settle {what}.", overrides)
    return Remedy(
        f"These numbers do not say how large a sample would settle {what}. "
        f"With {size.removesuffix(',')}, the intervals are about half as wide.",
        overrides,
    )
