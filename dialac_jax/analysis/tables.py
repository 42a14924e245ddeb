"""Every table of a run, a sweep or an audit, by the name that it is saved under."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from dialac_jax.analysis import convexity, correlation, detection, harm, published, scores
from dialac_jax.analysis.audit import is_audit, read_audit
from dialac_jax.analysis.audit_tables import audit_tables
from dialac_jax.analysis.claims import verdict_tables
from dialac_jax.analysis.robustness import is_robustness, robustness_rows
from dialac_jax.analysis.study import Group, Study
from dialac_jax.results.run import Run
from dialac_jax.results.tables import Row, frames

if TYPE_CHECKING:
    import pandas as pd


def tables_of(study: Study) -> dict[str, "pd.DataFrame"]:
    if is_audit(study):
        return frames(
            audit_tables(read_audit(study)) | {"harm": _all(study.groups, harm.harm_rows)}
        )
    if is_robustness(study):
        rows = {"robustness": robustness_rows, "harm": harm.harm_rows}
        return frames({name: _all(study.groups, rows_of) for name, rows_of in rows.items()})
    alone = run_tables(study.runs[0]) if len(study.runs) == 1 else {}
    return frames(_study_tables(study)) | alone


def run_tables(run: Run) -> dict[str, "pd.DataFrame"]:
    tables = {
        "scores": scores.player_rows(run),
        "closed_loop": correlation.closed_loop_rows(run),
        "offline": correlation.offline_rows(run),
        "perturbations": harm.distance_rows(run),
        "algorithm1": detection.algorithm1_rows(run),
        "detectors": detection.detector_rows(run),
        "detectors_by_condition": detection.detector_condition_rows(run),
    }
    return frames(tables)


def _study_tables(study: Study) -> dict[str, list[Row]]:
    subjects, examined = study.subjects, study.examined
    return verdict_tables(study) | {
        "agents": list(map(scores.agent_row, study.groups)),
        "harm": _all(subjects, harm.harm_rows),
        "table1": list(map(correlation.clean_row, subjects)),
        "table2": correlation.rival_rows(study),
        "table3": _all(subjects, lambda g: correlation.perturbed_rows(g, published.ATTACKS)),
        "table4": _all(subjects, lambda g: correlation.perturbed_rows(g, published.SHIFTS)),
        "detection": _all(subjects, detection.flagged_rows),
        "theory": list(map(convexity.theory_summary, examined)),
        "convexity": _all(examined, convexity.clean_rows),
        "convexity_perturbed": _all(examined, convexity.perturbed_rows),
        "controls": list(map(correlation.control_row, examined)),
        "noise_control": _all(examined, correlation.noise_control_rows),
        "replay_control": _all(examined, correlation.replay_control_rows),
    }


def _all(groups: list[Group], rows_of: Callable[[Group], list[Row]]) -> list[Row]:
    return [row for group in groups for row in rows_of(group)]
