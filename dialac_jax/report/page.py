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
from dialac_jax.analysis.answers import answers
from dialac_jax.analysis.audit import AUDIT_CLAIMS, cautions, is_audit, read_audit
from dialac_jax.analysis.claims import CLAIMS
from dialac_jax.analysis.departures import departures
from dialac_jax.analysis.harm import NEGLIGIBLE
from dialac_jax.analysis.robustness import is_robustness, uncertifiable
from dialac_jax.analysis.study import Study, read_study
from dialac_jax.analysis.tables import run_tables, tables_of
from dialac_jax.analysis.verdicts import VERDICTS
from dialac_jax.files import PathLike
from dialac_jax.lease import leased
from dialac_jax.policy.history import provenance
from dialac_jax.report.animation import animation
from dialac_jax.report.audit_figures import audit_figures
from dialac_jax.report.figures import STYLE, Drawing
from dialac_jax.report.robustness_figure import robustness_figure
from dialac_jax.report.run_figures import run_figures
from dialac_jax.report.study_figures import study_figures
from dialac_jax.report.summary import Frames, summary
from dialac_jax.report.tables import Table, as_latex, formatted
from dialac_jax.results import outputs
from dialac_jax.results.outputs import REPORT_FILE
from dialac_jax.results.records import FILM
from dialac_jax.results.store import file_stem
from dialac_jax.results.traces import Film
from dialac_jax.results.workdir import EPISODES_CSV

_SCREEN_DPI, _PRINT_DPI = 130, 220
_FILM_INCHES = 5.6
_MOST_DETAILED = 12


class Report(NamedTuple):
    """Where the page is, and its main results for a terminal."""

    path: Path
    summary: str


class Picture(NamedTuple):
    """`files` are by name under figures/. The page shows the first."""

    gallery: str
    description: str
    inches: float
    files: dict[str, bytes]

    @property
    def source(self) -> str:
        name, content = next(iter(self.files.items()))
        return f"data:image/{Path(name).suffix[1:]};base64,{base64.b64encode(content).decode()}"


def write_report(workdir: PathLike) -> Report:
    """For one run's work directory, or for a sweep's or an audit's."""
    study = read_study(workdir)
    with leased(study.folder):
        frames = tables_of(study)
        tables = _formatted(frames)
        with matplotlib.rc_context(STYLE):
            template, content, pictures = _page(study, frames)
        made: dict[str, bytes | str] = {}
        for name, table in tables.items():
            made[f"tables/{name}.csv"] = files.as_csv(frames[name].to_dict("records"))
            made[f"tables/{name}.tex"] = as_latex(table)
        made |= {f"figures/{name}": x for picture in pictures for name, x in picture.files.items()}
        if study.statuses:
            made[EPISODES_CSV] = files.as_csv(study.episodes)
        made[REPORT_FILE] = _render(template, pictures, study=study, tables=tables, **content)
        outputs.publish(study.folder, made)
    return Report(study.folder / REPORT_FILE, summary(study, frames))


def _page(study: Study, frames: Frames) -> tuple[str, dict[str, Any], list[Picture]]:
    if is_audit(study):
        return _audit_page(study)
    if is_robustness(study):
        pictures = _drawn([robustness_figure(frames["robustness"])])
        return "robustness.html", {"uncertifiable": uncertifiable(study)}, pictures
    return _study_page(study)


def _study_page(study: Study) -> tuple[str, dict[str, Any], list[Picture]]:
    alone = len(study.runs) == 1
    pictures = _drawn([*study_figures(study), *(run_figures(study.runs[0]) if alone else ())])
    if filmed := next((run for run in study.runs if run.evaluation.film), None):
        label = filmed.evaluation.film or ""
        gif = {"play.gif": animation(filmed.trace(FILM, Film), label)}
        description = f"{filmed.evaluation.game}, clean and under {label}"
        pictures.append(Picture(FILM, description, _FILM_INCHES, gif))
    detailed = [] if alone else [group.first for group in study.groups[:_MOST_DETAILED]]
    content = {
        "answers": answers(study),
        "claims": CLAIMS,
        "departures": departures(study),
        "details": [(run, _formatted(run_tables(run))) for run in detailed],
    }
    return "study.html", content, pictures


def _audit_page(study: Study) -> tuple[str, dict[str, Any], list[Picture]]:
    audit = read_audit(study)
    content = {"audit": audit, "claims": AUDIT_CLAIMS, "cautions": cautions(audit)}
    return "audit.html", content, _drawn(audit_figures(audit))


def _formatted(frames: Frames) -> dict[str, Table]:
    return {name: formatted(frame) for name, frame in frames.items()}


def _drawn(drawings: Iterable[Drawing]) -> list[Picture]:
    pictures = []
    for gallery, name, description, figure, for_print in drawings:
        saved = {}
        for kind in ("png", "pdf") if for_print else ("png",):
            content = io.BytesIO()
            figure.savefig(content, format=kind, dpi=_PRINT_DPI if for_print else _SCREEN_DPI)
            saved[f"{file_stem(name)}.{kind}"] = content.getvalue()
            figure.set_layout_engine("none")  # It is laid out now, and that is most of the work.
        pictures.append(Picture(gallery, description, figure.get_figwidth(), saved))
    return pictures


def _render(template: str, pictures: list[Picture], **content: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("dialac_jax.report", ""),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {
        "provenance": provenance,
        "verdicts": VERDICTS,
        "negligible": NEGLIGIBLE,
    }
    galleries = collections.defaultdict(list)
    for picture in pictures:
        galleries[picture.gallery].append(picture)
    return environment.get_template(template).render(pictures=galleries, **content)
