"""The audit's measures of vanilla and robust policies, and the verdicts that follow from them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from msgspec.structs import asdict

from dialac_jax.analysis.harm import score_kept
from dialac_jax.analysis.remedies import Narrow, Remedy
from dialac_jax.analysis.returns import true_returns
from dialac_jax.analysis.robustness import budgets, worst_attack
from dialac_jax.analysis.scores import weakness
from dialac_jax.analysis.study import Group, Study
from dialac_jax.analysis.verdicts import (
    NOT_TESTED,
    Finding,
    above,
    all_of,
    any_of,
    finding,
    opposite,
)
from dialac_jax.errors import DialacError
from dialac_jax.geometry.values import Values
from dialac_jax.play.episode import RANKS
from dialac_jax.policy.history import trained_steps
from dialac_jax.results.records import (
    CERTIFIED,
    CLOSED_LOOP,
    SHARES,
    AuditFacts,
    Unit,
    modified_trace,
)
from dialac_jax.results.run import Run
from dialac_jax.results.traces import Certified, Ranked
from dialac_jax.statistics.intervals import (
    SHARE,
    Estimate,
    mean_of,
    nested_mean,
    ratio_terms,
    unpaired,
)

VANILLA, ROBUST = SIDES = "vanilla", "robust"
KEPT = 0.8  # A defence is broken where it keeps less of its clean score.


class Audited(NamedTuple):
    """One run. Its measures are arrays with a value for each episode."""

    run: Run
    minimum_score: float

    @property
    def facts(self) -> AuditFacts:
        assert self.run.evaluation.audit
        return self.run.evaluation.audit

    def trace(self, rank: str = "second", share: float = 0.0) -> Ranked:
        return self.run.trace(modified_trace(rank, share), Ranked)

    def values(self, share: float = 0.0) -> list[Values]:
        """Along each episode in which the second-best action is taken at this share of steps."""
        trace = self.trace("second", share)
        return [
            Values(*(getattr(trace, name)[i, :steps] for name in Values._fields))
            for i, steps in enumerate(trace.steps)
        ]

    def mean(self, read: Callable[[Values], np.ndarray], share: float = 0.0) -> np.ndarray:
        return np.array([read(values).mean() for values in self.values(share)])

    def drops(self, rank: str) -> np.ndarray:
        """P at each of `SHARES`: (shares, episodes). Scores count from the game's minimum."""
        scores = np.array([self.trace(rank, share).scores for share in SHARES]) - self.minimum_score
        return 1 - ratio_terms(scores, scores[0])

    def area(self, rank: str) -> np.ndarray:
        return np.trapezoid(self.drops(rank), SHARES, axis=0)

    @property
    def tau(self) -> np.ndarray:
        return self.area("second") - self.area("worst")

    @property
    def returns(self) -> np.ndarray:
        """(episodes, steps), with NaN where it does not count."""
        return true_returns(self.trace(), self.facts.units)

    @property
    def overestimate(self) -> np.ndarray:
        return np.array([mean_of(row) for row in self.trace().best - self.returns])


Measure = Callable[[Audited], np.ndarray]


class Side(NamedTuple):
    """The vanilla runs or the robust: one for each seed."""

    name: str
    group: Group
    minimum_score: float

    @property
    def runs(self) -> list[Audited]:
        return [Audited(run, self.minimum_score) for run in self.group.runs]

    @property
    def first(self) -> Audited:
        return self.runs[0]

    def estimate(self, read: Measure) -> Estimate:
        return nested_mean(list(map(read, self.runs)))

    def drops(self, rank: str) -> list[Estimate]:
        by_run = [run.drops(rank) for run in self.runs]
        return [nested_mean(by_share) for by_share in zip(*by_run, strict=True)]

    def kept(self, unit: Unit) -> Estimate:
        """The share of clean play's score by the same step."""
        return score_kept(self.group, unit, self.minimum_score)

    @property
    def kept_under_attack(self) -> dict[float, Estimate]:
        """By ε, under the worst of the attacks."""
        worst = {epsilon: worst_attack(self.group, epsilon) for epsilon in budgets(self.group)}
        return {epsilon: self.kept(unit) for epsilon, unit in worst.items() if unit}

    @property
    def certified(self) -> dict[float, Estimate]:
        """By ε. Empty for a network that cannot be bounded."""
        if any(run.facts.uncertifiable for run in self.runs):
            return {}
        by_run = [run.trace(CERTIFIED, Certified).shares.T for run in self.group.runs]
        estimates = [nested_mean(shares, SHARE) for shares in zip(*by_run, strict=True)]
        return dict(zip(self.first.facts.epsilons, estimates, strict=True))


class Audit(NamedTuple):
    vanilla: Side
    robust: Side

    @property
    def has_q_values(self) -> bool:
        """An actor's logits rank its actions, but their level is no estimate of a return."""
        return not any(side.group.first.is_actor for side in self)

    @property
    def scope(self) -> str:
        """What the verdicts are about. One agent a side says nothing of a way of training."""
        vanilla, robust = (len(side.group.policies.runs) for side in self)
        return (
            "this pair"
            if vanilla == robust == 1
            else f"{vanilla} vanilla and {robust} robust policies"
        )

    def rise(self, read: Measure) -> Estimate:
        return unpaired(list(map(read, self.robust.runs)), list(map(read, self.vanilla.runs)))


