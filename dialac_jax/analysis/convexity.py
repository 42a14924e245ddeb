"""The paper's theory: its identity and bound, steepest ascent, and whether Ω is convex."""

import functools
from collections.abc import Callable

import numpy as np

from dialac_jax.analysis.correlation import rank_correlations
from dialac_jax.analysis.study import Group
from dialac_jax.files import Json, as_record
from dialac_jax.results.records import CLEAN, CORNERS, OFFLINE, TheoryRow
from dialac_jax.results.tables import Row
from dialac_jax.results.traces import Examined, Pair
from dialac_jax.statistics.intervals import Estimate, known, mean_of, median_of

_FLAT = 1e-5  # A gap under this share of the mean Ω is rounding.
_NOTHING_LEFT = 1e-3  # The same, of the spread that a control leaves.


def gap_cells(pair: Pair, episode: int) -> Json:
    """The mean gap, and the share of points under the chord. Points on it count for neither."""
    cells: Json = {}
    for corners, all_gaps in pair.gaps.items():
        gaps = all_gaps[episode][np.abs(all_gaps[episode]) > _FLAT]
        cells |= {f"gap_{corners}": mean_of(gaps), f"convex_{corners}": mean_of(gaps > 0)}
    return cells


def theory_rows(trace: Examined) -> list[TheoryRow]:
    """One for each episode."""
    own = trace.series()
    variants = {
        "spearman": own,
        "untrained_spearman": trace.series(trace.untrained),
        "nonzero_spearman": own._replace(mask=own.mask & (own.grad_norm > 0)),
        "slope_spearman": own._replace(grad_norm=trace.slope_grad_norm),
    }
    for factor, grad_norm in trace.rescaled.items():
        variants[f"times_{factor}_spearman"] = own._replace(grad_norm=grad_norm)
    columns = {name: rank_correlations(pairs).tolist() for name, pairs in variants.items()}
    columns |= _beside_active_units(trace, np.array(columns["spearman"]))
    rows = []
    for i in range(len(trace.steps)):
        untrained = {f"untrained_{name}": x for name, x in gap_cells(trace.untrained, i).items()}
        cells = {name: column[i] for name, column in columns.items()} | _checks(trace, i)
        cells |= gap_cells(trace, i) | untrained
        rows.append(as_record("A row of theory.csv", {"episode": i, **cells}, TheoryRow))
    return rows


def _beside_active_units(trace: Examined, rho: np.ndarray) -> Json:
    """How Ω and G each rank with the number of active units, and their partial ρ given it."""
    if trace.active_units is None:
        return {}
    own = trace.series()
    with_omega = rank_correlations(own._replace(grad_norm=trace.active_units))
    with_g = rank_correlations(own._replace(advantage=trace.active_units))
    unexplained = np.sqrt((1 - with_omega**2) * (1 - with_g**2))
    unexplained = np.where(unexplained > _NOTHING_LEFT, unexplained, np.nan)
    partial = (rho - with_omega * with_g) / unexplained
    return {
        "units_advantage_spearman": with_omega.tolist(),
        "units_grad_norm_spearman": with_g.tolist(),
        "fixed_units_spearman": partial.clip(-1, 1).tolist(),
    }


def _checks(trace: Examined, episode: int) -> Json:
    # Padding, and states where the advantage stream is dead, have no direction to compare.
    live = episode, trace.advantage_grad_norm[episode] > 0
    growth = trace.ascent[live][:, -1] / trace.ascent[live][:, 0]
    with np.errstate(invalid="ignore", divide="ignore"):
        tightness = trace.distance[live] / trace.bound[live]
    return {
        "identity_error": _largest(trace.identity_error[live]),
        "unevenness": median_of(trace.unevenness[live]),
        "tightness": median_of(tightness),
        "relative_distance": median_of(trace.distance[live] / trace.advantage_grad_norm[live]),
        "ascent_growth": median_of(growth),
        "ascent_rising_share": mean_of(growth > 1 + _FLAT),
    }


def theory_summary(group: Group) -> Row:
    errors = group.values(lambda run: [row.identity_error for row in run.evaluation.theory])
    names = "unevenness", "tightness", "relative_distance", "ascent_rising_share", "ascent_growth"
    cells = {name: group.theory(name) for name in names}
    return {"game": group.name, "identity_error": _largest(np.concatenate(errors)), **cells}


def clean_rows(group: Group) -> list[Row]:
    return [
        _convexity(group, CLEAN, group.theory),
        _convexity(group, "clean, untrained", lambda name: group.theory(f"untrained_{name}")),
    ]


def perturbed_rows(group: Group) -> list[Row]:
    units = group.units(OFFLINE)
    return [_convexity(group, u.label, functools.partial(group.column, u)) for u in units]


def _convexity(group: Group, label: str, read: Callable[[str], Estimate]) -> Row:
    names = *(f"convex_{k}" for k in CORNERS), f"gap_{CORNERS[0]}", f"gap_{CORNERS[-1]}"
    return {"game": group.name, "between": label} | {name: read(name) for name in names}


def _largest(values: np.ndarray) -> float:
    return float(max(known(values), default=np.nan))
