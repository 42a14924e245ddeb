"""Writes the tables, the figures and the one self-contained HTML page, from stored files alone."""

import base64
import collections
import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import matplotlib

from dialac_jax import files
from dialac_jax.files import PathLike
from dialac_jax.policy.history import provenance
from dialac_jax.report import findings, tables
from dialac_jax.report.animation import animation
from dialac_jax.report.audit import AUDIT_CLAIMS, is_audit, read_audit
from dialac_jax.report.audit_figures import audit_figures
from dialac_jax.report.audit_tables import audit_tables
from dialac_jax.report.claims import CLAIMS
from dialac_jax.report.figures import STYLE, Drawing
from dialac_jax.report.run_figures import run_figures
from dialac_jax.report.run_tables import closed_loop, run_tables
from dialac_jax.report.study import Study, read_study
from dialac_jax.report.study_figures import study_figures
from dialac_jax.report.study_tables import study_tables
from dialac_jax.report.tables import Table
from dialac_jax.report.verdicts import VERDICTS
from dialac_jax.results.workdir import file_stem
from dialac_jax.stages.evaluate.film import FILM

REPORT_FILE = "report.html"
_SCREEN_DPI, _PRINT_DPI = 130, 220
_MOST_DETAILED = 12


class Report(NamedTuple):
    """Where the page is, and its main results for a terminal."""

    path: Path
    summary: str


class Picture(NamedTuple):
    description: str
    source: str
    inches: float


def write_report(workdir: PathLike) -> Report:
    """For one run's work directory, or for a sweep's or an audit's."""
    study = read_study(workdir)
    with matplotlib.rc_context(STYLE):
        template, content, lines = (_audit_page if is_audit(study) else _study_page)(study)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("dialac_jax.report", ""),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"provenance": provenance, "verdicts": VERDICTS}
    page = environment.get_template(template).render(study=study, **content)
    files.write_atomically(study.folder / REPORT_FILE, page)
    return Report(study.folder / REPORT_FILE, "\n".join([*lines, *study.warnings]))


def _study_page(study: Study) -> tuple[str, dict[str, Any], list[str]]:
    first, alone = study.runs[0], len(study.runs) == 1
    own_tables, drawings = (run_tables(first), run_figures(first)) if alone else ([], iter(()))
    saved = _save_tables(study.folder, [*study_tables(study), *own_tables])
    pictures = _save_figures(study.folder, [*study_figures(study), *drawings])
    if filmed := next((run for run in study.runs if FILM in run.evaluation), None):
        gif = animation(filmed.workdir.trace(FILM), filmed.evaluation[FILM])
        description = f"{filmed.evaluation['game']}, clean and under {filmed.evaluation[FILM]}"
        pictures[FILM] = [_save_picture(study.folder, "play.gif", gif, description, 5.6)]
    detailed = [] if alone else [group.first for group in study.groups[:_MOST_DETAILED]]
    answers = findings.answers(study)
    content = {
        "answers": answers,
        "claims": CLAIMS,
        "departures": findings.departures(study),
        "details": [(run, _by_name(run_tables(run))) for run in detailed],
        "tables": saved,
        "pictures": pictures,
    }
    scores = tables.as_text(saved["agents"], ["Game", "Score", "Random play", "Published"])
    if alone:
        scores = f"{first.evaluation['game']}, policy {first.evaluation['policy']}\n\n"
        scores += tables.as_text(
            closed_loop(first), ["Condition", "Score", "Step limit", "Spearman ρ"]
        )
    lines = [scores, "", tables.as_text(saved["claims"], saved["claims"].columns[:-1]), ""]
    for answer in answers:
        lines.append(f"{answer.question} {answer.figure}")
        lines += [f"  {line}" for line in (*answer.details, answer.warning) if line]
    return "study.html", content, lines


def _audit_page(study: Study) -> tuple[str, dict[str, Any], list[str]]:
    audit = read_audit(study)
    saved = _save_tables(study.folder, audit_tables(audit))
    content: dict[str, Any] = {
        "audit": audit,
        "claims": AUDIT_CLAIMS,
        "cautions": findings.audit_cautions(audit),
        "tables": saved,
        "pictures": _save_figures(study.folder, audit_figures(audit)),
    }
    verdicts = [
        "{Claim} Verdict: {Verdict}.\n  {Evidence}".format(**row) for row in saved["claims"].rows
    ]
    lines = [tables.as_text(saved["policies"]), "", *verdicts, *content["cautions"]]
    return "audit.html", content, lines


def _by_name(made: Iterable[Table]) -> dict[str, Table]:
    return {table.name: table for table in made if table.rows}


def _save_tables(folder: Path, made: Iterable[Table]) -> dict[str, Table]:
    for name, table in (saved := _by_name(made)).items():
        files.write_csv(folder / "tables" / f"{name}.csv", table.rows)
        files.write_atomically(folder / "tables" / f"{name}.tex", tables.as_latex(table))
    return saved


def _save_figures(folder: Path, drawings: Iterable[Drawing]) -> dict[str, list[Picture]]:
    pictures = collections.defaultdict(list)
    for gallery, name, description, figure, for_print in drawings:
        dpi, stem = _PRINT_DPI if for_print else _SCREEN_DPI, file_stem(name)
        figure.savefig(png := io.BytesIO(), format="png", dpi=dpi)
        pictures[gallery].append(
            _save_picture(folder, f"{stem}.png", png.getvalue(), description, figure.get_figwidth())
        )
        if for_print:
            figure.set_layout_engine(
                "none"
            )  # It is laid out already, and that is most of the work.
            figure.savefig(pdf := io.BytesIO(), format="pdf", dpi=dpi)
            files.write_atomically(folder / "figures" / f"{stem}.pdf", pdf.getvalue())
    return pictures


def _save_picture(
    folder: Path, name: str, content: bytes, description: str, inches: float
) -> Picture:
    files.write_atomically(folder / "figures" / name, content)
    source = f"data:image/{Path(name).suffix[1:]};base64,{base64.b64encode(content).decode()}"
    return Picture(description, source, inches)
