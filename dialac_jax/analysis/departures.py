"""Where a run departs from the paper, or fills in what the paper leaves open."""

import numpy as np

from dialac_jax.analysis import published
from dialac_jax.analysis.strengths import with_defaults
from dialac_jax.analysis.study import Study
from dialac_jax.analysis.wording import listing
from dialac_jax.files import Json
from dialac_jax.policy.history import trained_steps
from dialac_jax.results.run import Run

_PAPER_CW = {
    "steps": 1000,
    "learning_rate": 0.01,
    "initial_constant": 10.0,
    "objective": "loss",
    "early_stop": False,
    "temperature": 1.0,
}
PAPER_SETTINGS: dict[str, Json] = {
    "carlini_wagner": _PAPER_CW,
    "elastic_net": _PAPER_CW,
    "nesterov": {"steps": 100, "temperature": 1.0},
}
_OURS_ALONE = {
    "nesterov": ("decay", "step_size", "epsilon"),
    "elastic_net": ("beta",),
    "blur": ("kind", "sigma"),
    "brightness_contrast": ("contrast", "brightness"),
    "dct": ("quality",),
}


def departures(study: Study) -> list[str]:
    """Each setting that differs from the paper's, or that the paper leaves open."""
    lines = [line for group in study.subjects for line in _departures(group.first)]
    if steps := sorted({trained_steps(run.history) for run in study.runs} - {0}):
        span = " to ".join(dict.fromkeys(f"{count:,}" for count in (steps[0], steps[-1])))
        theirs = f"The published Duel and Prior agents had {published.TRAINING_STEPS:,}."
        lines.insert(0, f"Training took {span} steps. {theirs}")
    return list(dict.fromkeys(lines))


def _departures(run: Run) -> list[str]:
    settings = run.evaluation.settings
    lines = [
        f"The agent plays a random action with probability {settings.epsilon:g}, "
        "where Algorithm 1 is greedy. "
        "Purely greedy episodes would repeat each other.",
        f"Episodes are cut at {settings.max_steps:,} steps, and offline conditions take "
        f"{settings.offline_states:,} states of each. The paper gives no lengths.",
        f"Algorithm 1 has k = {run.diagnosis.settings.tolerance:g}. The paper gives no value.",
        "Kendall's τ is τ-b. The paper counts ties as discordant.",
    ]
    for c in (with_defaults(run, entry) for entry in run.evaluation.conditions):
        printed = PAPER_SETTINGS.get(c["function"], {})
        if changes := [
            f"{name} = {_short(c[name])} (paper: {value})"
            for name, value in printed.items()
            if c.get(name, value) != value  # Version 0.2 recorded no temperature, and had 1.
        ]:
            lines.append(f"{c['name']} has {', '.join(changes)}.")
        if chosen := [f"{name} = {_short(c[name])}" for name in _OURS_ALONE.get(c["function"], ())]:
            lines.append(f"{c['name']} has {', '.join(chosen)}. The paper gives no value.")
    if added := {
        c["name"]: None
        for c in run.evaluation.conditions
        if c["function"] not in PAPER_SETTINGS | _OURS_ALONE
    }:
        lines.append(f"The paper does not run {listing(list(added))}.")
    return lines


def _short(value: object) -> str:
    """Only a temperature is still None here."""
    return (
        "the spread of Q"
        if value is None
        else f"{value:.3g}"
        if isinstance(value, float | np.floating)
        else str(value)
    )
