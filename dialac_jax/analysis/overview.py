"""Each perturbation as a whole: what it costs, how it moves ρ, and what caught it."""

import collections
import math
from typing import NamedTuple

from dialac_jax.analysis.correlation import change_sentence, direction, direction_remedy
from dialac_jax.analysis.detection import detector_condition_rows, flagged
from dialac_jax.analysis.harm import HARMLESS, HARMS, UNCLEAR, harm_of, harm_statement, score_lost
from dialac_jax.analysis.strengths import (
    are_as_strong,
    strength_text,
    trial_settings,
    unit_settings,
)
from dialac_jax.analysis.study import Group
from dialac_jax.analysis.verdicts import Statement
from dialac_jax.analysis.wording import listing
from dialac_jax.results.records import CLOSED_LOOP, MODES, OFFLINE, Unit
from dialac_jax.results.tables import Row
from dialac_jax.statistics.intervals import UNKNOWN

NOT_PLAYED, NOT_TRIED, BY_NONE = "not played", "not tried", "none"
_BY_HARM = (HARMS, UNCLEAR, HARMLESS, NOT_PLAYED)


class Tally(NamedTuple):
    """One detector under one perturbation, over a group's seeds."""

    caught: int = 0
    episodes: int = 0


class Impact(NamedTuple):
    """One perturbation at one strength. `tallies` are by detector, and empty if it had no trial."""

    group: Group
    label: str
    strength: str
    played: Unit | None
    offline: Unit | None
    tallies: dict[str, Tally]

    @property
    def catchers(self) -> list[str]:
        return [name for name, tally in self.tallies.items() if tally.caught > tally.episodes / 2]

    @property
    def harm(self) -> str:
        return harm_of(self.group, self.played) if self.played else NOT_PLAYED

    @property
    def row(self) -> Row:
        group, played, for_rho = self.group, self.played, self.offline or self.played
        flipped = played or self.offline
        return {
            "game": group.name,
            "condition": self.label,
            "strength": self.strength,
            "score_lost": score_lost(group, played) if played else UNKNOWN,
            "harm": self.harm,
            "regret": group.column(played, "regret") if played else UNKNOWN,
            "flipped_share": group.column(flipped, "flipped_share").mean if flipped else None,
            "change": group.change(for_rho) if for_rho else UNKNOWN,
            "direction": _direction(group, for_rho) if for_rho else "",
            "flagged": flagged(group, played) if played else UNKNOWN,
            "caught_by": (", ".join(self.catchers) or BY_NONE) if self.tallies else NOT_TRIED,
        }

    @property
    def statements(self) -> list[Statement]:
        group, said = self.group, []
        if self.played:
            said.append(harm_statement(group, self.played))
        if unit := self.offline or self.played:
            where = "offline" if self.offline else "detection"
            said.append(
                Statement(change_sentence(group, unit), where, direction_remedy(group, unit))
            )
        if self.played and (share := flagged(group, self.played)).episodes:
            said.append(Statement(f"Algorithm 1 flagged {share:.0%} of its episodes.", "detection"))
        if self.tallies:
            counts = (
                f"{name} caught {t.caught} of {t.episodes}" for name, t in self.tallies.items()
            )
            text = f"In the episodes of the monitor's trial, {listing(list(counts))}."
            said.append(Statement(text, "detectors_by_condition"))
        return said


def impacts(group: Group) -> list[Impact]:
    """The most harmful first. A trial shares a condition's row only if it was as strong."""
    run, tallies, found = group.first, _tallies(group), []
    by_mode = {mode: {unit.label: unit for unit in group.units(mode)} for mode in MODES}
    conditions = by_mode[CLOSED_LOOP] | by_mode[OFFLINE]
    for label, unit in conditions.items():
        settings = unit_settings(run, unit)
        is_tried = label in tallies and are_as_strong(run, settings, trial_settings(run, label))
        own = tallies.pop(label) if is_tried else {}
        played, offline = (by_mode[mode].get(label) for mode in (CLOSED_LOOP, OFFLINE))
        found.append(Impact(group, label, strength_text(run, settings), played, offline, own))
    for label, own in tallies.items():
        name = f"{label}, in the monitor's trial" if label in conditions else label
        strength = strength_text(run, trial_settings(run, label))
        found.append(Impact(group, name, strength, None, None, own))
    return sorted(found, key=_rank)


def overview_rows(group: Group) -> list[Row]:
    return [impact.row for impact in impacts(group)]


def _direction(group: Group, unit: Unit) -> str:
    """A change in closed loop is over other states, which the table must say."""
    return direction(group.change(unit)) + ("" if unit.mode == OFFLINE else " in closed loop")


def _rank(impact: Impact) -> tuple[int, float]:
    lost = score_lost(impact.group, impact.played) if impact.played else UNKNOWN
    return _BY_HARM.index(impact.harm), math.inf if math.isnan(lost.mean) else -lost.mean


def _tallies(group: Group) -> dict[str, dict[str, Tally]]:
    """By trial, then by detector."""
    tallies: dict[str, dict[str, Tally]] = collections.defaultdict(dict)
    for row in (row for run in group.runs for row in detector_condition_rows(run)):
        own, share = tallies[row["condition"]], row["caught"]
        caught, episodes = own.get(row["detector"], Tally())
        caught += round(share.mean * share.episodes) if share.episodes else 0
        own[row["detector"]] = Tally(caught, episodes + share.episodes)
    return dict(tallies)
