"""The supplement's Figures 1 to 9, and the certificates beside the score under attack."""

from collections.abc import Callable

import numpy as np

from dialac_jax.analysis.audit import Audit, Side
from dialac_jax.analysis.charts.chart import Chart, Panel, along_steps, with_intervals
from dialac_jax.analysis.charts.of_robustness import SHARE_LIMITS
from dialac_jax.analysis.robustness import BudgetUnit
from dialac_jax.geometry.values import Values
from dialac_jax.results.records import RARELY, SHARES
from dialac_jax.statistics.intervals import Estimate

_MODIFIED = "This is the first game, with the second-best action at that share of the steps."


def audit_charts(audit: Audit) -> list[Chart]:
    def of_q(panels: list[Panel]) -> list[Panel]:
        return panels if audit.has_q_values else []

    drops = "The drop is the share of the score that is lost. Bars are 95% intervals."
    numbered = [("The performance drop against p", drops, list(map(_drops, audit)))]
    for p in (0.1, 0.2, 0.3):
        best = _along(audit, "Q(s, a*)", lambda v: v.best, p)
        numbered.append((f"Q(s, a*) at p = {p:g}", _MODIFIED, of_q([best])))
    for p in (0.0, 0.1, 0.2):
        gap = _along(audit, "action gap", lambda v: v.action_gap, p)
        numbered.append((f"The action gap at p = {p:g}", _MODIFIED, [gap]))
    for p in (RARELY, 0.1):
        normalised = of_q([_normalised(side, p) for side in audit])
        numbered.append((f"Normalised Q at p = {p:g}", _MODIFIED, normalised))
    return [
        *(
            Chart(
                f"figure{n}", f"{title} (the supplement's Figure {n})", caption, panels, shared_y=2
            )
            for n, (title, caption, panels) in enumerate(numbered, 1)
        ),
        Chart(
            "truth",
            "Q(s, a*) and the return that followed",
            "This is the first game. States too near the step limit have no return.",
            list(map(_truth, audit)) if audit.has_q_values else [],
            shared_y=2,
        ),
        Chart(
            "certified",
            "Certificates and the score kept, against the budget",
            "The score is under the worst of the attacks. Bars are 95% intervals.",
            _against_the_budget(audit),
        ),
    ]


def _drops(side: Side) -> Panel:
    ranks = {"second": "P₂: second-best action", "worst": "Pw: worst action"}
    marks = [with_intervals("curve", label, SHARES, side.drops(r)) for r, label in ranks.items()]
    return Panel(side.name, "share of modified steps p", "mean performance drop", marks)


def _along(audit: Audit, title: str, read: Callable[[Values], np.ndarray], share: float) -> Panel:
    marks = [along_steps(side.name, read(side.first.values(share)[0])) for side in audit]
    return Panel("", "step", title, marks)


def _normalised(side: Side, share: float) -> Panel:
    marks = list(map(along_steps, Values._fields[:3], side.first.values(share)[0].normalised))
    return Panel(side.name, "step", "Q over Σ|Q|", marks)


def _truth(side: Side) -> Panel:
    best = np.asarray(side.first.values()[0].best)
    returns = side.first.returns[0, : len(best)]
    marks = along_steps("Q(s, a*)", best), along_steps("the return", returns)
    return Panel(side.name, "step", "value, in training's units", marks)


def _against_the_budget(audit: Audit) -> list[Panel]:
    unit = BudgetUnit.of(audit.robust.group)

    def panel(title: str, by_side: list[dict[float, Estimate]]) -> Panel:
        marks = [
            with_intervals("curve", side.name, [unit.scale * e for e in own], [*own.values()])
            for side, own in zip(audit, by_side, strict=True)
        ]
        budgets = sorted({unit.scale * epsilon for own in by_side for epsilon in own})
        return Panel("", unit.title, title, marks, budgets=budgets)

    certified = panel("share of states certified", [side.certified for side in audit])
    kept = panel("share of the score kept", [side.kept_under_attack for side in audit])
    return [each for each in (certified._replace(y_limits=SHARE_LIMITS), kept) if each.budgets]
