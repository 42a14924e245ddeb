"""Each agent's score, flips and certificates against the budget."""

import itertools
from typing import TYPE_CHECKING

from dialac_jax.report.columns import column
from dialac_jax.report.figures import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    Drawing,
    budget_axis,
    error_bars,
    legend,
    panels,
)
from dialac_jax.results.tables import rows_of

if TYPE_CHECKING:
    import pandas as pd

_COLOURS, _MARKERS = (BLUE, ORANGE, GREEN, "#CC79A7", "#E69F00", "#56B4E9", GREY), "os^Dv"
_PANELS = {
    "score": "score under attack",
    "greedy_worst_case": "greedy worst case",
    "flipped_share": "share of states flipped",
    "certified_share": "share of states certified",
}


def robustness_figure(table: "pd.DataFrame") -> Drawing:
    budget = "grey_levels" if "grey_levels" in table else "epsilon"
    figure, axes = panels(len(_PANELS), (3.3, 2.3), columns=2)
    styles = zip(itertools.cycle(_COLOURS), itertools.cycle(_MARKERS))
    for (name, own), (colour, marker) in zip(
        table.groupby("agent", sort=False), styles, strict=False
    ):
        clean, *attacked = rows_of(own)
        for ax, measure in zip(axes, _PANELS, strict=True):
            points = [row[budget] for row in attacked], [row[measure] for row in attacked]
            error_bars(ax, *points, color=colour, marker=marker, label=name)
        for ax in axes[:2]:
            ax.axhline(clean["score"].mean, color=colour, linestyle=":", linewidth=1)
    for ax, title in zip(axes, _PANELS.values(), strict=True):
        ax.set(ylabel=title)
        budget_axis(ax, column(budget, is_text=False).title, filter(None, table[budget]))
    axes[1].sharey(axes[0])
    for ax in axes[2:]:
        ax.set_ylim(-0.03, 1.03)
    legend(figure, axes)
    description = "Each agent against the budget. Dotted lines are clean scores."
    return Drawing("robustness", "robustness", description, figure, for_print=True)
