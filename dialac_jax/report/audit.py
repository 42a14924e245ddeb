"""The audit's measures of a vanilla and a robust policy, and the verdicts that follow from them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dialac_jax.errors import DialacError
from dialac_jax.files import Arrays, Json
from dialac_jax.geometry.values import Values
from dialac_jax.play.episode import RANKS
from dialac_jax.report.run import Measured, Run
from dialac_jax.report.study import Study, mean_of
from dialac_jax.report.tables import interval
from dialac_jax.report.verdicts import NOT_TESTED, Finding, above, all_of, any_of, opposite
from dialac_jax.stages.evaluate.audit import SHARES, modified_trace, true_returns
from dialac_jax.statistics.intervals import (
    Estimate,
    difference_interval,
    mean_interval,
    ratio_terms,
)

VANILLA, ROBUST = SIDES = "vanilla", "robust"
KEPT = 0.8  # A defence is broken where it keeps less of its clean score.


class Side(NamedTuple):
    """One policy. Its measures are arrays with a value for each episode."""

    name: str
    run: Run
    minimum_score: float

    @property
    def facts(self) -> Json:
        return self.run.evaluation["audit"]

    def trace(self, rank: str = "second", share: float = 0.0) -> Arrays:
        return self.run.workdir.trace(modified_trace(rank, share))

    def values(self, share: float = 0.0) -> list[Values]:
        """Along each episode in which the second-best action is taken at this share of steps."""
        arrays = self.trace("second", share)
        return [
            Values(*(arrays[name][i, :steps] for name in Values._fields))
            for i, steps in enumerate(arrays["steps"])
        ]

    def mean(self, read: Callable[[Values], np.ndarray], share: float = 0.0) -> np.ndarray:
        return np.array([read(values).mean() for values in self.values(share)])

    def kept(self, scores: np.ndarray) -> np.ndarray:
        """The share of its clean score, counted from the game's minimum."""
        base = self.run.clean.column("score")
        return ratio_terms(scores - self.minimum_score, base - self.minimum_score)

    def drops(self, rank: str) -> np.ndarray:
        """P at each of `SHARES`: (shares, episodes)."""
        return 1 - self.kept(np.array([self.trace(rank, share)["scores"] for share in SHARES]))

    def area(self, rank: str) -> np.ndarray:
        return np.trapezoid(self.drops(rank), SHARES, axis=0)

    @property
    def tau(self) -> np.ndarray:
        return self.area("second") - self.area("worst")

    @property
    def returns(self) -> np.ndarray:
        """(episodes, steps), with NaN where it does not count."""
        return true_returns(self.trace(), self.facts["units"])

    @property
    def overestimate(self) -> np.ndarray:
        return np.array([mean_of(row) for row in self.trace()["best"] - self.returns])

    def under(self, functions: tuple[str, ...]) -> list[Measured]:
        return [m for m in self.run.closed_loop if m.unit.function in functions]

    @property
    def under_shifts(self) -> list[Measured]:
        return [m for m in self.run.closed_loop if m.unit.is_shift]


class Audit(NamedTuple):
    vanilla: Side
    robust: Side

    @property
    def has_q_values(self) -> bool:
        """An actor's logits rank its actions, but their level is no estimate of a return."""
        return not any(side.run.is_actor for side in self)

    def rise(self, read: Callable[[Side], np.ndarray]) -> Estimate:
        return difference_interval(read(self.robust), read(self.vanilla))


def is_audit(study: Study) -> bool:
    listed = sorted(status.entry.label for status in study.statuses)
    return listed == sorted(SIDES) and "audit" in study.runs[0].evaluation


def read_audit(study: Study) -> Audit:
    runs = {group.label: group.first for group in study.groups}
    if len(runs) < len(SIDES):
        raise DialacError(f"An audit needs both policies, and {study.warnings[0]}")
    minimum = runs[ROBUST].evaluation["audit"]["minimum_score"]
    if minimum is None:
        played = (
            run.workdir.trace(modified_trace(rank, share))["scores"]
            for run in runs.values()
            for rank in RANKS
            for share in SHARES
        )
        minimum = min(0.0, *(scores.min() for scores in played))
    return Audit(*(Side(name, runs[name], minimum) for name in SIDES))


class AuditClaim(NamedTuple):
    statement: str
    rule: str
    judge: Callable[[Audit], Finding]


def _compared(
    symbol: str, read: Callable[[Side], np.ndarray], positive: bool
) -> Callable[[Audit], Finding]:
    def judge(audit: Audit) -> Finding:
        vanilla, robust = (mean_interval(read(side)) for side in audit)
        return Finding(
            all_of(map(above, [audit.rise(read), *[robust] * positive])),
            f"{symbol} is {interval(robust, '.3f')} for robust and {interval(vanilla, '.3f')} for "
            f"vanilla. The difference is {interval(audit.rise(read), '.3f')}.",
        )

    return judge


def _overestimates(audit: Audit) -> Finding:
    if not audit.has_q_values:
        return Finding(NOT_TESTED, "An actor's logits are not estimates of its return.")
    return _compared("Q less the return", lambda side: side.overestimate, positive=True)(audit)


def _shifts_break_it(audit: Audit) -> Finding:
    vanilla, robust = (
        {m.unit.label: mean_interval(side.kept(m.column("score"))) for m in side.under_shifts}
        for side in audit
    )
    verdict = any_of(opposite(above(kept, KEPT)) for kept in robust.values())
    if not robust:
        return Finding(verdict, "No shift ran in closed loop.")
    worst = min(robust, key=lambda label: robust[label].mean)
    return Finding(
        verdict,
        f"It keeps least of its score under {worst}: {interval(robust[worst], '.0%')}. "
        f"Vanilla keeps {interval(vanilla[worst], '.0%')} there.",
    )


AUDIT_CLAIMS = (
    AuditClaim(
        "Robust training misranks the other actions.",
        "The intervals of its τ, and of its τ less vanilla's, are above 0.",
        _compared("τ", lambda side: side.tau, positive=True),
    ),
    AuditClaim(
        "It overestimates Q(s, a*).",
        "The intervals of its Q(s, a*) less the return that followed, and of that less vanilla's, "
        "are above 0.",
        _overestimates,
    ),
    AuditClaim(
        "It widens the action gap.",
        "The interval of its mean action gap less vanilla's is above 0.",
        _compared("The gap", lambda side: side.mean(lambda v: v.action_gap), positive=False),
    ),
    AuditClaim(
        "Natural shifts break it (DIAL-AC's claim).",
        f"Under some shift, the interval of the share of its score that it keeps is below "
        f"{KEPT:.0%}. It fails if all are above.",
        _shifts_break_it,
    ),
)
