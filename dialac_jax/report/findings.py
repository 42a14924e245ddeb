"""The report's sentences: its three answers, and where the run departs from the paper."""

import collections
from typing import NamedTuple

import numpy as np

from dialac_jax.detection.protocol import OURS
from dialac_jax.files import Json
from dialac_jax.policy.history import trained_steps
from dialac_jax.report import published
from dialac_jax.report.audit import Audit
from dialac_jax.report.run import Run, sign_of
from dialac_jax.report.run_tables import DIRECTIONS
from dialac_jax.report.study import Study
from dialac_jax.report.tables import interval, number, points
from dialac_jax.stages.conditions import CLEAN, OFFLINE
from dialac_jax.stages.evaluate.stage import weakness
from dialac_jax.statistics.intervals import known, mean_interval

_CORRELATED = "Are Ω and G correlated?"
_PAPER_CW = {
    "steps": 1000,
    "learning_rate": 0.01,
    "initial_constant": 10.0,
    "objective": "loss",
    "early_stop": False,
}
PAPER_SETTINGS: dict[str, Json] = {
    "carlini_wagner": _PAPER_CW,
    "elastic_net": _PAPER_CW,
    "nesterov": {"steps": 100},
}
_OURS_ALONE = {
    "nesterov": ("decay", "step_size", "epsilon"),
    "elastic_net": ("beta",),
    "blur": ("kind", "sigma"),
    "brightness_contrast": ("contrast", "brightness"),
    "dct": ("quality",),
}


class Answer(NamedTuple):
    question: str
    figure: str
    details: list[str]
    warning: str | None = None


def answers(study: Study) -> list[Answer]:
    if len(study.runs) == 1:
        return [_playing(study.runs[0]), _correlation(study.runs[0]), _catches(study.runs)]
    return [_all_playing(study), _all_correlations(study), _catches(study.runs)]


def _all_playing(study: Study) -> Answer:
    weak = [g.name for g in study.groups if not g.score.low > g.random_score.high]
    shares = [
        group.score.mean / theirs
        for group in study.groups
        if (theirs := published.score(group.game, group.algorithm or published.DUEL))
    ]
    details = ["Agents that are clearly better than random play."]
    if shares:
        details[0] += f" They reach {min(shares):.0%} to {max(shares):.0%} of the published scores."
    warning = f"Not clearly better: {_some(weak)}." if weak else None
    figure = f"{len(study.groups) - len(weak)} of {len(study.groups)}"
    return Answer("How well do they play?", figure, details, warning)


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
    figure = f"ρ = {number(means.min())} to {number(means.max())}" if len(means) else "Undetermined"
    return Answer(_CORRELATED, figure, details)


def _playing(results: Run) -> Answer:
    own, chance = results.games["scores"], results.random_games["scores"]
    detail = (
        f"Mean score over {len(own)} games. Random play scores {points(mean_interval(chance))}."
    )
    if capped := results.games["capped"].sum():
        detail += f" The step limit ended {capped} of its games."
    warning = weakness(own, chance)
    return Answer(
        "How well does it play?",
        points(mean_interval(own)),
        [detail],
        warning,
    )


def _correlation(results: Run) -> Answer:
    rho = results.clean.estimate("spearman")
    word = {
        1: "Yes: it is positive",
        0: "Unclear: the interval does not exclude zero",
        -1: "It is negative, against the paper's claim",
    }
    details = [f"{word[sign_of(rho)]}, over {rho.episodes} clean episodes."]
    if not rho.episodes:
        details = [f"Of Ω and G, {results.clean.rows[0]['undetermined']}."]
    for sign in (-1, 1):
        if names := [m.unit.label for m in results.offline if sign_of(m.change) == sign]:
            details.append(f"On the same states it is {DIRECTIONS[sign]} under {_some(names)}.")
    return Answer(
        _CORRELATED,
        f"ρ = {interval(rho)}" if rho.episodes else "Undetermined",
        details,
    )


