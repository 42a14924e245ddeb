"""A figure as data: its panels, and the marks in each."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from dialac_jax.results.tables import Row
from dialac_jax.statistics.intervals import Estimate

G_LABEL, OMEGA_LABEL = "gradient norm G", "average advantage Ω"

# A "level" is a horizontal guide and a "moment" a vertical one. A "curve" joins its points.
MarkKind = Literal[
    "line", "curve", "points", "cloud", "bars", "right bars", "band", "density", "level", "moment"
]


class Marks(NamedTuple):
    """Those of one label share a colour. A density's arrays have two axes."""

    kind: MarkKind
    label: str
    x: Any = None
    y: Any = None
    low: Any = None
    high: Any = None
    density: Any = None


class Panel(NamedTuple):
    """One pair of axes.

    Attributes:
        categories: names for x = 0, 1, and so on.
        budgets: the ticks of a logarithmic x axis.
        frames: in place of marks, a clean frame, a perturbed one and their difference from -1 to 1.
    """

    title: str
    x_label: str
    y_label: str
    marks: Sequence[Marks] = ()
    x_limits: tuple[float, float] | None = None
    y_limits: tuple[float, float] | None = None
    right_label: str = ""
    categories: Sequence[str] = ()
    budgets: Sequence[float] = ()
    frames: Sequence[np.ndarray] = ()


class Chart(NamedTuple):
    """One without panels has nothing to show in this report.

    Attributes:
        shared_y: how many of its first panels have one y axis.
    """

    name: str
    title: str
    caption: str
    panels: list[Panel]
    columns: int = 3
    shared_y: int = 0


def with_intervals(kind: MarkKind, label: str, x: Any, estimates: Sequence[Estimate]) -> Marks:
    return Marks(kind, label, x, *np.reshape([estimate[:3] for estimate in estimates], (-1, 3)).T)


def along_steps(label: str, values: np.ndarray) -> Marks:
    return Marks("line", label, np.arange(len(values)), values)


def plotted_rows(chart: Chart) -> list[Row]:
    """Every number that it plots. Frames are pictures, and have none."""
    every = [(panel, marks) for panel in chart.panels for marks in panel.marks if marks.label]
    names = [n for n in Marks._fields[2:] if any(getattr(m, n) is not None for _, m in every)]
    rows = []
    for panel, marks in every:
        about = {"panel": panel.title, "quantity": panel.y_label, "series": marks.label}
        if marks.kind == "right bars":
            about["quantity"] = panel.right_label
        given = (np.nan if (x := getattr(marks, name)) is None else x for name in names)
        for cells in zip(*(x.ravel().tolist() for x in np.broadcast_arrays(*given)), strict=True):
            row: Row = about | dict(zip(names, cells, strict=True))
            rows.append(row | {"x": panel.categories[round(row["x"])]} if panel.categories else row)
    return rows