def is_audit(study: Study) -> bool:
    listed = {status.entry.label for status in study.statuses}
    games = {status.entry.game for status in study.statuses}
    return listed == set(SIDES) and len(games) == 1 and bool(study.runs[0].evaluation.audit)


def read_audit(study: Study) -> Audit:
    groups = {group.label: group for group in study.groups}
    if len(groups) < len(SIDES):
        raise DialacError(f"An audit needs both policies, and {study.warnings[0]}")
    runs = [Audited(run, 0) for run in study.runs]
    minimum = runs[0].facts.minimum_score
    if minimum is None:
        played = (run.trace(rank, share) for run in runs for rank in RANKS for share in SHARES)
        minimum = min(0.0, *(trace.scores.min() for trace in played))
    return Audit(*(Side(name, groups[name], minimum) for name in SIDES))


def cautions(audit: Audit) -> list[str]:
    """What could make the comparison unfair."""
    lines = []
    for side in audit:
        name, facts = f"The {side.name} policy", side.first.facts
        if weak := weakness(side.group.score, side.group.random_score, side.group.first.history):
            lines.append(weak.replace("This policy", name))
        if facts.uncertifiable:
            lines.append(f"{name} has no certificates. {facts.uncertifiable}")
        if side.group.first.is_actor:
            lines.append(
                f"{name} is an actor, whose logits stand in for Q-values. Q(s, a*), its "
                "overestimation and normalised Q need true ones, and are left out."
            )
        elif facts.units_assumed:
            units = ", ".join(f"train.{k} = {v}" for k, v in asdict(facts.units).items())
            lines.append(f"{name} does not record its training. Its returns assume {units}.")
    vanilla, robust = (
        asdict(side.first.facts.units) | {"training steps": trained_steps(side.group.first.history)}
        for side in audit
    )
    if unlike := [name for name in vanilla if vanilla[name] != robust[name]]:
        lines.append(f"The two also differ in {', '.join(unlike)}.")
    return lines


class AuditClaim(NamedTuple):
    statement: str
    rule: str
    source: str
    judge: Callable[[Audit], Finding]


def _compared(symbol: str, read: Measure, positive: bool) -> Callable[[Audit], Finding]:
    def judge(audit: Audit) -> Finding:
        vanilla, robust = (side.estimate(read) for side in audit)
        rise = audit.rise(read)
        parts = [rise, robust] if positive else [rise]
        return finding(
            audit.robust.group,
            lambda narrow: all_of(above(narrow(part)) for part in parts),
            f"The mean {symbol} is {robust:.3f} for the robust policy and {vanilla:.3f} for the "
            f"vanilla one. The difference is {rise:.3f}.",
        )

    return judge


def _overestimates(audit: Audit) -> Finding:
    if not audit.has_q_values:
        return Finding(NOT_TESTED, "An actor's logits are not estimates of its return.")
    return _compared(
        "of Q less the return that followed", lambda run: run.overestimate, positive=True
    )(audit)


def _shifts_break_it(audit: Audit) -> Finding:
    vanilla, robust = (
        {unit.label: side.kept(unit) for unit in side.group.units(CLOSED_LOOP) if unit.is_shift}
        for side in audit
    )
    if not robust:
        remedy = Remedy("The experiment named audit has three. They need an image.")
        return Finding(NOT_TESTED, "No shift ran in closed loop.", remedy)

    def decide(narrow: Narrow) -> str:
        return any_of(opposite(above(narrow(kept), KEPT)) for kept in robust.values())

    worst = min(robust, key=lambda label: robust[label].mean)
    return finding(
        audit.robust.group,
        decide,
        f"The robust policy keeps least of its mean score under {worst}, where it keeps "
        f"{robust[worst]:.0%}. The vanilla one keeps {vanilla[worst]:.0%} there.",
    )


AUDIT_CLAIMS = (
    AuditClaim(
        "The robust policy misranks the other actions.",
        "The intervals of its τ, and of its τ less vanilla's, are above 0.",
        "values",
        _compared("τ", lambda run: run.tau, positive=True),
    ),
    AuditClaim(
        "It overestimates Q(s, a*).",
        "The intervals of its Q(s, a*) less the return that followed, and of that less vanilla's, "
        "are above 0.",
        "values",
        _overestimates,
    ),
    AuditClaim(
        "It has the wider action gap.",
        "The interval of its mean action gap less vanilla's is above 0.",
        "values",
        _compared("gap", lambda run: run.mean(lambda v: v.action_gap), positive=False),
    ),
    AuditClaim(
        "Natural shifts break it (DIAL-AC's claim).",
        f"Under some shift, the interval of the share that it keeps of its clean score by the same "
        f"step is below {KEPT:.0%}. It fails if all are above.",
        "perturbed",
        _shifts_break_it,
    ),
)