def _catches(runs: list[Run]) -> Answer:
    by_label: dict[str, list[bool]] = collections.defaultdict(list)
    for m in (m for run in runs if len(run.measured) > 1 for m in run.closed_loop):
        by_label[m.unit.label] += list(m.is_flagged)
    clean = by_label.pop(CLEAN, None) or [hit for run in runs for hit in run.clean.is_flagged]
    perturbed = [hit for hits in by_label.values() for hit in hits]
    mostly = [label for label, hits in by_label.items() if np.mean(hits) > 0.5]
    details = [
        "Perturbed episodes that Algorithm 1 flagged, "
        f"beside {sum(clean)} of {len(clean)} clean ones. "
        + (
            f"It caught most of {_some(mostly)}."
            if mostly
            else "It caught no condition in most of its episodes."
        )
    ]
    if undetermined := sum(len(m.undetermined) for run in runs for m in run.closed_loop[1:]):
        details.append(f"{undetermined} episodes were undetermined.")
    if monitored := [run for run in runs if run.perturbed_trials]:
        outcomes = [outcome for run in monitored for outcome in run.detection(OURS).values()]
        caught, tried = (sum(o[name] for o in outcomes) for name in ("caught", "episodes"))
        deadline = monitored[0].diagnosis["settings"]["deadline_steps"]
        alarms, episodes = np.sum([run.false_alarms(OURS) for run in monitored], axis=0)
        details.append(
            f"The online monitor caught {caught} of {tried} within {deadline} steps, "
            f"and alarmed on {alarms} of {episodes} clean episodes."
        )
    figure = f"{sum(perturbed)} of {len(perturbed)}"
    return Answer("Which perturbations were caught?", figure, details)


def _some(names: list[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")


def audit_cautions(audit: Audit) -> list[str]:
    """What could make the comparison unfair."""
    lines = []
    for side in audit:
        name, facts = f"The {side.name} policy", side.facts
        if weak := weakness(side.run.games["scores"], side.run.random_games["scores"]):
            lines.append(weak.replace("This policy", name))
        if facts["uncertifiable"]:
            lines.append(f"{name} has no certificates. {facts['uncertifiable']}")
        if side.run.is_actor:
            lines.append(
                f"{name} is an actor, whose logits stand in for Q-values. Q(s, a*), its "
                "overestimation and normalised Q need true ones, and are left out."
            )
        elif facts["units_assumed"]:
            units = ", ".join(f"train.{key} = {value}" for key, value in facts["units"].items())
            lines.append(f"{name} does not record its training. Its returns assume {units}.")
    vanilla, robust = (
        side.facts["units"] | {"training steps": trained_steps(side.run.history)} for side in audit
    )
    if unlike := [name for name in vanilla if vanilla[name] != robust[name]]:
        lines.append(f"The two also differ in {', '.join(unlike)}.")
    return lines


def departures(study: Study) -> list[str]:
    """Each setting that differs from the paper's, or that the paper leaves open."""
    lines = [line for group in study.subjects for line in _departures(group.first)]
    if steps := sorted({trained_steps(run.history) for run in study.runs} - {0}):
        span = " to ".join(dict.fromkeys(f"{count:,}" for count in (steps[0], steps[-1])))
        theirs = f"The published Duel and Prior agents had {published.TRAINING_STEPS:,}."
        lines.insert(0, f"Training took {span} steps. {theirs}")
    return list(dict.fromkeys(lines))


def _departures(results: Run) -> list[str]:
    settings = results.evaluation["settings"]
    lines = [
        f"The agent plays a random action with probability {settings['epsilon']:g}, "
        "where Algorithm 1 is greedy. "
        "Purely greedy episodes would repeat each other.",
        f"Episodes are cut at {settings['max_steps']:,} steps, and offline conditions take "
        f"{settings['offline_states']:,} states of each. The paper gives no lengths.",
        f"Algorithm 1 has k = {results.diagnosis['settings']['tolerance']:g}. "
        "The paper gives no value.",
        "Kendall's τ is τ-b. The paper counts ties as discordant.",
    ]
    for c in results.evaluation["conditions"]:
        printed = PAPER_SETTINGS.get(c["function"], {})
        if changes := [
            f"{name} = {c[name]} (paper: {value})"
            for name, value in printed.items()
            if c[name] != value
        ]:
            lines.append(f"{c['name']}: {', '.join(changes)}.")
        if chosen := [f"{name} = {_short(c[name])}" for name in _OURS_ALONE.get(c["function"], ())]:
            lines.append(f"{c['name']}: {', '.join(chosen)}. The paper gives no value.")
    if added := {
        c["name"]: None
        for c in results.evaluation["conditions"]
        if c["function"] not in PAPER_SETTINGS | _OURS_ALONE
    }:
        lines.append(f"Not among the paper's conditions: {', '.join(added)}.")
    return lines


def _short(value: object) -> str:
    return (
        "our default"
        if value is None
        else f"{value:.3g}"
        if isinstance(value, float | np.floating)
        else str(value)
    )
