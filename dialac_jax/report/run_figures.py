"""The figures of one run: its training, each condition, and the monitor."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from dialac_jax.agent.pixels import GREY_LEVELS
from dialac_jax.detection import protocol
from dialac_jax.files import Arrays, Json
from dialac_jax.policy import history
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
from dialac_jax.report.run import Measured, Run
from dialac_jax.report.tables import three_digits
from dialac_jax.results import traces
from dialac_jax.results.traces import Unit
from dialac_jax.stages.conditions import CLEAN


def run_figures(results: Run) -> Iterator[Drawing]:
    def drawing(gallery: str, name: str, description: str, figure: Figure) -> Drawing:
        return Drawing(gallery, f"{gallery}-{name}", description, figure)

    if curve := history.training_curve(results.history):
        figure = training_curve(curve, results.random_games["scores"].mean())
        yield drawing("training", "curve", "Score and ρ along training", figure)
    # One panel for each condition. Offline comes last and wins, as it shows the very same states.
    for unit in {m.unit.label: m.unit for m in results.closed_loop + results.offline}.values():
        yield drawing(
            "scatter", unit.trace, f"Ω against G under {unit.label}", scatter(results, unit)
        )
        if "example_clean" in (arrays := results.workdir.trace(unit.trace)):
            description = f"A frame before and after {unit.label}"
            yield drawing("example", unit.trace, description, example(unit.label, arrays))
    swept = (m for m in results.measured if m.unit.swept)
    for name, sweep in itertools.groupby(swept, lambda m: m.unit.condition):
        description = f"Score, actions flipped and ρ against the strength of {name}"
        yield drawing("strength", name, description, against_strength(list(sweep)))
    for label, trial in list(results.perturbed_trials.items())[:1]:
        if drawn := timeline(label, trial):
            yield drawing("timeline", label, f"The monitor's score under {label}", drawn)


def compare(ax: Any, results: Run, unit: Unit) -> None:
    """Ω against G under one condition, over clean play's."""
    arrays = results.workdir.trace(unit.trace)
    paired = "clean_advantage" in arrays
    clean = (
        traces.series(arrays, "clean_") if paired else traces.series(results.workdir.trace(CLEAN))
    )
    cloud(ax, clean, BLUE, CLEAN)
    if unit.trace != CLEAN:
        cloud(ax, traces.series(arrays), ORANGE, "perturbed")


def scatter(results: Run, unit: Unit) -> Figure:
    figure, axes = panels(1, (3.3, 2.8))
    compare(axes[0], results, unit)
    axes[0].set_title(f"{unit.label}\n{unit.mode.replace('_', ' ')}")
    legend(figure, axes)
    return figure


def example(label: str, arrays: Arrays) -> Figure:
    figure, axes = panels(3, (1.75, 1.9))
    clean, seen = arrays["example_clean"], arrays["example_seen"]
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


def against_strength(sweep: list[Measured]) -> Figure:
    """One condition at each of its strengths, in both modes."""
    titles = {
        "score": "score",
        "flipped_share": "share of actions flipped",
        "spearman": "Spearman ρ",
    }
    figure, axes = panels(3, (3, 2.7))
    for ax, (name, title) in zip(axes, titles.items(), strict=True):
        for mode, colour, marker in (("closed_loop", BLUE, "o"), ("offline", ORANGE, "s")):
            runs = [m for m in sweep if m.unit.mode == mode and m.estimate(name).episodes]
            if runs:
                x, estimates = [m.unit.strength for m in runs], [m.estimate(name) for m in runs]
                error_bars(
                    ax, x, estimates, color=colour, marker=marker, label=mode.replace("_", " ")
                )
        ax.set(xlabel=sweep[0].unit.swept, ylabel=title)
        ax.tick_params(axis="x", labelrotation=30)
    legend(figure, axes)
    figure.suptitle(sweep[0].unit.condition)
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


def timeline(label: str, trial: Arrays) -> Figure | None:
    """The first episode of a trial that lived to its onset, as our monitor scored it."""
    reached = np.flatnonzero(trial["steps"] > trial["onsets"])
    if not len(reached):
        return None
    figure, (ax,) = panels(1, (8.4, 2.6))
    episode, alarm = reached[0], protocol.alarm_steps(trial, protocol.OURS)[reached[0]]
    ax.plot(
        np.arcsinh(trial[f"excess/{protocol.OURS}"][episode, : trial["steps"][episode]]),
        color=BLUE,
        label="score",
    )
    ax.axhline(0, color=GREY, linestyle=":", label="threshold")
    ax.axvline(
        trial["onsets"][episode],
        color=GREEN,
        linestyle="--",
        label=f"onset, step {trial['onsets'][episode]}",
    )
    if alarm >= 0:
        height = np.arcsinh(trial[f"excess/{protocol.OURS}"][episode, alarm])
        ax.plot(alarm, height, "v", color=ORANGE, markersize=8, label=f"alarm, step {alarm}")
    ax.set(title=label, xlabel="step", ylabel="asinh(score − threshold)")
    legend(figure, [ax])
    return figure
