"""Claims 3 and 4 by strength: where ρ falls as far as published, and what that costs in play."""

from collections.abc import Iterable

from dialac_jax.analysis import published
from dialac_jax.analysis.harm import harm_of, score_lost
from dialac_jax.analysis.overview import NOT_PLAYED
from dialac_jax.analysis.strengths import strength_text, unit_settings
from dialac_jax.analysis.study import Group
from dialac_jax.analysis.verdicts import HOLDS, above, any_of, opposite
from dialac_jax.results.records import CLOSED_LOOP, OFFLINE, Unit
from dialac_jax.results.tables import Row
from dialac_jax.statistics.intervals import UNKNOWN, Estimate


def falls_as_far(changes: Iterable[Estimate], theirs: float) -> str:
    """At any of one perturbation's strengths."""
    return any_of(opposite(above(change, theirs)) for change in changes)


def weakest_first(group: Group, function: str) -> list[Unit]:
    """By how far each moved the observation, since a lower JPEG quality is the stronger."""
    units = (unit for unit in group.units(OFFLINE, [function]) if group.change(unit).episodes)
    return sorted(units, key=lambda unit: group.column(unit, "l2").mean)


def drop_rows(group: Group, functions: Iterable[str] = published.PERTURBATIONS) -> list[Row]:
    """A row for each that ran offline, in a game of the paper."""
    theirs = {function: published.change(group.game, function) for function in functions}
    return [
        _drop_row(group, units, change)
        for function, change in theirs.items()
        if change is not None and (units := weakest_first(group, function))
    ]


def _drop_row(group: Group, units: list[Unit], theirs: float) -> Row:
    """Of the weakest strength that reaches their drop, or else of the one that comes nearest."""
    reaching = (unit for unit in units if falls_as_far([group.change(unit)], theirs) == HOLDS)
    unit = next(reaching, None) or min(units, key=lambda unit: group.change(unit).mean)
    played = next((each for each in group.units(CLOSED_LOOP) if each.label == unit.label), None)
    return {
        "game": group.name,
        "condition": unit.condition,
        "as_far": falls_as_far(map(group.change, units), theirs),
        "at_strength": strength_text(group.first, unit_settings(group.first, unit)),
        "change": group.change(unit),
        "paper_change": theirs,
        "score_lost": score_lost(group, played) if played else UNKNOWN,
        "harm": harm_of(group, played) if played else NOT_PLAYED,
    }
