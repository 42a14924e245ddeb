"""The correlation of Ω and G: in clean play, under each perturbation, and under the controls."""

from collections.abc import Iterable, Sequence

import numpy as np

from dialac_jax.analysis import published
from dialac_jax.analysis.published import DUEL, PRIOR
from dialac_jax.analysis.study import Group, Study
from dialac_jax.analysis.verdicts import sign_of
from dialac_jax.detection import Series
from dialac_jax.policy.history import training_curve
from dialac_jax.results.records import CLOSED_LOOP, OFFLINE, Unit
from dialac_jax.results.run import Measured, Run
from dialac_jax.results.tables import Row
from dialac_jax.statistics.correlation import kendall, pearson, spearman
from dialac_jax.statistics.intervals import CORRELATION, mean_of

CORRELATIONS = {"spearman": spearman, "kendall": kendall, "pearson": pearson}
DIRECTIONS = {-1: "lower", 0: "unclear", 1: "higher"}
_CONTROLS = ("untrained", "tenth", "tenfold", "hundredfold", "slope", "nonzero")


def correlations(
    pairs: Series, names: tuple[str, ...] = tuple(CORRELATIONS)
) -> dict[str, np.ndarray]:
    """For each episode."""
    # Rounding the width up lets traces of similar length share one compiled function.
    padded = [np.pad(x, ((0, 0), (0, -x.shape[1] % 256))) for x in pairs]
    return {
        name: np.array([CORRELATIONS[name](*row) for row in zip(*padded, strict=True)])
        for name in names
    }


def rank_correlations(pairs: Series) -> np.ndarray:
    return correlations(pairs, ("spearman",))["spearman"]


def clean_row(group: Group) -> Row:
    """Of the paper's Table 1."""
    cells = _beside_the_papers(group, group.first.clean.unit, group.algorithm or DUEL, CORRELATIONS)
    sample = {"seeds": len(group.runs), "episodes": len(group.first.clean.rows)}
    return {"game": group.name} | cells | sample


def rival_rows(study: Study) -> list[Row]:
    """Its Table 2: the games that have both a Duel and a Prior agent."""
    games = [{g.game for g in study.groups if g.algorithm == kind} for kind in (DUEL, PRIOR)]
    return [
        {"game": group.name, "agent": group.algorithm, "score": group.score}
        | _beside_the_papers(group, group.first.clean.unit, group.algorithm, CORRELATIONS)
        | {"training_seeds": len(group.policies.runs)}
        for group in study.groups
        if group.algorithm and group.game in games[0] & games[1]
    ]


def perturbed_rows(group: Group, functions: Sequence[str]) -> list[Row]:
    """Of its Tables 3 and 4, after a row of clean play."""

    def row(unit: Unit, theirs: str) -> Row:
        cells = _beside_the_papers(group, unit, theirs, ("spearman", "kendall"))
        return {"game": group.name, "condition": unit.label} | cells

    rows = [
        row(unit, unit.function)
        | {
            "change": group.change(unit),
            "paper_change": published.change(group.game, unit.function),
            "flipped_share": group.column(unit, "flipped_share").mean,
        }
        for unit in group.units(OFFLINE, functions)
    ]
    return rows and [dict.fromkeys(rows[0]) | row(group.first.clean.unit, DUEL), *rows]


def closed_loop_rows(run: Run) -> list[Row]:
    group = Group.of(run)
    return [
        {
            "condition": m.unit.label,
            "score": group.score_under(m.unit),
            "clean_score": run.clean.played.scores_by(m.unit.max_steps or 0).mean(),
            "step_limit": m.unit.max_steps,
            **_measured(group, m),
            "ended_early": np.sum(~m.played.capped),
            "zero_gradient_share": mean_of(m.column("zero_gradient_share")),
        }
        for m in run.closed_loop
    ]


def offline_rows(run: Run) -> list[Row]:
    group = Group.of(run)
    return [
        {
            "condition": m.unit.label,
            "change": group.change(m.unit),
            "direction": DIRECTIONS[sign_of(group.change(m.unit))],
            "clean_spearman": group.column(m.unit, "clean_spearman"),
            **_measured(group, m),
        }
        for m in run.offline
    ]


def control_row(group: Group) -> Row:
    names = "spearman", *(f"{control}_spearman" for control in _CONTROLS)
    along = group.estimate(lambda run: [_along_training(run)], CORRELATION)
    cells = {name: group.theory(name) for name in names}
    return {"game": group.name, **cells, "along_training": along}


def noise_control_rows(group: Group) -> list[Row]:
    return [
        {
            "game": group.name,
            "attack": unit.label,
            "l2": group.column(unit, "l2").mean,
            "change": group.change(unit),
            "change_under_noise": group.change(unit, "noise_spearman"),
        }
        for unit in group.units(OFFLINE)
        if not unit.is_shift
    ]


def replay_control_rows(group: Group) -> list[Row]:
    return [
        {
            "game": group.name,
            "attack": unit.label,
            "change": group.change(unit),
            "change_when_replayed": group.change(unit, "replayed_spearman"),
        }
        for unit in group.units(CLOSED_LOOP)
        if not unit.is_shift
    ]


def _beside_the_papers(group: Group, unit: Unit, theirs: str, names: Iterable[str]) -> Row:
    cells: Row = {}
    for name in names:
        cells[name] = group.column(unit, name)
        cells[f"paper_{name}"] = published.correlation(group.game, theirs, name)
    return cells


def _measured(group: Group, m: Measured) -> Row:
    return {name: group.column(m.unit, name) for name in CORRELATIONS} | {
        "episodes": len(m.rows),
        "undetermined": np.isnan(m.column("spearman")).sum(),
        "states": int(m.column("steps").sum()),
    }


def _along_training(run: Run) -> float:
    """The rank correlation of ρ and the score over the validations."""
    # SciPy's, because a sweep's launcher must not take a device. It is slow to import.
    import scipy.stats

    curve = [(p["spearman"], p["score"]) for p in training_curve(run.history) if p["spearman"]]
    if len(curve) < 3 or not np.ptp(curve, axis=0).all():
        return np.nan
    return scipy.stats.spearmanr(curve).statistic
