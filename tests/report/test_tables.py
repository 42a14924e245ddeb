import numpy as np

from dialac_jax.report.latex import table_as_latex
from dialac_jax.report.tables import Table, formatted
from dialac_jax.results.tables import frame
from dialac_jax.statistics.intervals import Estimate


def test_a_table_is_numbers_until_it_is_formatted():
    table = frame(
        [
            {"game": "A", "score": Estimate(1100, 588, 2250, 8), "paper_change": -0.0001},
            {"game": "B", "score": None, "paper_change": None},
        ]
    )
    assert list(table) == ["game", "score", "score_low", "score_high", "score_n", "paper_change"]
    np.testing.assert_equal(
        table.iloc[:, 1:5].to_numpy(), [[1100, 588, 2250, 8], [np.nan] * 3 + [0]]
    )
    assert formatted(table).rows == [
        {"Game": "A", "Mean score": "1,100 [588, 2,250]", "Paper's change": "0.000"},
        {"Game": "B", "Mean score": "–", "Paper's change": "–"},
    ]


def test_latex_takes_no_cell_for_a_command():
    text = table_as_latex(Table([{"ρ": "[\\x^", "b": "−1 {$#~}"}]))
    assert r"\raggedright $\rho$ & \raggedright b \tabularnewline" in text
    assert r"\raggedright [\textbackslash{}x\textasciicircum{} & " in text
    assert r"$-$1 \{\$\#\textasciitilde{}\} \tabularnewline" in text


def test_a_wide_table_goes_on_below_with_its_rows_names():
    cells = {f"c{i}": "0.123 [0.100, 0.200]" for i in range(9)}
    text = table_as_latex(Table([{"name": "blur", **cells}]))
    assert text.count("blur") == text.count(r"\begin{tabular}") == 2
    assert all(text.count(name) == 1 for name in cells)
