"""The report's figures. Colours are Okabe and Ito's, which the colour-blind can tell apart."""

import itertools
import math
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from dialac_jax.files import Json
from dialac_jax.qfunction import GREY_LEVELS
from dialac_jax.report.results import Measured, Results
from dialac_jax.report.tables import three_digits
from dialac_jax.stages import protocol, traces
from dialac_jax.stages.workdir import Arrays

BLUE, ORANGE, GREEN, GREY = "#0072B2", "#D55E00", "#009E73", "#8A8A8A"
STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "text.parse_math": False,  # A name with dollar signs stays text.
    "savefig.dpi": 130,
}
_MOST_POINTS = 2000


def scatter(results: Results, m: Measured) -> Figure:
    """Ω against G under one condition, over clean play's."""
    figure, axes = _panels(1, (3.3, 2.9))
    arrays = results.workdir.trace(m.unit.trace)
    is_clean = m is results.clean
    clean = (
        traces.series(arrays, "clean_")
        if "clean_advantage" in arrays
        else traces.series(results.workdir.trace(results.clean.unit.trace))
    )
    layers = [(clean, BLUE, "clean")] + (
        [] if is_clean else [(traces.series(arrays), ORANGE, "perturbed")]
    )
    for (omega, g, mask), colour, label in layers:
        stride = math.ceil(mask.sum() / _MOST_POINTS)
        axes[0].scatter(
            g[mask][::stride],
            omega[mask][::stride],
            s=5,
            c=colour,
            alpha=0.35,
            linewidths=0,
            label=label,
            rasterized=True,
        )
    title = m.unit.label if is_clean else f"{m.unit.label}, {m.unit.mode.replace('_', ' ')}"
    axes[0].set(title=title, xlabel="gradient norm G", ylabel="average advantage Ω")
    legend: Any = figure.legend(loc="outside lower center", ncols=2, markerscale=2.5)
    for handle in legend.legend_handles:
        handle.set_alpha(1)
    return figure


def example(label: str, arrays: Arrays) -> Figure:
    figure, axes = _panels(3, (1.8, 2.1))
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
    figure.suptitle(label, fontsize=9.5)
    return figure


def against_strength(sweep: list[Measured]) -> Figure:
    """One condition at each of its strengths, in both modes."""
    titles = {
        "score": "score",
        "flipped_share": "share of actions flipped",
        "spearman": "Spearman ρ",
    }
    figure, axes = _panels(3, (3, 2.7))
    for ax, (name, title) in zip(axes, titles.items(), strict=True):
        for mode, colour, marker in (("closed_loop", BLUE, "o"), ("offline", ORANGE, "s")):
            runs = [m for m in sweep if m.unit.mode == mode and m.estimate(name).episodes]
            if runs:
                mean, low, high = np.array([m.estimate(name)[:3] for m in runs]).T
                x = [m.unit.strength for m in runs]
                ax.errorbar(
                    x,
                    mean,
                    np.abs([mean - low, high - mean]),
                    color=colour,
                    marker=marker,
                    capsize=3,
                    label=mode.replace("_", " "),
                )
        ax.set(xlabel=sweep[0].unit.swept, ylabel=title)
        ax.tick_params(axis="x", labelrotation=30)
    figure.legend(*axes[2].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.suptitle(sweep[0].unit.condition, fontsize=9.5)
    return figure


def training_curve(curve: list[Json], random_score: float) -> Figure:
    figure, axes = _panels(2, (4.2, 2.8))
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
    figure.legend(loc="outside lower center", ncols=3)
    return figure


def timeline(label: str, trial: Arrays) -> Figure | None:
    """The first episode of a trial that lived to its onset, as our monitor scored it."""
    reached = np.flatnonzero(trial["steps"] > trial["onsets"])
    if not len(reached):
        return None
    figure, (ax,) = _panels(1, (8.4, 2.6))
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
    figure.legend(loc="outside lower center", ncols=4)
    return figure


def sweeps(results: Results) -> list[list[Measured]]:
    swept = (m for m in results.measured if m.unit.swept)
    return [list(group) for _, group in itertools.groupby(swept, lambda m: m.unit.condition)]


def _panels(count: int, size: tuple[float, float]) -> tuple[Figure, Any]:
    figure = Figure((count * size[0], size[1]), layout="constrained")
    return figure, figure.subplots(1, count, squeeze=False)[0]
