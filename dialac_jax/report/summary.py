"""The main results as text for a terminal."""

import textwrap
from collections.abc import Mapping
from typing import TYPE_CHECKING

from dialac_jax.analysis.answers import QUESTIONS, Answers
from dialac_jax.analysis.audit import cautions, is_audit, read_audit
from dialac_jax.analysis.robustness import breaking_point, is_robustness, uncertifiable
from dialac_jax.analysis.study import Study
from dialac_jax.report.tables import as_text, formatted

if TYPE_CHECKING:
    import pandas as pd

Frames = Mapping[str, "pd.DataFrame"]

_WIDTH = 100
_OVERVIEW = ["condition", "score_lost", "harm", "flipped_share", "direction", "caught_by"]
_COMPARED = ["game", "first", "second", "mode", "step_limit", "paired"]
_COMPARED += ["difference", "improvement", "first_iqm", "second_iqm"]


def summary(study: Study, tables: Frames, answered: Answers) -> str:
    if is_audit(study):
        parts = _audit(study, tables)
    elif is_robustness(study):
        parts = [as_text(formatted(tables["robustness"])), ""]
        parts += [*(breaking_point(group).text for group in study.groups), *uncertifiable(study)]
    else:
        parts = _study(study, tables, answered)
    return "\n".join([*parts, *study.warnings])


def comparison_text(table: "pd.DataFrame") -> str:
    return as_text(formatted(table, _COMPARED))


def _study(study: Study, tables: Frames, answered: Answers) -> list[str]:
    if study.is_one_run:
        evaluation = study.runs[0].evaluation
        lines = [f"{evaluation.game}, policy {evaluation.policy}", ""]
        if "overview" in tables:
            lines += [as_text(formatted(tables["overview"], _OVERVIEW)), ""]
    else:
        shown = ["game", "score", "random_score", "published_score"]
        lines = [as_text(formatted(tables["agents"], shown)), ""]
    for question, statements in zip(QUESTIONS, answered, strict=True):
        paragraphs = (
            textwrap.fill(said.text, _WIDTH, break_on_hyphens=False) for said in statements
        )
        lines += [question, *(textwrap.indent(x, "  ") for x in paragraphs)] if statements else []
    return [*lines, "", as_text(formatted(tables["claims"], without=["share_of_published"]))]


def _audit(study: Study, tables: Frames) -> list[str]:
    verdicts = [
        "{claim} Of {of}: {verdict}.\n  {evidence}".format(**row)
        for row in tables["claims"].to_dict("records")
    ]
    return [as_text(formatted(tables["policies"])), "", *verdicts, *cautions(read_audit(study))]
