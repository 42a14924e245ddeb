"""The report's tables, as text cells that the page, the terminal and the CSV files share."""

from typing import Any, NamedTuple

import numpy as np

from dialac_jax.intervals import Estimate, mean_interval
from dialac_jax.report.results import Measured, Results, sign_of
from dialac_jax.stages import protocol
from dialac_jax.stages.conditions import CLEAN

UNDETERMINED, NONE = "undetermined", "–"
DIRECTIONS = {-1: "lower", 0: "unclear", 1: "higher"}


class Table(NamedTuple):
    name: str
    rows: list[dict[str, str]]

    @property
    def columns(self) -> list[str]:
        return list(self.rows[0])


def interval(estimate: Estimate, form: str = ".2f") -> str:
    if not estimate.episodes:
        return UNDETERMINED
    mean, low, high = (format(value, form).replace("-", "−") for value in estimate[:3])
    return f"{mean} [{low}, {high}]" if estimate.episodes > 1 else mean


def three_digits(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def points(estimate: Estimate) -> str:
    return interval(estimate, ",.0f" if abs(estimate.mean) >= 100 else ".1f")


def scores(results: Results) -> Table:
    players = ((results.evaluation["policy"], results.games), ("random play", results.random_games))
    rows = [
        {
            "Player": name,
            "Score": points(mean_interval(games["scores"])),
            "Games": str(len(games["scores"])),
            "Mean steps": f"{games['steps'].mean():,.0f}",
            "Cut off by the step limit": str(games["capped"].sum()),
        }
        for name, games in players
    ]
    return Table("scores", rows)


def closed_loop(results: Results) -> Table:
    rows = []
    for m in results.closed_loop:
        row = {"Condition": m.unit.label, "Score": points(m.estimate("score")), **_correlations(m)}
        row |= {"Episodes": str(len(m.rows)), "Ended early": f"{np.sum(m.column('capped') == 0)}"}
        rows.append(
            row | {"States": f"{m.states:,}", "G = 0": _share(m.column("zero_gradient_share"))}
        )
    return Table("closed_loop", rows)


def offline(results: Results) -> Table:
    rows = []
    for m in results.offline:
        row = {
            "Condition": m.unit.label,
            "Change in ρ": interval(m.change),
            "ρ is": DIRECTIONS[sign_of(m.change)],
        }
        row |= {"Clean ρ": interval(m.estimate("clean_spearman")), **_correlations(m)}
        rows.append(row | {"Episodes": str(len(m.rows)), "States": f"{m.states:,}"})
    return Table("offline", rows)


def strengths(results: Results) -> Table:
    rows = []
    names = {"l1": "L1", "l2": "L2", "linf": "L∞"}
    if any(row["lpips"] is not None for m in results.measured for row in m.rows):
        names["lpips"] = "LPIPS"
    for m in results.measured[1:]:
        row = {
            "Condition": m.unit.label,
            "Mode": _mode(m),
            "Actions flipped": _share(m.column("flipped_share")),
        }
        row |= {title: _median(m.column(name)) for name, title in names.items()}
        rows.append(row | {"Episodes": str(len(m.rows)), "States": f"{m.states:,}"})
    return Table("perturbations", rows)


def verdicts(results: Results) -> Table:
    rows = []
    for m in results.measured:
        mean, deviation = (
            _median([o[name] for o in m.outcomes], ".2f") for name in ("mean", "deviation")
        )
        reasons = m.undetermined
        rows.append(
            {
                "Condition": m.unit.label,
                "Mode": _mode(m),
                "Perturbation present": f"{m.flagged} of {len(m.outcomes)}",
                "Undetermined": f"{len(reasons)}: {reasons[0]}" if reasons else "0",
                "Clean μ": mean,
                "Clean σ": deviation,
                "States": f"{sum(o['steps'] for o in m.outcomes):,}",
            }
        )
    return Table("algorithm1", rows)


def detectors(results: Results) -> Table:
    rows = []
    for name in protocol.detector_names(results.trials.get(CLEAN, {})):
        row = {"Detector": name, **_detection(list(results.detection(name).values()))}
        rows.append(
            row | {"False alarms on clean episodes": "{} of {}".format(*results.false_alarms(name))}
        )
    return Table("detectors", rows)


def detectors_by_condition(results: Results) -> Table:
    rows = [
        {"Detector": name, "Condition": label, **_detection([outcome])}
        for name in protocol.detector_names(results.trials.get(CLEAN, {}))
        for label, outcome in results.detection(name).items()
    ]
    return Table("detectors_by_condition", rows)


def all_tables(results: Results) -> dict[str, Table]:
    makers = scores, closed_loop, offline, strengths, verdicts, detectors, detectors_by_condition
    return {table.name: table for table in (make(results) for make in makers) if table.rows}


def as_text(table: Table, columns: list[str]) -> str:
    widths = [max(len(column), *(len(row[column]) for row in table.rows)) for column in columns]
    lines = [columns, *([row[column] for column in columns] for row in table.rows)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _correlations(m: Measured) -> dict[str, str]:
    titles = {"spearman": "Spearman ρ", "kendall": "Kendall τ-b", "pearson": "Pearson r"}
    cells = {}
    for name, title in titles.items():
        estimate = m.estimate(name)
        partly = 0 < estimate.episodes < len(m.rows)
        cells[title] = interval(estimate) + (f" in {estimate.episodes}" if partly else "")
    return cells


def _detection(outcomes: list[dict[str, Any]]) -> dict[str, str]:
    caught, episodes, early = (
        sum(o[name] for o in outcomes) for name in ("caught", "episodes", "early_alarms")
    )
    aurocs = [o["auroc"] for o in outcomes if o["auroc"] is not None]
    return {
        "Caught": f"{caught} of {episodes}",
        "Median delay": _median([delay for o in outcomes for delay in o["delays"]], "g"),
        "AUROC": f"{np.mean(aurocs):.2f}" if aurocs else NONE,
        "Alarms before the onset": str(early),
    }


def _mode(m: Measured) -> str:
    return m.unit.mode.replace("_", " ")


def _known(values: Any) -> np.ndarray:
    values = np.array(values, np.float64)
    return values[~np.isnan(values)]


def _share(values: np.ndarray) -> str:
    return f"{known.mean():.0%}" if len(known := _known(values)) else NONE


def _median(values: Any, form: str = "") -> str:
    if not len(known := _known(values)):
        return NONE
    return format(np.median(known), form) if form else three_digits(np.median(known))
