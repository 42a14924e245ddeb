"""The questions that a report leads with, and their answers."""

import collections
from typing import NamedTuple

import numpy as np

from dialac_jax.analysis import published
from dialac_jax.analysis.correlation import DIRECTIONS
from dialac_jax.analysis.detection import catches_by_condition, false_alarms, flags
from dialac_jax.analysis.harm import HARM_VERDICTS, HARMS, harm_rows
from dialac_jax.analysis.scores import points, share_of_published, weakness
from dialac_jax.analysis.study import Group, Study
from dialac_jax.analysis.verdicts import sign_of
from dialac_jax.detection.protocol import ours_among
from dialac_jax.results.records import CLEAN, OFFLINE
from dialac_jax.results.run import Run
from dialac_jax.statistics.intervals import known, mean_of

_CORRELATED = "Are Ω and G correlated?"


class Answer(NamedTuple):
    question: str
    figure: str
    details: list[str]
    warning: str | None = None


def answers(study: Study) -> list[Answer]:
    if len(study.runs) == 1:
        playing, correlation = _playing(study.groups[0]), _correlation(study.groups[0])
    else:
        playing, correlation = _all_playing(study), _all_correlations(study)
    return [playing, _harm(study), correlation, _catches(study.runs)]


def _playing(group: Group) -> Answer:
    games = group.first.games
    detail = f"Mean score over {len(games.scores)} games."
    detail += f" Random play scores {points(group.random_score)}."
    if capped := games.capped.sum():
        detail += f" The step limit ended {capped} of its games."
    warning = weakness(group.score, group.random_score, group.first.history)
    return Answer("How well does it play?", points(group.score), [detail], warning)


def _all_playing(study: Study) -> Answer:
    weak = [
        group.name
        for group in study.groups
        if weakness(group.score, group.random_score, group.first.history)
    ]
    shares = [share for group in study.groups if (share := share_of_published(group)) is not None]
    details = ["Agents that are clearly better than random play."]
    if shares:
        details[0] += f" They reach {min(shares):.0%} to {max(shares):.0%} of the published scores."
    warning = f"Not clearly better: {_some(weak)}." if weak else None
    figure = f"{len(study.groups) - len(weak)} of {len(study.groups)}"
    return Answer("How well do they play?", figure, details, warning)


def _harm(study: Study) -> Answer:
    rows = [row for group in study.subjects for row in harm_rows(group)]
    details = [] if rows else ["No condition ran in closed loop."]
    for verdict in HARM_VERDICTS:
        names = [
            row["condition"] + (f" on {row['game']}" if len(study.subjects) > 1 else "")
            for row in rows
            if row["harm"] == verdict
        ]
        details += [f"{verdict.capitalize()}: {_some(names)}."] if names else []
    harmful = sum(row["harm"] == HARMS for row in rows)
    return Answer(
        "Which perturbations clearly lower the score?", f"{harmful} of {len(rows)}", details
    )


def _correlation(group: Group) -> Answer:
    rho = group.clean()
    word = {
        1: "Yes: it is positive",
        0: "Unclear: the interval does not exclude zero",
        -1: "It is negative, against the paper's claim",
    }
    details = [f"{word[sign_of(rho)]}, over {rho.episodes} clean episodes."]
    if not rho.episodes:
        details = [f"Of Ω and G, {group.first.clean.rows[0].undetermined}."]
    for sign in (-1, 1):
        if names := [u.label for u in group.units(OFFLINE) if sign_of(group.change(u)) == sign]:
            details.append(f"On the same states it is {DIRECTIONS[sign]} under {_some(names)}.")
    return Answer(_CORRELATED, f"ρ = {rho:.2f}" if rho.episodes else "Undetermined", details)


def _all_correlations(study: Study) -> Answer:
    groups = study.subjects
    rhos = [group.clean() for group in groups]
    signs = [
        sign_of(group.change(unit))
        for group in groups
        for unit in group.units(OFFLINE, (*published.ATTACKS, *published.SHIFTS))
    ]
    details = [f"It is clearly positive in {sum(rho.low > 0 for rho in rhos)} of {len(groups)}."]
    if signs:
        details[0] += (
            f" The paper's perturbations lower it in {signs.count(-1)} of {len(signs)} cases, "
            f"and raise it in {signs.count(1)}."
        )
    means = known([rho.mean for rho in rhos])
    figure = f"ρ = {means.min():z.2f} to {means.max():z.2f}" if len(means) else "Undetermined"
    return Answer(_CORRELATED, figure.replace("-", "−"), details)


def _catches(runs: list[Run]) -> Answer:
    by_label: dict[str, list[float]] = collections.defaultdict(list)
    for m in (m for run in runs if len(run.measured) > 1 for m in run.closed_loop):
        by_label[m.unit.label] += list(flags(m))
    clean = known(by_label.pop(CLEAN, []) or [hit for run in runs for hit in flags(run.clean)])
    perturbed = [hit for hits in by_label.values() for hit in hits]
    judged = known(perturbed)
    mostly = [label for label, hits in by_label.items() if mean_of(hits) > 0.5]
    details = [
        "Perturbed episodes that Algorithm 1 flagged, "
        f"beside {clean.sum():.0f} of {len(clean)} clean ones. "
        + (
            f"It caught most of {_some(mostly)}."
            if mostly
            else "It caught no condition in most of its episodes."
        )
    ]
    if undetermined := len(perturbed) - len(judged):
        details.append(f"Another {undetermined} episodes were undetermined.")
    if monitored := [run for run in runs if len(run.trials) > 1]:
        ours = ours_among(monitored[0].trials[CLEAN].excess)
        outcomes = [c for run in monitored for c in catches_by_condition(run, ours).values()]
        caught, tried = sum(c.caught for c in outcomes), sum(c.episodes for c in outcomes)
        deadline = monitored[0].diagnosis.settings.deadline_steps
        alarms, episodes = np.sum([false_alarms(run.trials[CLEAN], ours) for run in monitored], 0)
        details.append(
            f"The online monitor caught {caught} of {tried} within {deadline} steps, "
            f"and alarmed on {alarms} of {episodes} clean episodes."
        )
    figure = f"{judged.sum():.0f} of {len(judged)}"
    return Answer("Which perturbations were caught?", figure, details)


def _some(names: list[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")
