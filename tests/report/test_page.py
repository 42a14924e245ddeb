import ast
import re
import shutil
import subprocess

import jinja2
import matplotlib
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg

from dialac_jax.analysis.study import read_study
from dialac_jax.report import figures, page
from tests.report.pages import KINDS, as_read, reported
from tests.support import ROOT

REPORT = ROOT / "dialac_jax" / "report"


def test_the_report_imports_nothing_to_compute_with():
    imported = set()
    for path in REPORT.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                module = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                imported |= {module + alias.name for alias in node.names}
    computing = r"numpy|scipy|jax\b|statistics|dialac_jax\.(statistics|detection|results\.traces)"
    found = {name for name in imported if re.match(computing, name)}
    assert found == {"dialac_jax.statistics.intervals.Estimate"}


@pytest.mark.parametrize("wrong", ["tables.harn", "figures.gap", "study.warning", "anwsers"])
def test_a_misspelt_name_in_a_template_is_an_error(wrong):
    source = '{% import "parts.html" as parts %}{{ parts.table(' + wrong + ', "Title") }}'
    known = {"tables": {"harm": None}, "figures": {"gaps": None}, "study": {"warnings": []}}
    with pytest.raises(jinja2.UndefinedError):
        page.templates().from_string(source).render(known)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_each_symbol_is_defined_in_the_paragraph_where_it_first_appears(kind, tmp_path_factory):
    markup = (reported(kind, tmp_path_factory) / "report.html").read_text()
    blocks = re.split(r"<(?:p|li|figure)\b", markup.partition("<body>")[2].partition("<script>")[0])
    for symbol in ("ρ", "Ω", "ε", "μ", "σ", "Algorithm 1"):
        first = next(block for block in blocks if symbol in as_read(f"<p{block}"))
        assert f"<dfn>{symbol}</dfn>" in first


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_no_label_of_a_figure_leaves_its_tile(kind, tmp_path_factory):
    charts = page._page(read_study(reported(kind, tmp_path_factory))).charts
    with matplotlib.rc_context(figures.STYLE):
        for chart in (chart for chart in charts if chart.panels):
            figure, cells, legend = figures.laid_out(chart)
            renderer = FigureCanvasAgg(figure).get_renderer()
            tiles = [
                figure.transFigure.transform_bbox(_bounds(x, figure)) for x in (*cells, legend) if x
            ]
            for artist in (*figure.axes, *figure.legends):
                drawn = artist.get_tightbbox(renderer)
                assert any(
                    all(tile.padded(1).contains(*p) for p in drawn.corners()) for tile in tiles
                ), chart.name


def _bounds(box, figure):
    return matplotlib.transforms.Bbox.from_bounds(*box.within(figure))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not on PATH")
@pytest.mark.parametrize("kind", KINDS)
def test_all_its_latex_compiles_within_an_articles_width(kind, tmp_path_factory, tmp_path):
    folder = reported(kind, tmp_path_factory)
    for path in folder.glob("figures/*.pdf"):
        shutil.copy(path, tmp_path)
    body = "\\clearpage\n".join(path.read_text() for path in sorted(folder.glob("*/*.tex")))
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    (tmp_path / "paper.tex").write_text(f"{preamble}\n{body}\\end{{document}}\n")
    command = ["pdflatex", "-interaction=nonstopmode", "-no-shell-escape", "paper.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout[-2000:]
    assert re.findall(r"Overfull \\hbox.*\n.*", done.stdout) == []
