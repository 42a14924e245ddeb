"""The main results as text for a terminal."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from dialac_jax.analysis.answers import answers
from dialac_jax.analysis.audit import cautions, is_audit, read_audit
from dialac_jax.analysis.robustness import is_robustness, uncertifiable
from dialac_jax.analysis.study import Study
from dialac_jax.report.tables import as_text, formatted

if TYPE_CHECKING:
    import pandas as pd

Frames = Mapping[str, "pd.DataFrame"]

_HARM = ["condition", "harm", "score_lost", "lost_by_random_play", "step_limit"]
_HARM += ["flipped_share", "regret"]
_COMPARED = ["game", "first", "second", "mode", "step_limit", "paired"]
_COMPARED += ["difference", "improvement", "first_iqm", "second_iqm"]


def summary(study: Study, tables: Frames) -> str:
    if is_audit(study):
        parts = _audit(study, tables)
    elif is_robustness(study):
        parts = [as_text(formatted(tables["robustness"])), "", *uncertifiable(study)]
    else:
        parts = _study(study, tables)
    return "\n".join([*parts, *study.warnings])


def comparison_text(table: "pd.DataFrame") -> str:
    return as_text(formatted(table, _COMPARED))


def _study(study: Study, tables: Frames) -> list[str]:
    if len(study.runs) > 1:
        shown = ["game", "score", "random_score", "published_score"]
        lines = [as_text(formatted(tables["agents"], shown)), ""]
    else:
        evaluation = study.runs[0].evaluation
        lines = [f"{evaluation.game}, policy {evaluation.policy}", ""]
        lines += [as_text(formatted(tables["harm"], _HARM)), ""] if "harm" in tables else []
    lines += [as_text(formatted(tables["claims"].drop(columns="share_of_published"))), ""]
    for answer in answers(study):
        lines.append(f"{answer.question} {answer.figure}")
        lines += [f"  {line}" for line in (*answer.details, answer.warning) if line]
    return lines


def _audit(study: Study, tables: Frames) -> list[str]:
    verdicts = [
        "{claim} Of {of}: {verdict}.\n  {evidence}".format(**row)
        for row in tables["claims"].to_dict("records")
    ]
    return [as_text(formatted(tables["policies"])), "", *verdicts, *cautions(read_audit(study))]
