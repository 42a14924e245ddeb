"""A table of text cells, how numbers become such cells, and its forms as text and as LaTeX."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from dialac_jax.statistics.intervals import Estimate, known

UNDETERMINED, NONE = "undetermined", "–"
CORRELATIONS = {"spearman": "Spearman ρ", "kendall": "Kendall τ-b", "pearson": "Pearson r"}

_SYMBOLS = {
    **{"ρ": r"\rho", "τ": r"\tau", "Ω": r"\Omega", "σ": r"\sigma", "μ": r"\mu", "ε": r"\epsilon"},
    **{"∇": r"\nabla", "‖": r"\|", "×": r"\times", "∞": r"\infty", "−": "-", "₂": "_2", "|": "|"},
    **{"<": "<", ">": ">"},
}
_LATEX = str.maketrans(
    {symbol: f"${math}$" for symbol, math in _SYMBOLS.items()}
    | {special: f"\\{special}" for special in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"–": "--", "\n": " "}
)


class Table(NamedTuple):
    name: str
    rows: list[dict[str, str]]

    @property
    def columns(self) -> list[str]:
        return list(self.rows[0])


def number(value: float | None, form: str = ".2f") -> str:
    return NONE if value is None or np.isnan(value) else format(value, form).replace("-", "−")


def interval(estimate: Estimate, form: str = ".2f") -> str:
    if not estimate.episodes:
        return UNDETERMINED
    mean, low, high = (number(value, form) for value in estimate[:3])
    return f"{mean} [{low}, {high}]" if estimate.episodes > 1 else mean


def three_digits(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def points(estimate: Estimate) -> str:
    return interval(estimate, ",.0f" if abs(estimate.mean) >= 100 else ".1f")


def share(values: ArrayLike) -> str:
    return f"{present.mean():.0%}" if len(present := known(values)) else NONE


def median(values: ArrayLike, form: str = "") -> str:
    if not len(present := known(values)):
        return NONE
    return number(np.median(present), form) if form else three_digits(np.median(present))


def as_text(table: Table, columns: list[str] | None = None) -> str:
    columns = columns or table.columns
    widths = [max(len(column), *(len(row[column]) for row in table.rows)) for column in columns]
    lines = [columns, *([row[column] for column in columns] for row in table.rows)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def as_latex(table: Table) -> str:
    """A `tabular` for booktabs."""

    def line(cells: list[str]) -> str:
        # The braces keep a leading [ or * from being read as part of the line break before it.
        first, *rest = (cell.translate(_LATEX) for cell in cells)
        return " & ".join([f"{{{first}}}", *rest]) + r" \\"

    body = [line(list(row.values())) for row in table.rows]
    begin = rf"\begin{{tabular}}{{{'l' * len(table.columns)}}}"
    rules = [r"\toprule", line(table.columns), r"\midrule", *body, r"\bottomrule"]
    return "\n".join([begin, *rules, r"\end{tabular}", ""])
