"""A table or a figure as the page shows it, with the files that it can be saved as."""

from collections.abc import Iterable
from typing import NamedTuple

from dialac_jax import files
from dialac_jax.analysis.charts.chart import Chart, plotted_rows
from dialac_jax.report.embedding import picture_source
from dialac_jax.report.figures import drawn
from dialac_jax.report.latex import figure_as_latex, table_as_latex
from dialac_jax.report.tables import Table, formatted
from dialac_jax.results.tables import Row, frame

_TILE_QUALITY = 80


class ShownTable(NamedTuple):
    """`files` are by their extension."""

    name: str
    table: Table
    files: dict[str, bytes | str]


class ShownFigure(NamedTuple):
    """`tiles` are each panel's description and picture."""

    name: str
    chart: Chart
    tiles: list[tuple[str, str]]
    legend: str | None
    files: dict[str, bytes | str]


def shown_table(name: str, rows: list[Row], without: Iterable[str]) -> ShownTable | None:
    """The CSV file has every column."""
    if not rows:
        return None
    numbers = frame(rows)
    table = formatted(numbers, without=without)
    saved = files.as_csv(numbers.to_dict("records"))
    return ShownTable(name, table, {"csv": saved, "tex": table_as_latex(table)})


def shown_figure(chart: Chart) -> ShownFigure | None:
    if not chart.panels:
        return None
    drawing = drawn(chart)
    saved: dict[str, bytes | str] = (
        {"csv": files.as_csv(rows)} if (rows := plotted_rows(chart)) else {}
    )
    saved |= {"tex": figure_as_latex(chart), "pdf": drawing.pdf, "png": drawing.png}
    tiles = [
        (
            ". ".join(filter(None, (chart.title, panel.title, panel.y_label))),
            picture_source(tile, _TILE_QUALITY),
        )
        for panel, tile in zip(chart.panels, drawing.panels, strict=True)
    ]
    return ShownFigure(
        chart.name, chart, tiles, picture_source(drawing.legend) if drawing.legend else None, saved
    )
