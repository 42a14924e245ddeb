import numpy as np

from dialac_jax.report.tables import Table, as_latex, formatted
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
        {"Game": "A", "Score": "1,100 [588, 2,250]", "Paper's change": "0.000"},
        {"Game": "B", "Score": "–", "Paper's change": "–"},
    ]


def test_latex_takes_no_cell_for_a_command():
    lines = as_latex(Table([{"ρ": "[\\x^", "b": "−1 {$#~}"}])).splitlines()
    assert lines[2] == r"{$\rho$} & b \\"
    assert lines[4] == (
        r"{[\textbackslash{}x\textasciicircum{}} & $-$1 \{\$\#\textasciitilde{}\} \\"
    )
