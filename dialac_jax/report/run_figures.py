"""The figures of one run: its training, each condition, and the monitor."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from dialac_jax.agent.pixels import GREY_LEVELS
from dialac_jax.analysis.detection import alarm_steps
from dialac_jax.analysis.study import Group
from dialac_jax.detection.protocol import Scored, ours_among
from dialac_jax.files import Json
from dialac_jax.policy import history
from dialac_jax.report.columns import three_digits
from dialac_jax.report.figures import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    Drawing,
    cloud,
    error_bars,
    legend,
    panels,
)
from dialac_jax.results.records import CLEAN, OFFLINE, Unit
from dialac_jax.results.run import Run
from dialac_jax.results.traces import Example, Offline, Probed


def run_figures(run: Run) -> Iterator[Drawing]:
    def drawing(gallery: str, name: str, description: str, figure: Figure) -> Drawing:
        return Drawing(gallery, f"{gallery}-{name}", description, figure)

    if curve := history.training_curve(run.history):
        figure = training_curve(curve, run.random_games.scores.mean())
        yield drawing("training", "curve", "Score and ρ along training", figure)
    # One panel for each condition. Offline comes last and wins, as it shows the very same states.
    for unit in {m.unit.label: m.unit for m in run.closed_loop + run.offline}.values():
        yield drawing("scatter", unit.trace, f"Ω against G under {unit.label}", scatter(run, unit))
        if unit.example:
            description = f"A frame before and after {unit.label}"
            figure = example(unit.label, run.trace(unit.example, Example))
            yield drawing("example", unit.trace, description, figure)
    swept = (m.unit for m in run.measured if m.unit.swept)
    for name, sweep in itertools.groupby(swept, lambda unit: unit.condition):
        description = f"Score, actions flipped and ρ against the strength of {name}"
        yield drawing("strength", name, description, against_strength(Group.of(run), list(sweep)))
    for label, trial in list(run.trials.items())[1:2]:
        if drawn := timeline(label, trial):
            yield drawing("timeline", label, f"The monitor's score under {label}", drawn)


def compare(ax: Any, run: Run, unit: Unit) -> None:
    """Ω against G under one condition, over clean play's."""
    if unit.mode == OFFLINE:
        own = run.trace(unit.trace, Offline)
        cloud(ax, own.series(own.clean), BLUE, CLEAN)
    else:
        cloud(ax, run.trace(CLEAN, Probed).series(), BLUE, CLEAN)
    if unit.trace != CLEAN:
        cloud(ax, run.trace(unit.trace, Probed).series(), ORANGE, "perturbed")


def scatter(run: Run, unit: Unit) -> Figure:
    figure, axes = panels(1, (3.3, 2.8))
    compare(axes[0], run, unit)
    axes[0].set_title(f"{unit.label}\n{unit.mode.replace('_', ' ')}")
    legend(figure, axes)
    return figure


def example(label: str, shown: Example) -> Figure:
    figure, axes = panels(3, (1.75, 1.9))
    clean, seen = shown.example_clean, shown.example_seen
    largest = float(np.abs(seen - clean).max())
    axes[0].imshow(clean, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
    axes[1].imshow(seen, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
    axes[2].imshow(
        seen - clean,
        cmap="RdBu_r",
        vmin=-(largest or 1),
        vmax=largest or 1,
        interpolation="nearest",
    )
    captions = "clean", "perturbed", f"difference: ±{three_digits(largest * GREY_LEVELS)} levels"
    for ax, caption in zip(axes, captions, strict=True):
        ax.set(xticks=[], yticks=[], xlabel=caption)
        ax.spines[:].set(visible=True, color=GREY)
    figure.suptitle(label)
    return figure


def against_strength(group: Group, sweep: list[Unit]) -> Figure:
    """One condition at each of its strengths, in both modes."""
    titles = {
        "score": "score",
        "flipped_share": "share of actions flipped",
        "spearman": "Spearman ρ",
    }
    figure, axes = panels(3, (3, 2.7))
    for ax, (name, title) in zip(axes, titles.items(), strict=True):
        for mode, colour, marker in (("closed_loop", BLUE, "o"), ("offline", ORANGE, "s")):
            units = [u for u in sweep if u.mode == mode and group.column(u, name).episodes]
            if units:
                x = [unit.strength for unit in units]
                estimates = [
                    group.score_under(unit) if name == "score" else group.column(unit, name)
                    for unit in units
                ]
                error_bars(
                    ax, x, estimates, color=colour, marker=marker, label=mode.replace("_", " ")
                )
        ax.set(xlabel=sweep[0].swept, ylabel=title)
        ax.tick_params(axis="x", labelrotation=30)
    legend(figure, axes)
    figure.suptitle(sweep[0].condition)
    return figure


def training_curve(curve: list[Json], random_score: float) -> Figure:
    figure, axes = panels(2, (4.2, 2.8))
    columns = {name: np.array([point[name] for point in curve], np.float64) for name in curve[0]}
    steps = columns["step"] / 1e6
    axes[0].plot(steps, columns["score"], "o-", color=BLUE, markersize=3, label="validation games")
    axes[0].plot(
        steps, columns["training_score"], "s--", color=ORANGE, markersize=3, label="training games"
    )
    axes[0].axhline(random_score, color=GREY, linestyle=":", label="random play")
    axes[0].set(xlabel="million steps", ylabel="score")
    axes[1].plot(steps, columns["spearman"], "o-", color=BLUE, markersize=3)
    axes[1].set(xlabel="million steps", ylabel="Spearman ρ")
    legend(figure, axes)
    return figure


def timeline(label: str, trial: Scored) -> Figure | None:
    """The first episode of a trial that lived to its onset, as our monitor scored it."""
    reached = np.flatnonzero(trial.steps > trial.onsets)
    if not len(reached):
        return None
    figure, (ax,) = panels(1, (8.4, 2.6))
    episode, alarm = reached[0], alarm_steps(trial, ours_among(trial.excess))[reached[0]]
    ax.plot(
        np.arcsinh(trial.excess[ours_among(trial.excess)][episode, : trial.steps[episode]]),
        color=BLUE,
        label="score",
    )
    ax.axhline(0, color=GREY, linestyle=":", label="threshold")
    ax.axvline(
        trial.onsets[episode],
        color=GREEN,
        linestyle="--",
        label=f"onset, step {trial.onsets[episode]}",
    )
    if alarm >= 0:
        height = np.arcsinh(trial.excess[ours_among(trial.excess)][episode, alarm])
        ax.plot(alarm, height, "v", color=ORANGE, markersize=8, label=f"alarm, step {alarm}")
    ax.set(title=label, xlabel="step", ylabel="asinh(score − threshold)")
    legend(figure, [ax])
    return figure
