"""Tables and figures as LaTeX that fits the line. It needs only booktabs and graphicx."""

import re

from dialac_jax.analysis.charts.chart import Chart
from dialac_jax.report.tables import Table

_SYMBOLS = {
    **{"ρ": r"\rho", "τ": r"\tau", "Ω": r"\Omega", "σ": r"\sigma", "μ": r"\mu", "ε": r"\epsilon"},
    **{"∇": r"\nabla", "‖": r"\|", "×": r"\times", "∞": r"\infty", "−": "-", "₂": "_2", "|": "|"},
    **{"<": "<", ">": ">", "±": r"\pm"},
}
_LATEX = str.maketrans(
    {symbol: f"${math}$" for symbol, math in _SYMBOLS.items()}
    | {special: f"\\{special}" for special in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"–": "--", "\n": " "}
)
# Widths count digits of \footnotesize, of which the article class's line holds 81.
_LINE, _PADDING, _LONGEST_WORD, _PROSE = 80, 1.5, 14, 34
_NARROW, _WIDE = " ,.:;[]()'iljft|", "%−+=<>&#@mw×∞"
_SAID_ONCE = ("Strength",)  # It describes a row, and is too wide to repeat.
_ESTIMATE = re.compile(r"\S+ \[[^\]]*\]")
_WORD = re.compile(r"\[[^\]]*\]|\S+")  # An interval stays on one line.


def escaped(text: str) -> str:
    return text.translate(_LATEX)


def table_as_latex(table: Table) -> str:
    """Cells wrap, and columns that still do not fit go on below, with the rows' names again."""
    widths = {name: _column_width(name, table) for name in table.columns}
    naming = [name for name in table.columns[: table.naming] if name not in _SAID_ONCE]
    blocks = list[list[str]]()
    for name in (name for name in table.columns if name not in naming):
        if not blocks or sum(widths[each] + _PADDING for each in (*blocks[-1], name)) > _LINE:
            blocks.append(list(naming))
        blocks[-1].append(name)
    tabulars = (_tabular(table, {name: widths[name] for name in block}) for block in blocks)
    body = "\\par\\medskip\n".join(tabulars)
    return f"{{\\footnotesize\\setlength{{\\tabcolsep}}{{3pt}}\n{body}\\par}}\n"


def figure_as_latex(chart: Chart) -> str:
    width = min(len(chart.panels), chart.columns, 2) / 2
    return (
        "\\begin{figure}\n\\centering\n"
        f"\\includegraphics[width={width:g}\\linewidth,height=0.8\\textheight,keepaspectratio]"
        f"{{{chart.name}.pdf}}\n"
        f"\\caption{{{escaped(f'{chart.title}. {chart.caption}')}}}\n\\end{{figure}}\n"
    )


def _tabular(table: Table, widths: dict[str, float]) -> str:
    def line(cells: list[str]) -> str:
        # \raggedright also keeps a leading [ from being read as part of the line break before it.
        return " & ".join(rf"\raggedright {_cell(cell)}" for cell in cells) + r" \tabularnewline"

    squeeze = min(1, (_LINE - _PADDING * len(widths)) / sum(widths.values()))
    columns = "".join(rf"p{{{squeeze * width / _LINE:.3f}\linewidth}}" for width in widths.values())
    body = [line([row[name] for name in widths]) for row in table.rows]
    rules = [r"\toprule", line(list(widths)), r"\midrule", *body, r"\bottomrule"]
    return "\n".join(
        [rf"\noindent\begin{{tabular}}{{@{{}}{columns}@{{}}}}", *rules, "\\end{tabular}\n"]
    )


def _cell(text: str) -> str:
    words = (map(escaped, _pieces(word)) for word in _WORD.findall(text))
    space = r"\newline{}" if _ESTIMATE.fullmatch(text) else " "
    return space.join(r"\allowbreak{}".join(pieces).replace(" ", "~") for pieces in words)


def _pieces(word: str) -> list[str]:
    """A long name may break after an underscore or a slash, and anywhere if it has none."""
    if len(word) <= _LONGEST_WORD or word.startswith("["):
        return [word]
    return re.findall(rf"[^_/-]{{1,{_LONGEST_WORD}}}[_/-]?|[_/-]", word)


def _column_width(title: str, table: Table) -> float:
    """Wide enough for its longest word, and for prose or names a good deal more."""
    cells = [row[title] for row in table.rows]
    words = (word for text in (title, *cells) for word in _WORD.findall(text))
    longest = max(_width(piece) for word in words for piece in _pieces(word))
    return max(longest, min(max(map(_width, cells)) / 2.5, _PROSE), _width(title) / 3)


def _width(text: str) -> float:
    """It errs on the wide side."""
    return sum(0.7 if c in _NARROW else 1.75 if c in _WIDE or c.isupper() else 1.08 for c in text)
