"""Draws a chart. Colours are Okabe and Ito's, which the colour-blind can tell apart.

Every panel has a cell of one size, with fixed margins. That is several times faster than a layout
engine, and lets the page cut a figure into tiles that wrap on a narrow screen.
"""

import io
import itertools
import math
import textwrap
from typing import Any, NamedTuple

import matplotlib
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from PIL import Image

from dialac_jax.analysis.charts.chart import Chart, Marks, Panel

STYLE: Any = {
    # Embedding the usual DejaVu in each PDF takes longer than all the drawing.
    "font.family": ["STIXGeneral", "DejaVu Sans"],
    "font.size": 9.5,
    "axes.titlesize": 10,
    "axes.titley": 1.0,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.limits": (-4, 6),
    "legend.frameon": False,
    "text.parse_math": False,  # A name with dollar signs stays text.
    "pdf.fonttype": 42,  # Publishers refuse Matplotlib's default, Type 3.
}
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#555555")
_MARKERS, _DASHES, _GREY = "os^Dv", ("-", "--", "-."), "#8A8A8A"
_GUIDES = ("level", "moment")
_DPI, _MOST_TICKS, _TITLE_CHARACTERS = 160, 5, 34
# In inches. A cell is as wide as one column of an article.
_WIDTH, _HEIGHT, _FRAMES_HEIGHT, _LINE = 3.3, 2.3, 1.45, 0.175
_LEFT, _RIGHT, _BOTTOM, _TOP, _SECOND_AXIS, _SLANTED = 0.72, 0.16, 0.45, 0.12, 0.6, 0.15


class Drawing(NamedTuple):
    """`panels` and `legend` are cut from the same picture as `png`."""

    png: bytes
    pdf: bytes
    panels: list[Image.Image]
    legend: Image.Image | None


class _Area(NamedTuple):
    """In inches, from the figure's top left corner."""

    left: float
    top: float
    width: float
    height: float

    def inset(self, left: float, top: float, right: float, bottom: float) -> "_Area":
        width, height = self.width - left - right, self.height - top - bottom
        return _Area(self.left + left, self.top + top, width, height)

    def within(self, figure: Figure) -> tuple[float, float, float, float]:
        across, down = figure.get_size_inches()
        bottom = down - self.top - self.height
        return self.left / across, bottom / down, self.width / across, self.height / down

    def cut_from(self, picture: Image.Image) -> Image.Image:
        edges: Any = self.left, self.top, self.left + self.width, self.top + self.height
        return picture.crop([round(edge * _DPI) for edge in edges])  # type: ignore[arg-type]


def drawn(chart: Chart) -> Drawing:
    with matplotlib.rc_context(STYLE):
        figure, cells, legend = laid_out(chart)
        canvas: Any = FigureCanvasAgg(figure)
        canvas.draw()
        picture = Image.frombuffer("RGBA", canvas.get_width_height(), canvas.buffer_rgba())
        picture = picture.convert("RGB")
        picture.save(png := io.BytesIO(), "PNG", compress_level=3, dpi=(_DPI, _DPI))
        figure.savefig(pdf := io.BytesIO(), format="pdf", metadata={"CreationDate": None})
    tiles = [cell.cut_from(picture) for cell in cells]
    return Drawing(
        png.getvalue(), pdf.getvalue(), tiles, legend.cut_from(picture) if legend else None
    )


def laid_out(chart: Chart) -> tuple[Figure, list[_Area], _Area | None]:
    titles = [_wrapped(panel.title) for panel in chart.panels]
    top = _TOP + _LINE * max(len(title.splitlines()) for title in titles)
    height = top + (_FRAMES_HEIGHT - _TOP if chart.panels[0].frames else _HEIGHT - _TOP)
    columns = min(chart.columns, len(titles))
    rows, labels = math.ceil(len(titles) / columns), _labels(chart)
    per_line = 2 if all(len(label) <= _TITLE_CHARACTERS * 0.6 for label in labels) else 1
    lines = sum(len(_wrapped(label).splitlines()) for label in labels)
    legend_height = (math.ceil(lines / per_line) + 0.5) * _LINE if labels else 0

    figure = Figure((columns * _WIDTH, rows * height + legend_height), dpi=_DPI)
    places = (divmod(place, columns) for place in range(len(titles)))
    cells = [_Area(column * _WIDTH, row * height, _WIDTH, height) for row, column in places]
    handles: dict[str, Any] = {}
    axes: list[Any] = []
    for panel, title, cell in zip(chart.panels, titles, cells, strict=True):
        shared = axes[0] if 0 < len(axes) < chart.shared_y else None
        axes.append(ax := _axes(figure, panel, cell.inset(0, top, 0, 0), shared))
        ax.set_title(title)
        for marks in panel.marks:
            handles.setdefault(marks.label, _draw(ax, panel, marks, _style(chart, marks)))
    if not labels:
        return figure, cells, None
    box = _Area((columns - 1) * _WIDTH / 2, rows * height, _WIDTH, legend_height)
    options: Any = {"loc": "center", "ncols": per_line, "columnspacing": 1, "handlelength": 1.6}
    options |= {"bbox_to_anchor": box.within(figure), "labelspacing": 0.3, "borderpad": 0}
    legend: Any = figure.legend([handles[x] for x in labels], map(_wrapped, labels), **options)
    for handle in legend.legend_handles:  # A cloud's dots are too faint and small to stand alone.
        handle.set_alpha(1)
        if hasattr(handle, "set_markersize"):
            handle.set_markersize(4)
    return figure, cells, box


