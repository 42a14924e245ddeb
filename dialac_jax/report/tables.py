"""A table of numbers as text cells, and those as plain text and as LaTeX."""

from typing import TYPE_CHECKING, NamedTuple

from dialac_jax.report.columns import column
from dialac_jax.results.tables import rows_of

if TYPE_CHECKING:
    import pandas as pd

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
    rows: list[dict[str, str]]

    @property
    def columns(self) -> list[str]:
        return list(self.rows[0])


def formatted(frame: "pd.DataFrame", names: list[str] | None = None) -> Table:
    """By default it has all the columns."""
    rows = []
    for row in rows_of(frame):
        shown = {name: column(name, isinstance(row[name], str)) for name in names or row}
        rows.append({each.title: each.cell(row[name]) for name, each in shown.items()})
    return Table(rows)


def as_text(table: Table) -> str:
    columns = table.columns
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
