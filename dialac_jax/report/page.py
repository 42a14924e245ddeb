"""Writes the tables, the figures and the one self-contained HTML page, from stored files alone."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from dialac_jax import files
from dialac_jax.analysis.answers import answers
from dialac_jax.analysis.audit import AUDIT_CLAIMS, cautions, is_audit, read_audit
from dialac_jax.analysis.charts.chart import Chart
from dialac_jax.analysis.charts.of_audit import audit_charts
from dialac_jax.analysis.charts.of_robustness import robustness_chart
from dialac_jax.analysis.charts.of_run import run_charts
from dialac_jax.analysis.charts.of_study import MOST_PANELS, study_charts
from dialac_jax.analysis.claims import CLAIMS
from dialac_jax.analysis.departures import departures
from dialac_jax.analysis.films import reels
from dialac_jax.analysis.harm import NEGLIGIBLE
from dialac_jax.analysis.overview import impacts
from dialac_jax.analysis.reproduction import origin_of
from dialac_jax.analysis.robustness import breaking_point, is_robustness, uncertifiable
from dialac_jax.analysis.study import Study, read_study
from dialac_jax.analysis.tables import rows_by_table, run_tables
from dialac_jax.files import PathLike
from dialac_jax.lease import leased
from dialac_jax.policy.history import provenance
from dialac_jax.report.embedding import packed
from dialac_jax.report.exhibits import ShownFigure, ShownTable, shown_figure, shown_table
from dialac_jax.report.player import player_data
from dialac_jax.report.summary import summary
from dialac_jax.results import outputs
from dialac_jax.results.outputs import REPORT_FILE, SETTINGS_FILE
from dialac_jax.results.records import TRAINED
from dialac_jax.results.tables import Row, frames
from dialac_jax.results.workdir import EPISODES_CSV


class Report(NamedTuple):
    """Where the page is, and its main results for a terminal."""

    path: Path
    summary: str


class _Page(NamedTuple):
    """What one kind of report has of its own."""

    template: str
    charts: list[Chart]
    content: dict[str, Any]


def write_report(workdir: PathLike) -> Report:
    """For one run's work directory, or for a sweep's or an audit's."""
    study = read_study(workdir)
    with leased(study.folder):
        rows, page, origin = rows_by_table(study), _page(study), origin_of(study)
        answered = answers(study)
        tables = _shown(rows, has_one_game=len(study.groups) == 1)
        figures = {chart.name: shown_figure(chart) for chart in page.charts}
        made = _files("tables", tables) | _files("figures", figures)
        if study.statuses:
            made[EPISODES_CSV] = files.as_csv(study.episodes)
        if origin.settings_file:
            made[SETTINGS_FILE] = origin.settings_file
        template = templates().get_template(page.template)
        made[REPORT_FILE] = template.render(
            study=study,
            tables=tables,
            figures=figures,
            origin=origin,
            answers=answered,
            **_common(study),
            **page.content,
        )
        outputs.publish(study.folder, made)
    return Report(study.folder / REPORT_FILE, summary(study, frames(rows), answered))


def templates() -> jinja2.Environment:
    """A table or a figure with nothing to show is None, so only a misspelt name is undefined."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("dialac_jax.report", ""),
        undefined=jinja2.StrictUndefined,
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["packed"] = packed
    environment.globals |= {
        "provenance": provenance,
        "negligible": NEGLIGIBLE,
        "settings_file": SETTINGS_FILE,
        "trained": TRAINED,
    }
    return environment


def _files(
    folder: str, exhibits: Mapping[str, ShownTable | ShownFigure | None]
) -> dict[str, bytes | str]:
    return {
        f"{folder}/{shown.name}.{extension}": content
        for shown in filter(None, exhibits.values())
        for extension, content in shown.files.items()
    }


def _common(study: Study) -> dict[str, Any]:
    filmed = next(((group, found) for group in study.groups if (found := reels(group.first))), None)
    return {
        "impacts": [impact for group in study.subjects for impact in impacts(group)],
        "film": filmed and {"group": filmed[0], "reels": filmed[1], "data": player_data(filmed[1])},
    }


def _page(study: Study) -> _Page:
    if is_audit(study):
        audit = read_audit(study)
        findings = [(claim, claim.judge(audit)) for claim in AUDIT_CLAIMS]
        content: dict[str, Any] = {
            "audit": audit,
            "findings": findings,
            "cautions": cautions(audit),
        }
        return _Page("audit.html", audit_charts(audit), content)
    if is_robustness(study):
        verdicts = [(group, breaking_point(group)) for group in study.groups]
        content = {"verdicts": verdicts, "cautions": uncertifiable(study)}
        return _Page("robustness.html", [robustness_chart(study)], content)
    return _study_page(study)


def _study_page(study: Study) -> _Page:
    alone = study.is_one_run
    detailed = [] if alone else [group.first for group in study.groups[:MOST_PANELS]]
    content = {
        "claims": [(c, [(g, c.judge(study, g)) for g in study.subjects]) for c in CLAIMS],
        "cautions": list(dict.fromkeys(note for run in study.runs for note in run.notes)),
        "departures": departures(study),
        "jobs": [
            (run, _shown(run_tables(run), prefix=f"job{place}-"))
            for place, run in enumerate(detailed, 1)
        ],
    }
    charts = study_charts(study) + (run_charts(study.runs[0]) if alone else [])
    return _Page("study.html", charts, content)


def _shown(
    rows: dict[str, list[Row]], has_one_game: bool = False, prefix: str = ""
) -> dict[str, ShownTable | None]:
    def hidden(own: list[Row]) -> list[str]:
        """A column that names the one game again says nothing, unless no other names the row."""
        is_named_anyway = own and own[0].keys() & {"condition", "attack", "between", "claim"}
        return ["game"] if has_one_game and is_named_anyway else []

    return {name: shown_table(prefix + name, own, hidden(own)) for name, own in rows.items()}
