"""A sweep in the terminal: what it would cost, and where it stands."""

import collections
from pathlib import Path
from typing import NamedTuple

from dialac_jax.report.tables import Table, as_text
from dialac_jax.results import manifest
from dialac_jax.results.manifest import DONE, FAILED
from dialac_jax.sweep.plan import Job
from dialac_jax.terminal import duration


class Progress(NamedTuple):
    """`is_over` when no job of the whole sweep has yet to end, and some are done."""

    text: str
    has_failures: bool
    is_over: bool


def costs(folder: Path, jobs: list[Job]) -> str:
    rows, total = [], 0.0
    for job, status in zip(jobs, manifest.statuses(folder, [j.entry for j in jobs]), strict=True):
        trains = f"trains {job.experiment.train.steps:,} steps"
        policy, seconds = job.policy_label or trains, job.core_seconds
        row = {"Job": job.entry.name, "Policy": policy, "State": status.state}
        rows.append(row | {"On one core": duration(seconds) if seconds else "unknown"})
        total += (seconds or 0) * (status.state != DONE)
    left = sum(row["State"] != DONE for row in rows)
    cost = f": roughly {duration(total)} on one core" if total else ""
    return f"{_text(rows)}{left} of {len(jobs)} jobs are left{cost}."


def progress(folder: Path, shown: list[manifest.Entry] | None = None) -> Progress:
    """By default it shows all the jobs."""
    everything = manifest.statuses(folder, manifest.read_manifest(folder))
    wanted = set(shown or ())
    listed = [status for status in everything if shown is None or status.entry in wanted]
    rows = [
        {
            "Job": status.entry.name,
            "State": status.state,
            "Time": duration(status.seconds) if status.seconds else "",
            "Cause": status.detail,
        }
        for status in listed
    ]
    counts = collections.Counter(status.state for status in listed)
    states = {status.state for status in everything}
    return Progress(
        _text(rows) + (", ".join(f"{n} {state}" for state, n in counts.items()) or "No jobs") + ".",
        FAILED in counts,
        states - {FAILED} == {DONE},
    )


def _text(rows: list[dict[str, str]]) -> str:
    return as_text(Table(rows)) + "\n\n" if rows else ""
