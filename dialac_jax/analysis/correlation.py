"""The correlation of Ω and G: in clean play, under each perturbation, and under the controls."""

from collections.abc import Iterable, Sequence

import numpy as np

from dialac_jax.analysis import published
from dialac_jax.analysis.published import DUEL, PRIOR
from dialac_jax.analysis.remedies import Remedy, growth_to_settle, larger_sample
from dialac_jax.analysis.rivals import along_trainings_of
from dialac_jax.analysis.study import Group, Study
from dialac_jax.detection import Series
from dialac_jax.results.records import CLOSED_LOOP, OFFLINE, Unit
from dialac_jax.results.run import Measured, Run
from dialac_jax.results.tables import Row
from dialac_jax.statistics.correlation import kendall, pearson, spearman
from dialac_jax.statistics.intervals import Estimate, mean_of

CORRELATIONS = {"spearman": spearman, "kendall": kendall, "pearson": pearson}
LOWER, HIGHER, NOT_LOWER, UNCLEAR = "lower", "higher", "not lower", "unclear"
SMALLEST_DROP = 0.01  # The smallest that the paper reports is 0.015.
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


def direction(change: Estimate) -> str:
    """The one reading of a change in ρ, for every table and every claim."""
    if change.high < 0:
        return LOWER
    return HIGHER if change.low > 0 else NOT_LOWER if change.low > -SMALLEST_DROP else UNCLEAR


def change_sentence(group: Group, unit: Unit) -> str:
    if not (change := group.change(unit)).episodes:
        return f"Under {unit.label}, ρ is undetermined."
    word = direction(change)
    reading = "it is unclear whether ρ is lower" if word == UNCLEAR else f"ρ is {word}"
    where = "on the same states" if unit.mode == OFFLINE else "in closed loop"
    return f"Under {unit.label}, {reading}: its mean change {where} is {change:.3f}."


def direction_remedy(group: Group, unit: Unit) -> Remedy | None:
    if direction(change := group.change(unit)) != UNCLEAR or not change.episodes:
        return None
    growth = growth_to_settle(group, lambda narrow: direction(narrow(change)) != UNCLEAR)
    return larger_sample(group, growth)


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
    """Of its Tables 3 and 4. Each row has its own baseline: clean ρ on the very same states."""
    return [
        {
            "game": group.name,
            "condition": unit.label,
            "baseline_spearman": group.paired(unit, "clean_spearman").mean,
            "perturbed_spearman": group.paired(unit, "spearman").mean,
            "change": group.change(unit),
            "direction": direction(group.change(unit)),
            "paper_change": published.change(group.game, unit.function),
            "paper_spearman": published.correlation(group.game, unit.function),
            "kendall": group.column(unit, "kendall"),
            "paper_kendall": published.correlation(group.game, unit.function, "kendall"),
            "flipped_share": group.column(unit, "flipped_share").mean,
        }
        for unit in group.units(OFFLINE, functions)
    ]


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
            "direction": direction(group.change(m.unit)),
            "clean_spearman": group.paired(m.unit, "clean_spearman"),
            **_measured(group, m),
            "spearman": group.paired(m.unit, "spearman"),
        }
        for m in run.offline
    ]


def control_row(study: Study, group: Group) -> Row:
    names = "spearman", *(f"{control}_spearman" for control in _CONTROLS)
    cells = {name: group.theory(name) for name in names}
    return {"game": group.name, **cells, "along_training": along_trainings_of(study, group.game)}


def noise_control_rows(group: Group) -> list[Row]:
    return [
        {
            "game": group.name,
            "attack": unit.label,
            "mean_l2": group.column(unit, "l2").mean,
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
