"""Each agent's score, flips and certificates against the budget."""

from dialac_jax.analysis.charts.chart import Chart, Marks, Panel, with_intervals
from dialac_jax.analysis.robustness import BudgetUnit, robustness_rows
from dialac_jax.analysis.study import Study
from dialac_jax.statistics.intervals import UNKNOWN

SHARE_LIMITS = (-0.03, 1.03)
_SCORES = {"score": "mean score under attack", "greedy_worst_case": "mean greedy worst case"}
_SHARES = {
    "flipped_share": "share of states flipped",
    "certified_share": "share of states certified",
}


def robustness_chart(study: Study) -> Chart:
    unit, tables = BudgetUnit.of(study.groups[0]), list(map(robustness_rows, study.groups))
    budgets = sorted({row[unit.column] for rows in tables for row in rows[1:]})

    def panel(measure: str, title: str) -> Panel:
        marks = []
        for clean, *attacked in tables:
            x, y = [row[unit.column] for row in attacked], [row[measure] for row in attacked]
            marks.append(with_intervals("curve", clean["agent"], x, [e or UNKNOWN for e in y]))
            if measure in _SCORES:
                marks.append(Marks("level", clean["agent"], y=clean["score"].mean))
        limits = SHARE_LIMITS if measure in _SHARES else None
        return Panel("", unit.title, title, marks, y_limits=limits, budgets=budgets)

    return Chart(
        "robustness",
        "Each agent against the budget",
        "Bars are 95% intervals, and dotted lines are the mean scores of clean play.",
        [panel(measure, title) for measure, title in (_SCORES | _SHARES).items()],
        columns=2,
        shared_y=2,
    )
