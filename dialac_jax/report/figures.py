"""What all figures share. Colours are Okabe and Ito's, which the colour-blind can tell apart."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from dialac_jax.detection import Series
from dialac_jax.statistics.intervals import Estimate

BLUE, ORANGE, GREEN, GREY = "#0072B2", "#D55E00", "#009E73", "#8A8A8A"
G_LABEL, OMEGA_LABEL = "gradient norm G", "average advantage Ω"
STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.titlesize": 9.5,
    "figure.constrained_layout.h_pad": 0.07,
    "legend.frameon": False,
    "text.parse_math": False,  # A name with dollar signs stays text.
    "pdf.fonttype": 42,  # Publishers refuse Matplotlib's default, Type 3.
}
_MOST_POINTS, _MOST_TICKS = 2000, 5


class Drawing(NamedTuple):
    """A figure for one of a page's galleries. One `for_print` is also saved as a PDF."""

    gallery: str
    name: str
    description: str
    figure: Figure
    for_print: bool = False


def panels(count: int, size: tuple[float, float], columns: int = 3) -> tuple[Figure, Any]:
    columns = min(columns, count)
    rows = -(-count // columns)
    figure = Figure((columns * size[0], rows * size[1] + 0.2), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, i + 1) for i in range(count)]


def legend(figure: Figure, axes: Sequence[Any]) -> None:
    """One below the panels, with each label once and its marks solid."""
    marks = {
        label: mark
        for ax in axes
        for mark, label in zip(*ax.get_legend_handles_labels(), strict=True)
    }
    columns = min(len(marks), max(2, int(figure.get_figwidth() / 1.6)))
    made: Any = figure.legend(marks.values(), marks, loc="outside lower center", ncols=columns)
    for mark in made.legend_handles:
        mark.set_alpha(1)
        if hasattr(mark, "set_sizes"):
            mark.set_sizes([25])


def error_bars(ax: Any, x: Sequence[Any], estimates: Sequence[Estimate], **style: Any) -> None:
    mean, low, high = np.array([estimate[:3] for estimate in estimates]).T
    ax.errorbar(x, mean, np.abs([mean - low, high - mean]), capsize=2, markersize=4, **style)


def budget_axis(ax: Any, title: str, budgets: Iterable[float]) -> None:
    """A logarithmic axis with its ticks at the budgets, and only as many as can be read."""
    ticks = sorted(set(budgets))
    ax.set_xscale("log", base=2)
    ax.set(xlabel=title, xticks=ticks[:: math.ceil(len(ticks) / _MOST_TICKS) or 1])
    ax.xaxis.set_major_formatter("{x:.3g}")


def cloud(ax: Any, series: Series, colour: str, label: str) -> None:
    """Ω against G."""
    omega, g, mask = series
    stride = math.ceil(mask.sum() / _MOST_POINTS)
    points = g[mask][::stride], omega[mask][::stride]
    ax.scatter(*points, s=5, c=colour, alpha=0.35, linewidths=0, label=label, rasterized=True)
    ax.set(xlabel=G_LABEL, ylabel=OMEGA_LABEL)
