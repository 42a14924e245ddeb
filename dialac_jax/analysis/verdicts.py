"""How intervals become a verdict."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from dialac_jax.analysis.remedies import Narrow, Remedy, growth_to_settle, larger_sample, narrowed
from dialac_jax.analysis.study import Group
from dialac_jax.statistics.intervals import Estimate

HOLDS, FAILS, INCONCLUSIVE, NOT_TESTED = VERDICTS = "holds", "fails", "inconclusive", "not tested"


class Finding(NamedTuple):
    verdict: str
    evidence: str
    remedy: Remedy | None = None


class Statement(NamedTuple):
    """`source` names the table, figure or section that holds its evidence."""

    text: str
    source: str
    remedy: Remedy | None = None


def finding(group: Group, decide: Callable[[Narrow], str], evidence: str) -> Finding:
    """`decide` passes each estimate through its argument, so larger samples can be foreseen."""
    if (verdict := decide(narrowed)) != INCONCLUSIVE:
        return Finding(verdict, evidence)
    growth = growth_to_settle(group, lambda narrow: decide(narrow) != INCONCLUSIVE)
    return Finding(verdict, evidence, larger_sample(group, growth))


def above(estimate: Estimate, level: float = 0) -> str:
    """Holds where the whole interval is above the level, and fails where it is all below."""
    return HOLDS if estimate.low > level else FAILS if estimate.high < level else INCONCLUSIVE


def sign_of(estimate: Estimate) -> int:
    """1 or -1 where the whole interval lies on that side of zero, and otherwise 0."""
    return int(estimate.low > 0) - int(estimate.high < 0)


def opposite(verdict: str) -> str:
    return {HOLDS: FAILS, FAILS: HOLDS}.get(verdict, verdict)


def all_of(verdicts: Iterable[str]) -> str:
    """One failure decides. Short of that, every part must have been tested and hold."""
    parts = set(verdicts) or {NOT_TESTED}
    return FAILS if FAILS in parts else parts.pop() if len(parts) == 1 else INCONCLUSIVE


def any_of(verdicts: Iterable[str]) -> str:
    return opposite(all_of(map(opposite, verdicts)))
