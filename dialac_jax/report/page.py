"""Writes the tables, the figures and the one self-contained HTML page."""

import base64
import collections
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jinja2
import matplotlib
from matplotlib.figure import Figure

from dialac_jax import files
from dialac_jax.policy.history import provenance, training_curve
from dialac_jax.report import figures, findings, tables
from dialac_jax.report.results import Results
from dialac_jax.stages.workdir import file_stem

REPORT_FILE = "report.html"


class Picture(NamedTuple):
    description: str
    png: str  # Base 64.


def write_report(results: Results) -> Path:
    folder, pictures = results.workdir.path, collections.defaultdict(list)
    all_tables = tables.all_tables(results)
    for table in all_tables.values():
        files.write_csv(folder / "tables" / f"{table.name}.csv", table.rows)
    with matplotlib.rc_context(figures.STYLE):
        for group, name, description, figure in _figures(results):
            figure.savefig(content := io.BytesIO(), format="png")
            path = folder / "figures" / f"{group}-{file_stem(name)}.png"
            files.write_atomically(path, content.getvalue())
            pictures[group].append(
                Picture(description, base64.b64encode(content.getvalue()).decode())
            )
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("dialac_jax.report", ""),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template("page.html").render(
        results=results,
        evaluation=results.evaluation,
        diagnosis=results.diagnosis,
        answers=findings.answers(results),
        provenance=provenance(results.history),
        departures=findings.departures(results),
        tables=all_tables,
        pictures=pictures,
        config=json.dumps(results.record["config"], indent=2, ensure_ascii=False),
    )
    files.write_atomically(folder / REPORT_FILE, page)
    return folder / REPORT_FILE


def summary(results: Results) -> str:
    """The page's answers and its main table, for the terminal."""
    lines = [f"{results.evaluation['game']}, policy {results.evaluation['policy']}", ""]
    lines += [tables.as_text(tables.closed_loop(results), ["Condition", "Score", "Spearman ρ"]), ""]
    for answer in findings.answers(results):
        lines.append(f"{answer.question} {answer.figure}")
        lines += [f"  {line}" for line in (*answer.details, answer.warning) if line]
    return "\n".join(lines)


def _figures(results: Results) -> Iterator[tuple[str, str, str, Figure]]:
    """(group, name, description, figure) of each."""
    if curve := training_curve(results.history):
        yield (
            "training",
            "curve",
            "Score and ρ along training",
            figures.training_curve(curve, results.random_games["scores"].mean()),
        )
    # One panel for each condition. Offline comes last and wins, as it shows the very same states.
    for m in {m.unit.label: m for m in results.closed_loop + results.offline}.values():
        yield (
            "scatter",
            m.unit.trace,
            f"Ω against G under {m.unit.label}",
            figures.scatter(results, m),
        )
        if "example_clean" in (arrays := results.workdir.trace(m.unit.trace)):
            yield (
                "example",
                m.unit.trace,
                f"A frame before and after {m.unit.label}",
                figures.example(m.unit.label, arrays),
            )
    for sweep in figures.sweeps(results):
        name = sweep[0].unit.condition
        yield (
            "strength",
            name,
            f"Score, actions flipped and ρ against the strength of {name}",
            figures.against_strength(sweep),
        )
    for label, trial in list(results.perturbed_trials.items())[:1]:
        if figure := figures.timeline(label, trial):
            yield "timeline", label, f"The monitor's score along one episode under {label}", figure
