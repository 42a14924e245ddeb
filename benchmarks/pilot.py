"""How many episodes each of the study's measurements needs, by the spread in a pilot.

    make study CONFIG=pilot
    python -m benchmarks.pilot runs/pilot

A case is one measurement in one game, and under one perturbation where it has those. A size is
the smallest at which `SHARE_OF_CASES` of them have the stated precision.
"""

import itertools
import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from benchmarks.figures import record
from dialac_jax.analysis.published import PERTURBATIONS
from dialac_jax.analysis.study import read_study
from dialac_jax.results.records import OFFLINE
from dialac_jax.statistics.intervals import known, mean_interval

SHARE_OF_CASES = 0.75


class Measurement(NamedTuple):
    """`precision` is half an interval's width. `cases` gives a run's values for each episode."""

    name: str
    setting: str
    precision: float
    cases: Callable


def clean_rho(run):
    return [run.clean.column("spearman")]


def changes_in_rho(run):
    return [
        m.column("spearman") - m.column("clean_spearman")
        for m in run.measured
        if m.unit.mode == OFFLINE and m.unit.function in PERTURBATIONS
    ]


def theory(*names):
    return lambda run: [[getattr(row, name) for row in run.evaluation.theory] for name in names]


MEASUREMENTS = (
    Measurement("Clean ρ", "episodes", 0.05, clean_rho),
    Measurement("A change in ρ", "offline_episodes", 0.03, changes_in_rho),
    Measurement(
        "A share in claim 6",
        "offline_episodes",
        0.05,
        theory("convex_2", "untrained_convex_2", "ascent_rising_share"),
    ),
    Measurement(
        "A correlation in claim 6",
        "offline_episodes",
        0.05,
        theory("slope_spearman", "fixed_units_spearman"),
    ),
)


def episodes_needed(values, precision):
    """It repeats the sample, since our intervals narrow faster at first than 1/√n would say."""
    for copies in itertools.count(1):
        estimate = mean_interval(np.tile(values, copies))
        if (estimate.high - estimate.low) / 2 <= precision:
            return len(values) * copies


def row(measurement, runs):
    cases = [values for run in runs for values in measurement.cases(run) if len(known(values)) > 1]
    needed = [episodes_needed(values, measurement.precision) for values in cases]
    return {
        "measurement": measurement.name,
        "precision": f"±{measurement.precision}",
        "cases": len(cases),
        "setting": f"`evaluate.{measurement.setting}`",
        "size": int(np.quantile(needed, SHARE_OF_CASES, method="inverted_cdf")),
        "size for the worst case": max(needed),
    }


if __name__ == "__main__":
    (folder,) = sys.argv[1:]
    runs = read_study(folder).runs
    record("pilot", (row(measurement, runs) for measurement in MEASUREMENTS))
