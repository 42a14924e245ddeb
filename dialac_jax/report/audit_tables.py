"""The audit's tables. Each has a column for the vanilla policy and one for the robust."""

from collections.abc import Callable

import numpy as np

from dialac_jax.agent.pixels import GREY_LEVELS
from dialac_jax.geometry.values import Values
from dialac_jax.policy.history import trained_steps
from dialac_jax.report.audit import AUDIT_CLAIMS, Audit, Side
from dialac_jax.report.study import mean_of
from dialac_jax.report.tables import NONE, Table, interval, median, number, points, share
from dialac_jax.stages.evaluate.audit import CERTIFIED, RARELY
from dialac_jax.statistics.intervals import Estimate, mean_interval

Row = dict[str, str]


def audit_tables(audit: Audit) -> list[Table]:
    findings = [(claim.statement, *claim.judge(audit)) for claim in AUDIT_CLAIMS]
    columns = "Claim", "Verdict", "Evidence"
    return [
        Table("claims", [dict(zip(columns, finding, strict=True)) for finding in findings]),
        Table("policies", _policies(audit)),
        Table("values", _values(audit)),
        Table("modified_values", _modified_values(audit)),
        Table("certified", _certified(audit)),
        Table("perturbed", _perturbed(audit)),
    ]


def certified_shares(side: Side) -> dict[float, Estimate]:
    """By ε. Empty for a network that cannot be bounded."""
    if side.facts["uncertifiable"]:
        return {}
    shares = side.run.workdir.trace(CERTIFIED)["shares"].T
    return dict(zip(side.facts["epsilons"], map(mean_interval, shares), strict=True))


def epsilon_unit(audit: Audit) -> tuple[str, float]:
    """The name of ε on a page, and what it is multiplied by there."""
    return ("ε, in grey levels", GREY_LEVELS) if audit.robust.run.is_pixels else ("ε", 1)


def _both(audit: Audit, cell: Callable[[Side], str]) -> Row:
    return {side.name.capitalize(): cell(side) for side in audit}


def _policies(audit: Audit) -> list[Row]:
    cells: dict[str, Callable[[Side], str]] = {
        "Policy": lambda side: side.run.evaluation["policy"],
        "Training steps": lambda side: number(trained_steps(side.run.history) or None, ","),
        "Score": lambda side: points(mean_interval(side.run.games["scores"])),
        "Random play": lambda side: points(mean_interval(side.run.random_games["scores"])),
        "Games": lambda side: str(len(side.run.games["scores"])),
        "Cut off by the step limit": lambda side: str(side.run.games["capped"].sum()),
        "ρ of Ω and G": lambda side: interval(side.run.clean.estimate("spearman")),
        "States with G = 0": lambda side: share(side.run.clean.column("zero_gradient_share")),
    }
    return [{"Measure": title} | _both(audit, cell) for title, cell in cells.items()]


def _compared(audit: Audit, title: str, read: Callable[[Side], np.ndarray]) -> Row:
    cells = _both(audit, lambda side: interval(mean_interval(read(side)), ".3f"))
    return {"Measure": title} | cells | {"Robust less vanilla": interval(audit.rise(read), ".3f")}


def _values(audit: Audit) -> list[Row]:
    measures: dict[str, Callable[[Side], np.ndarray]] = {
        "Area under P₂": lambda side: side.area("second"),
        "Area under Pw": lambda side: side.area("worst"),
        "τ": lambda side: side.tau,
    }
    if audit.has_q_values:
        measures |= {
            "Q(s, a*)": lambda side: side.mean(lambda v: v.best),
            "The return that followed": lambda side: np.array(list(map(mean_of, side.returns))),
            "Q(s, a*) less that return": lambda side: side.overestimate,
        }
    measures["Action gap"] = lambda side: side.mean(lambda v: v.action_gap)
    return [_compared(audit, title, read) for title, read in measures.items()]


def _modified_values(audit: Audit) -> list[Row]:
    def row(title: str, read: Callable[[Values], np.ndarray], p: float) -> Row:
        return _compared(audit, f"{title}, p = {p:g}", lambda side: side.mean(read, p))

    def normalised(place: int) -> Callable[[Values], np.ndarray]:
        return lambda values: values.normalised[place]

    gaps = [row("Action gap", lambda v: v.action_gap, p) for p in (0.1, 0.2)]
    if not audit.has_q_values:
        return gaps
    best = [row("Q(s, a*)", lambda v: v.best, p) for p in (0.1, 0.2, 0.3)]
    return (
        best
        + gaps
        + [
            row(f"Normalised Q, {rank}", normalised(place), p)
            for p in (RARELY, 0.1)
            for place, rank in enumerate(Values._fields[:3])
        ]
    )


def _certified(audit: Audit) -> list[Row]:
    title, scale = epsilon_unit(audit)
    shares = {side.name.capitalize(): certified_shares(side) for side in audit}
    return [
        {title: f"{epsilon * scale:.3g}"}
        | {name: interval(by[epsilon], ".0%") if by else NONE for name, by in shares.items()}
        for epsilon in audit.robust.facts["epsilons"]
    ]


def _perturbed(audit: Audit) -> list[Row]:
    return [
        {
            "Condition": m.unit.label,
            "Policy": side.name,
            "Score": points(m.estimate("score")),
            "Kept": interval(mean_interval(side.kept(m.column("score"))), ".0%"),
            "Actions flipped": share(m.column("flipped_share")),
            "L∞": median(m.column("linf")),
            "Spearman ρ": interval(m.estimate("spearman")),
            "Flagged": f"{m.flagged} of {len(m.rows)}",
        }
        for pair in zip(*(side.run.closed_loop for side in audit), strict=False)
        for side, m in zip(audit, pair, strict=True)
    ]
