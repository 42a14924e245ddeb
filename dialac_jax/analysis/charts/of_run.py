"""The figures of one run: its training, each condition, and the monitor."""

import itertools

import numpy as np

from dialac_jax.agent.pixels import GREY_LEVELS
from dialac_jax.analysis.charts.chart import Chart, Marks, Panel, along_steps, with_intervals
from dialac_jax.analysis.charts.of_study import clouds, middle_shifts
from dialac_jax.analysis.detection import alarm_steps, detector_rows
from dialac_jax.analysis.study import Group
from dialac_jax.analysis.wording import three_digits
from dialac_jax.policy.history import training_curve
from dialac_jax.results.records import MODES, Unit
from dialac_jax.results.run import Run
from dialac_jax.results.traces import Example

_AGAINST_STRENGTH = {
    "score": "mean score",
    "flipped_share": "share of actions flipped",
    "spearman": "mean ρ",
}


def run_charts(run: Run) -> list[Chart]:
    group = Group.of(run)
    # Offline comes last and wins, as it shows the very same states.
    units = {m.unit.label: m.unit for m in run.closed_loop[1:] + run.offline}.values()
    swept = (m.unit for m in run.measured if m.unit.swept)
    sweeps = [list(own) for _, own in itertools.groupby(swept, lambda unit: unit.condition)]
    return [
        Chart(
            "training",
            "Score and ρ along training",
            "Validation games are played apart from those that the agent learns from.",
            _training(run),
        ),
        Chart(
            "scatter",
            "Ω against G under the other perturbations",
            "Each dot is a state. They are the same states on both sides, unless the perturbation "
            "ran only in closed loop.",
            [clouds(run, unit) for unit in units if unit not in middle_shifts(group)],
        ),
        Chart(
            "examples",
            "One frame before and after each perturbation",
            "Each panel has the clean frame, the perturbed one, and their difference on a scale "
            "of its own. Red is brighter and blue is darker.",
            [_example(u.label, run.trace(u.example, Example)) for u in units if u.example],
        ),
        Chart(
            "strength",
            "Score, flips and ρ against the strength",
            "Each point is a mean over episodes, with its 95% interval.",
            [_against_strength(group, own, name) for own in sweeps for name in _AGAINST_STRENGTH],
        ),
        Chart(
            "timeline",
            "Our monitor along one episode",
            "It raises an alarm when its score passes the threshold. The axis compresses large "
            "values with asinh.",
            _timeline(run),
        ),
    ]


def _training(run: Run) -> list[Panel]:
    if not (curve := training_curve(run.history)):
        return []
    columns = {name: np.array([point[name] for point in curve], np.float64) for name in curve[0]}
    steps = columns["step"] / 1e6
    scores = [
        Marks("curve", "validation games", steps, columns["score"]),
        Marks("curve", "training games", steps, columns["training_score"]),
        Marks("level", "random play", y=run.random_games.scores.mean()),
    ]
    rho = [Marks("curve", "validation games", steps, columns["spearman"])]
    return [
        Panel("", "million steps", "mean score", scores),
        Panel("", "million steps", "mean ρ", rho),
    ]


def _example(label: str, shown: Example) -> Panel:
    clean, seen = shown.example_clean, shown.example_seen
    largest = float(np.abs(seen - clean).max())
    scale = f"Largest change: {three_digits(largest * GREY_LEVELS)} of {GREY_LEVELS} grey levels"
    return Panel(label, scale, "", frames=(clean, seen, (seen - clean) / (largest or 1)))


def _against_strength(group: Group, sweep: list[Unit], name: str) -> Panel:
    """One condition at each of its strengths, in both modes."""
    strengths = list({unit.label: unit.strength for unit in sweep}.values())
    are_numbers = all(type(strength) in (int, float) for strength in strengths)
    marks = []
    for mode in MODES:
        if units := [u for u in sweep if u.mode == mode and group.column(u, name).episodes]:
            x = [u.strength if are_numbers else strengths.index(u.strength) for u in units]
            found = [
                group.score_under(u) if name == "score" else group.column(u, name) for u in units
            ]
            marks.append(with_intervals("curve", mode.replace("_", " "), x, found))
    names = [] if are_numbers else list(map(str, strengths))
    first = sweep[0]
    return Panel(
        first.condition, first.swept or "", _AGAINST_STRENGTH[name], marks, categories=names
    )


def _timeline(run: Run) -> list[Panel]:
    """The first episode that lived to its onset, in the first perturbed trial."""
    if len(run.trials) < 2:
        return []
    (label, trial), ours = list(run.trials.items())[1], detector_rows(run)[0]["detector"]
    if not len(reached := np.flatnonzero(trial.steps > trial.onsets)):
        return []
    episode = reached[0]
    onset, alarm = trial.onsets[episode], alarm_steps(trial, ours)[episode]
    height = np.arcsinh(trial.excess[ours][episode, : trial.steps[episode]])
    marks = [
        along_steps("score", height),
        Marks("level", "threshold", y=0),
        Marks("moment", f"onset, step {onset}", x=onset),
    ]
    if alarm >= 0:
        marks.append(Marks("points", f"alarm, step {alarm}", [alarm], [height[alarm]]))
    return [Panel(label, "step", "asinh(score − threshold)", marks)]
