"""The audit's tables, which set the vanilla policy beside the robust."""

from collections.abc import Callable

import numpy as np

from dialac_jax.analysis.audit import AUDIT_CLAIMS, Audit, AuditClaim, Measure, Side
from dialac_jax.analysis.detection import flagged
from dialac_jax.analysis.robustness import BudgetUnit
from dialac_jax.geometry.values import Values
from dialac_jax.policy.history import trained_steps
from dialac_jax.results.records import RARELY
from dialac_jax.results.tables import Row
from dialac_jax.statistics.intervals import mean_of, median_of


def audit_tables(audit: Audit) -> dict[str, list[Row]]:
    return {
        "claims": [_claim(audit, claim) for claim in AUDIT_CLAIMS],
        "policies": list(map(_policy, audit)),
        "values": _values(audit),
        "modified_values": _modified_values(audit),
        "certified": _certified(audit),
        "attacked": _attacked(audit),
        "perturbed": _perturbed(audit),
    }


def _claim(audit: Audit, claim: AuditClaim) -> Row:
    verdict, evidence, _ = claim.judge(audit)
    return {"claim": claim.statement, "of": audit.scope, "verdict": verdict, "evidence": evidence}


def _policy(side: Side) -> Row:
    group = side.group
    return {
        "side": side.name,
        "policy": ", ".join(dict.fromkeys(run.evaluation.policy for run in group.runs)),
        "training_steps": trained_steps(group.first.history) or None,
        "score": group.score,
        "random_score": group.random_score,
        "games": sum(len(run.games.scores) for run in group.runs),
        "cut_off": sum(run.games.capped.sum() for run in group.runs),
        "spearman": group.clean(),
        "zero_gradient_share": group.clean("zero_gradient_share").mean,
    }


def _compared(audit: Audit, title: str, read: Measure) -> Row:
    cells = {side.name: side.estimate(read) for side in audit}
    return {"measure": title, **cells, "robust_less_vanilla": audit.rise(read)}


def _values(audit: Audit) -> list[Row]:
    measures: dict[str, Measure] = {
        "Area under P₂": lambda run: run.area("second"),
        "Area under Pw": lambda run: run.area("worst"),
        "τ": lambda run: run.tau,
    }
    if audit.has_q_values:
        measures |= {
            "Q(s, a*)": lambda run: run.mean(lambda v: v.best),
            "The return that followed": lambda run: np.array(list(map(mean_of, run.returns))),
            "Q(s, a*) less that return": lambda run: run.overestimate,
        }
    measures["Action gap"] = lambda run: run.mean(lambda v: v.action_gap)
    return [_compared(audit, title, read) for title, read in measures.items()]


def _modified_values(audit: Audit) -> list[Row]:
    def row(title: str, read: Callable[[Values], np.ndarray], p: float) -> Row:
        return _compared(audit, f"{title}, p = {p:g}", lambda run: run.mean(read, p))

    def normalised(place: int) -> Callable[[Values], np.ndarray]:
        return lambda values: values.normalised[place]

    gaps = [row("Action gap", lambda v: v.action_gap, p) for p in (0.1, 0.2)]
    if not audit.has_q_values:
        return gaps
    best = [row("Q(s, a*)", lambda v: v.best, p) for p in (0.1, 0.2, 0.3)]
    shares = [
        row(f"Normalised Q, {rank}", normalised(place), p)
        for p in (RARELY, 0.1)
        for place, rank in enumerate(Values._fields[:3])
    ]
    return best + gaps + shares


def _certified(audit: Audit) -> list[Row]:
    column, scale = BudgetUnit.of(audit.robust.group)
    shares = {f"{side.name}_certified": side.certified for side in audit}
    return [
        {column: epsilon * scale} | {name: by.get(epsilon) for name, by in shares.items()}
        for epsilon in audit.robust.first.facts.epsilons
    ]


def _attacked(audit: Audit) -> list[Row]:
    column, scale = BudgetUnit.of(audit.robust.group)
    kept = {f"{side.name}_kept": side.kept_under_attack for side in audit}
    return [
        {column: epsilon * scale} | {name: by.get(epsilon) for name, by in kept.items()}
        for epsilon in audit.robust.kept_under_attack
    ]


def _perturbed(audit: Audit) -> list[Row]:
    return [
        {
            "condition": m.unit.label,
            "side": side.name,
            "score": side.group.score_under(m.unit),
            "kept": side.kept(m.unit) if m.unit.function else None,
            "flipped_share": side.group.column(m.unit, "flipped_share").mean,
            "linf": median_of(m.column("linf")),
            "spearman": side.group.column(m.unit, "spearman"),
            "flagged": flagged(side.group, m.unit),
        }
        for pair in zip(*(side.group.first.closed_loop for side in audit), strict=False)
        for side, m in zip(audit, pair, strict=True)
    ]