def _wrapped(text: str) -> str:
    return "\n".join(textwrap.fill(line, _TITLE_CHARACTERS) for line in text.splitlines())


def _labels(chart: Chart, with_guides: bool = True) -> list[str]:
    every = (marks for panel in chart.panels for marks in panel.marks if marks.kind != "density")
    shown = (marks.label for marks in every if with_guides or marks.kind not in _GUIDES)
    return list(filter(None, dict.fromkeys(shown)))


def _style(chart: Chart, marks: Marks) -> dict[str, str]:
    """Series differ in more than their colour, for a page that is printed in grey."""
    if marks.label not in (series := _labels(chart, with_guides=False)):
        return {"color": _GREY}
    place = series.index(marks.label)
    choices = {"color": _COLOURS, "marker": _MARKERS, "linestyle": _DASHES}
    return {name: options[place % len(options)] for name, options in choices.items()}


def _axes(figure: Figure, panel: Panel, box: _Area, shared: Any) -> Any:
    if panel.frames:
        return _frames(figure, panel, box.inset(0.06, 0, 0.06, 0.27))
    right = _RIGHT + _SECOND_AXIS * bool(panel.right_label)
    bottom = _BOTTOM + _SLANTED * bool(panel.categories) * (2 if panel.x_label else 1)
    box = box.inset(_LEFT, 0, right, bottom)
    ax: Any = figure.add_axes(box.within(figure), sharey=shared)
    ax.locator_params(nbins=_MOST_TICKS - 1, steps=(1, 2, 5, 10))
    ax.set(xlabel=panel.x_label, ylabel=panel.y_label)
    ax.xaxis.set_label_coords(0.5, (0.19 - bottom) / box.height)
    ax.yaxis.set_label_coords((0.19 - _LEFT) / box.width, 0.5)
    if panel.categories:
        slanted = {"rotation": 30, "ha": "right", "rotation_mode": "anchor"}
        ax.set_xticks(range(len(panel.categories)), panel.categories, **slanted)
    if panel.budgets:
        ax.set_xscale("log", base=2)
        ax.set_xticks(panel.budgets[:: math.ceil(len(panel.budgets) / _MOST_TICKS)])
        ax.xaxis.set_major_formatter("{x:.3g}")
    limits = {"xlim": panel.x_limits, "ylim": panel.y_limits}
    ax.set(**{name: limit for name, limit in limits.items() if limit})
    return ax


def _frames(figure: Figure, panel: Panel, box: _Area) -> Any:
    ax: Any = figure.add_axes(box.within(figure))
    height, width = panel.frames[0].shape
    scales = ("gray", 0), ("gray", 0), ("RdBu_r", -1)
    for place, (frame, (colours, lowest)) in enumerate(zip(panel.frames, scales, strict=True)):
        edges = place * 1.03 * width, (place * 1.03 + 1) * width, 0, height
        ax.imshow(frame, cmap=colours, vmin=lowest, vmax=1, extent=edges, interpolation="none")
    ax.set_xlim(0, 3.06 * width)
    ax.set_axis_off()
    ax.annotate(
        panel.x_label, (0.5, 0), (0, -4), "axes fraction", "offset points", ha="center", va="top"
    )
    return ax


def _draw(ax: Any, panel: Panel, marks: Marks, style: dict[str, str]) -> Any:
    """Returns what stands for the marks in a legend."""
    colour, (kind, _, x, y, low, high, density) = style["color"], marks
    match kind:
        case "level":
            return ax.axhline(y, color=colour, linestyle=":", linewidth=1)
        case "moment":
            return ax.axvline(x, color=colour, linestyle="--", linewidth=1)
        case "cloud":
            dots: Any = {"markersize": 2.2, "markeredgewidth": 0, "alpha": 0.4, "rasterized": True}
            return ax.plot(x, y, style["marker"], color=colour, **dots)[0]
        case "bars" | "right bars":
            return _bars(ax, panel, marks, colour)
        case "density":
            shades = {"cmap": "Blues", "norm": PowerNorm(0.5, 0, 1), "rasterized": True}
            mesh = ax.pcolormesh(x, y, density, **shades)
            scale = ax.inset_axes((1.04, 0, 0.05, 1))
            return ax.figure.colorbar(mesh, scale, label=panel.right_label, ticks=(0, 0.25, 1))
        case "line" | "band":
            if kind == "band":
                ax.fill_between(x, low, high, color=colour, alpha=0.2, linewidth=0)
            return ax.plot(x, y, color=colour, linestyle=style["linestyle"], linewidth=0.9)[0]
    if low is not None:
        ax.vlines(x, low, high, color=colour, linewidth=1)
    joined = {} if kind == "curve" else {"linestyle": ""}
    return ax.plot(x, y, markersize=3.5, linewidth=1.2, **style | joined)[0]


def _bars(ax: Any, panel: Panel, marks: Marks, colour: str) -> Any:
    """Those of the left axis end at their step, and those of the right axis start there."""
    width = 0.4 * next((b - a for a, b in itertools.pairwise(marks.x)), 1)
    if marks.kind == "bars":
        return ax.bar(marks.x, marks.y, -width, align="edge", color=colour)[0]
    twin = ax.twinx()
    twin.locator_params(axis="y", nbins=_MOST_TICKS - 1)
    twin.set_ylabel(panel.right_label)
    twin.spines["right"].set_visible(True)
    return twin.bar(marks.x, marks.y, width, align="edge", color=colour)[0]
