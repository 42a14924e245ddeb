"""The questions that a report leads with, and their answers."""

from typing import NamedTuple

import numpy as np

from dialac_jax.analysis import harm
from dialac_jax.analysis.correlation import HIGHER, LOWER, direction
from dialac_jax.analysis.detection import detector_rows, flagged, flags
from dialac_jax.analysis.overview import Impact, impacts
from dialac_jax.analysis.remedies import Remedy, growth_to_settle, larger_sample
from dialac_jax.analysis.scores import share_of_published, weakness
from dialac_jax.analysis.study import Group, Study
from dialac_jax.analysis.verdicts import Statement, sign_of
from dialac_jax.analysis.wording import counted, listing, number, points
from dialac_jax.results.records import CLOSED_LOOP, OFFLINE
from dialac_jax.statistics.intervals import known

_MOST_NAMED = 6
_MOST_AGENTS_DESCRIBED = 3


class Answers(NamedTuple):
    playing: list[Statement]
    harm: list[Statement]
    correlation: list[Statement]
    catches: list[Statement]


QUESTIONS = (
    "How well does it play?",
    "Which perturbations lower the score?",
    "Are Ω and G correlated?",
    "Which perturbations were caught?",
)


def answers(study: Study) -> Answers:
    few = len(study.groups) <= _MOST_AGENTS_DESCRIBED
    playing = [_playing(study, group) for group in study.groups] if few else [_all_playing(study)]
    found = [impact for group in study.subjects for impact in impacts(group)]
    played = [impact for impact in found if impact.played]
    catches = _flagged(study, played) + _monitored(study, [i for i in found if i.tallies])
    return Answers(playing, _harm(study, played), _correlation(study, found), catches)


def _playing(study: Study, group: Group) -> Statement:
    games = sum(len(run.games.scores) for run in group.runs)
    who = "The agent" if len(study.groups) == 1 else group.name
    text = f"{who} has a mean score of {points(group.score)} over {counted(games, 'game')},"
    text += f" where random play has {points(group.random_score)}."
    weak = weakness(group.score, group.random_score, group.first.history)
    text += f" {weak or 'It is clearly better than random play.'}"
    if capped := sum(run.games.capped.sum() for run in group.runs):
        text += f" The step limit ended {capped} of its games."
    return Statement(text, "agents")


def _all_playing(study: Study) -> Statement:
    groups = study.groups
    weak = [g.name for g in groups if weakness(g.score, g.random_score, g.first.history)]
    text = f"Of {len(groups)} agents, {len(groups) - len(weak)} clearly beat random play."
    if weak:
        text += f" That is not clear for {listing(weak, _MOST_NAMED)}."
    if shares := [share for group in groups if (share := share_of_published(group)) is not None]:
        least, most = (number(share, ".0%") for share in (min(shares), max(shares)))
        text += f" Their mean scores are {least} to {most} of the published agents'."
    return Statement(text, "agents")


def _named(study: Study, found: list[Impact]) -> str:
    """Each perturbation once, with its agents unless it is meant of all."""
    agents: dict[str, list[str]] = {}
    for impact in found:
        agents.setdefault(impact.label, []).append(impact.group.name)

    def where(names: list[str]) -> str:
        if len(names) == len(study.subjects):
            return ""
        return f" on {len(names)} agents" if names[1:] else f" on {names[0]}"

    return listing([label + where(names) for label, names in agents.items()], _MOST_NAMED)


def _harm(study: Study, played: list[Impact]) -> list[Statement]:
    if not played:
        return [
            Statement("The agent played under no perturbation, so no harm was measured.", "harm")
        ]
    harmful, harmless, unclear = (
        [impact for impact in played if impact.harm == verdict]
        for verdict in (harm.HARMS, harm.HARMLESS, harm.UNCLEAR)
    )
    text = f"Of {counted(len(played), 'perturbation')} that it played under, "
    if study.subjects[1:]:
        text = f"Of {counted(len(played), 'pair')} of an agent and a perturbation, "
    if harmful:
        text += f"the score is clearly lower under {len(harmful)}: {_named(study, harmful)}."
    else:
        text += "none clearly lowers the score."
    if harmless:
        text += f" No harm is done by {_named(study, harmless)}."
    unscored = [impact for impact in unclear if not impact.row["score_lost"].episodes]
    if unscored:
        text += f" Under {_named(study, unscored)} no loss can be measured, because clean play"
        text += " scored nothing or the perturbation never began."
    if unclear := [impact for impact in unclear if impact.row["score_lost"].episodes]:
        which = "any of them" if len(unclear) == len(played) else f"{len(unclear)} of them"
        text += f" The episodes are too few or too varied to rule out harm from {which}."
    remedy = _nearest_remedy(study, unclear)
    if unscored and not remedy:
        remedy = unscored[0].statements[0].remedy
    return [Statement(text, "harm", remedy)]


