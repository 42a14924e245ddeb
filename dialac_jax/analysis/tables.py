"""Every table of a run, a sweep or an audit, by the name that it is saved under."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from dialac_jax.analysis import convexity, correlation, detection, harm, published, scores
from dialac_jax.analysis.audit import is_audit, read_audit
from dialac_jax.analysis.audit_tables import audit_tables
from dialac_jax.analysis.claims import verdict_tables
from dialac_jax.analysis.drops import drop_rows
from dialac_jax.analysis.explanations import explanation_row
from dialac_jax.analysis.overview import overview_rows
from dialac_jax.analysis.robustness import is_robustness, robustness_rows
from dialac_jax.analysis.strengths import setting_rows
from dialac_jax.analysis.study import Group, Study
from dialac_jax.results.run import Run
from dialac_jax.results.tables import Row, frames

if TYPE_CHECKING:
    import pandas as pd


def tables_of(study: Study) -> dict[str, "pd.DataFrame"]:
    """Without those that are empty."""
    return frames(rows_by_table(study))


def rows_by_table(study: Study) -> dict[str, list[Row]]:
    """It names every table of this kind of report, also those that have no rows."""
    tables = {
        "overview": _all(study.subjects, overview_rows),
        "harm": _all(study.subjects, harm.harm_rows),
        "agents": list(map(scores.agent_row, study.groups)),
        "table1": list(map(correlation.clean_row, study.subjects)),
        "settings": _all(study.subjects, _setting_rows),
        "detection": _all(study.subjects, detection.flagged_rows),
    }
    if is_audit(study):
        return tables | audit_tables(read_audit(study))
    if is_robustness(study):
        return tables | {"robustness": _all(study.groups, robustness_rows)}
    return tables | _study_tables(study) | (run_tables(study.runs[0]) if study.is_one_run else {})


def run_tables(run: Run) -> dict[str, list[Row]]:
    return {
        "scores": scores.player_rows(run),
        "closed_loop": correlation.closed_loop_rows(run),
        "offline": correlation.offline_rows(run),
        "perturbations": harm.distance_rows(run),
        "algorithm1": detection.algorithm1_rows(run),
        "detectors": detection.detector_rows(run),
        "detectors_by_condition": detection.detector_condition_rows(run),
    }


def _setting_rows(group: Group) -> list[Row]:
    return [{"game": group.name} | row for row in setting_rows(group.first)]


def _study_tables(study: Study) -> dict[str, list[Row]]:
    subjects, examined = study.subjects, study.examined
    return verdict_tables(study) | {
        "table2": correlation.rival_rows(study),
        "table3": _all(subjects, lambda g: correlation.perturbed_rows(g, published.ATTACKS)),
        "table4": _all(subjects, lambda g: correlation.perturbed_rows(g, published.SHIFTS)),
        "drops": _all(subjects, drop_rows),
        "explanations": list(map(explanation_row, examined)),
        "theory": list(map(convexity.theory_summary, examined)),
        "convexity": _all(examined, convexity.clean_rows),
        "convexity_perturbed": _all(examined, convexity.perturbed_rows),
        "controls": [correlation.control_row(study, group) for group in examined],
        "noise_control": _all(examined, correlation.noise_control_rows),
        "replay_control": _all(examined, correlation.replay_control_rows),
    }


def _all(groups: list[Group], rows_of: Callable[[Group], list[Row]]) -> list[Row]:
    return [row for group in groups for row in rows_of(group)]
