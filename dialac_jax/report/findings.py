"""The report's sentences: its three answers, and where the run departs from the paper."""

from typing import NamedTuple

import numpy as np

from dialac_jax.files import Json
from dialac_jax.intervals import mean_interval
from dialac_jax.policy.history import trained_steps
from dialac_jax.report.results import Results, sign_of
from dialac_jax.report.tables import DIRECTIONS, interval, points
from dialac_jax.stages.conditions import CLEAN
from dialac_jax.stages.evaluate import weakness
from dialac_jax.stages.protocol import OURS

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


def answers(results: Results) -> list[Answer]:
    return [_playing(results), _correlation(results), _catches(results)]


def _playing(results: Results) -> Answer:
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


def _correlation(results: Results) -> Answer:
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
            details.append(f"On the same states it is {DIRECTIONS[sign]} under {', '.join(names)}.")
    return Answer(
        "Are Ω and G correlated?",
        f"ρ = {interval(rho)}" if rho.episodes else "Undetermined",
        details,
    )


def _catches(results: Results) -> Answer:
    perturbed, clean = results.closed_loop[1:], results.clean
    flagged, total = sum(m.flagged for m in perturbed), sum(len(m.rows) for m in perturbed)
    mostly = [m.unit.label for m in perturbed if 2 * m.flagged > len(m.rows)]
    details = [
        "Perturbed episodes that Algorithm 1 flagged, "
        f"beside {clean.flagged} of {len(clean.rows)} clean ones. "
        + (
            f"It caught most of {', '.join(mostly)}."
            if mostly
            else "It caught no condition in most of its episodes."
        )
    ]
    if undetermined := sum(len(m.undetermined) for m in perturbed):
        details.append(f"{undetermined} episodes were undetermined.")
    if CLEAN in results.trials and (outcomes := results.detection(OURS).values()):
        caught, tried = (sum(o[name] for o in outcomes) for name in ("caught", "episodes"))
        deadline = results.diagnosis["settings"]["deadline_steps"]
        false_alarms = "{} of {}".format(*results.false_alarms(OURS))
        details.append(
            f"The online monitor caught {caught} of {tried} within {deadline} steps, "
            f"and alarmed on {false_alarms} clean episodes."
        )
    return Answer("Which perturbations were caught?", f"{flagged} of {total}", details)


def departures(results: Results) -> list[str]:
    """Each setting that differs from the paper's, or that the paper leaves open."""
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
    if steps := trained_steps(results.history):
        lines.insert(
            0,
            f"The agent was trained for {steps:,} steps. "
            "The published Duel and Prior agents had 50,000,000.",
        )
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
    return list(dict.fromkeys(lines))


def _short(value: object) -> str:
    return (
        "our default"
        if value is None
        else f"{value:.3g}"
        if isinstance(value, float | np.floating)
        else str(value)
    )