def _nearest_remedy(study: Study, unclear: list[Impact]) -> Remedy | None:
    """The smallest sample that would settle any of these."""
    if not unclear:
        return None
    growths = [harm.growth_to_judge(i.group, i.played) for i in unclear if i.played]
    least = min(filter(None, growths), default=None)
    nearest = [impact for impact, growth in zip(unclear, growths, strict=True) if growth == least]
    return larger_sample(nearest[0].group, least, _named(study, nearest) if least else "them")


def _correlation(study: Study, found: list[Impact]) -> list[Statement]:
    groups = study.subjects
    said = [_all_clean(groups) if groups[1:] else _clean(groups[0])]
    moved: dict[str, list[Impact]] = {LOWER: [], HIGHER: []}
    for impact in found:
        if impact.offline:
            moved.get(direction(impact.group.change(impact.offline)), []).append(impact)
    if any(group.units(OFFLINE) for group in groups):
        lower, higher = (_named(study, own) for own in moved.values())
        text = "On the same states, no perturbation clearly lowers it."
        if lower:
            text = f"On the same states, it is clearly lower under {lower}."
        text += f" It is clearly higher under {higher}." if higher else ""
        said.append(Statement(text, "offline"))
    return said


def _clean(group: Group) -> Statement:
    if not (rho := group.clean()).episodes:
        reason = group.first.clean.rows[0].undetermined
        return Statement(f"In clean play ρ is undetermined. Of Ω and G, {reason}.", "table1")
    word = {
        1: "is clearly positive",
        0: "may be zero",
        -1: "is negative, against the paper's claim",
    }
    text = f"In clean play the mean ρ is {rho:.2f}, which {word[sign_of(rho)]}."
    if sign_of(rho):
        return Statement(text, "table1")
    growth = growth_to_settle(group, lambda narrow: bool(sign_of(narrow(rho))))
    return Statement(text, "table1", larger_sample(group, growth))


def _all_clean(groups: list[Group]) -> Statement:
    rhos = [group.clean() for group in groups]
    text = f"In clean play ρ is clearly positive for {sum(rho.low > 0 for rho in rhos)}"
    text += f" of {len(groups)} agents."
    if len(means := known([rho.mean for rho in rhos])):
        text += f" Their means run from {number(means.min(), '.2f')}"
        text += f" to {number(means.max(), '.2f')}."
    return Statement(text, "table1")


def _flagged(study: Study, played: list[Impact]) -> list[Statement]:
    if not played:
        return []
    runs = [run for group in study.subjects if group.units(CLOSED_LOOP) for run in group.runs]
    clean = known([hit for run in runs for hit in flags(run.clean)])
    perturbed = [hit for run in runs for m in run.closed_loop[1:] for hit in flags(m)]
    judged = known(perturbed)
    if not len(judged):
        return [Statement("Algorithm 1 could judge no perturbed episode.", "detection")]
    mostly = [i for i in played if i.played and flagged(i.group, i.played).mean > 0.5]
    text = (
        f"Algorithm 1 flagged {judged.sum():.0f} of {counted(len(judged), 'episode')} under "
        f"{_named(study, played)}, and {clean.sum():.0f} of {len(clean)} clean ones."
    )
    if mostly:
        text += f" It flagged most of the episodes under {_named(study, mostly)}."
    if undetermined := len(perturbed) - len(judged):
        text += f" It could not judge another {counted(undetermined, 'episode')}."
    return [Statement(text, "detection")]


def _monitored(study: Study, tried: list[Impact]) -> list[Statement]:
    runs = [run for group in study.subjects for run in group.runs if len(run.trials) > 1]
    if not runs:
        return []
    ours = [detector_rows(run)[0] for run in runs]

    def total(column: str) -> str:
        shares = [row[column] for row in ours if row[column].episodes]
        hits = np.sum([share.mean * share.episodes for share in shares])
        return f"{hits:.0f} of {sum(share.episodes for share in shares)}"

    missed = [impact for impact in tried if ours[0]["detector"] not in impact.catchers]
    text = (
        f"Our online monitor, {ours[0]['detector']}, has trials of its own, under "
        f"{_named(study, tried)}. It caught {total('caught')} of those episodes within "
        f"{runs[0].diagnosis.settings.deadline_steps} steps, and raised a false alarm in "
        f"{total('false_alarms')} clean ones."
    )
    if missed:
        text += f" It missed half or more of the episodes under {_named(study, missed)}."
    return [Statement(text, "detectors")]
