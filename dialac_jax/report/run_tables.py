"""The tables of one run: every condition, and the monitor's trials."""

from typing import Any

import numpy as np

from dialac_jax.detection import protocol
from dialac_jax.report.run import Measured, Run, sign_of
from dialac_jax.report.tables import (
    CORRELATIONS,
    NONE,
    Table,
    interval,
    median,
    number,
    points,
    share,
)
from dialac_jax.stages.conditions import CLEAN
from dialac_jax.statistics.intervals import mean_interval

DIRECTIONS = {-1: "lower", 0: "unclear", 1: "higher"}


def scores(results: Run) -> Table:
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


def closed_loop(results: Run) -> Table:
    rows, clean = [], results.workdir.trace(CLEAN)["rewards"]
    for m in results.closed_loop:
        row = {"Condition": m.unit.label, "Score": points(m.estimate("score"))}
        row["Clean, by the same step"] = number(clean[:, : m.unit.max_steps].sum(1).mean(), ",.0f")
        row |= {"Step limit": number(m.unit.max_steps, ","), **_correlations(m)}
        row |= {"Episodes": str(len(m.rows)), "Ended early": f"{np.sum(m.column('capped') == 0)}"}
        rows.append(
            row | {"States": f"{m.states:,}", "G = 0": share(m.column("zero_gradient_share"))}
        )
    return Table("closed_loop", rows)


def offline(results: Run) -> Table:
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


def strengths(results: Run) -> Table:
    rows = []
    names = {"l1": "L1", "l2": "L2", "linf": "L∞"}
    if any(row["lpips"] is not None for m in results.measured for row in m.rows):
        names["lpips"] = "LPIPS"
    for m in results.measured[1:]:
        row = {
            "Condition": m.unit.label,
            "Mode": _mode(m),
            "Actions flipped": share(m.column("flipped_share")),
        }
        row |= {title: median(m.column(name)) for name, title in names.items()}
        rows.append(row | {"Episodes": str(len(m.rows)), "States": f"{m.states:,}"})
    return Table("perturbations", rows)


def verdicts(results: Run) -> Table:
    rows = []
    for m in results.measured:
        mean, deviation = (
            median([o[name] for o in m.outcomes], ".2f") for name in ("mean", "deviation")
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


def detectors(results: Run) -> Table:
    rows = []
    for name in protocol.detector_names(results.trials.get(CLEAN, {})):
        row = {"Detector": name, **_detection(list(results.detection(name).values()))}
        rows.append(
            row | {"False alarms on clean episodes": "{} of {}".format(*results.false_alarms(name))}
        )
    return Table("detectors", rows)


def detectors_by_condition(results: Run) -> Table:
    rows = [
        {"Detector": name, "Condition": label, **_detection([outcome])}
        for name in protocol.detector_names(results.trials.get(CLEAN, {}))
        for label, outcome in results.detection(name).items()
    ]
    return Table("detectors_by_condition", rows)


def run_tables(results: Run) -> list[Table]:
    makers = scores, closed_loop, offline, strengths, verdicts, detectors, detectors_by_condition
    return [make(results) for make in makers]


def _correlations(m: Measured) -> dict[str, str]:
    cells = {}
    for name, title in CORRELATIONS.items():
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
        "Median delay": median([delay for o in outcomes for delay in o["delays"]], "g"),
        "AUROC": f"{np.mean(aurocs):.2f}" if aurocs else NONE,
        "Alarms before the onset": str(early),
    }


def _mode(m: Measured) -> str:
    return m.unit.mode.replace("_", " ")
