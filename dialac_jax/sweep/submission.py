"""What any launcher does in a sweep's folder, whether its jobs run here or on Slurm."""

import secrets
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dialac_jax import files
from dialac_jax.errors import DialacError
from dialac_jax.lease import is_leased_elsewhere
from dialac_jax.results import manifest, outputs
from dialac_jax.results.manifest import DONE, FAILED, MANIFEST, RUNNING, WAITING
from dialac_jax.results.workdir import CONFIG, EPISODES_CSV
from dialac_jax.sweep.plan import Job, Plan
from dialac_jax.sweep.task import Task

LOGS = "logs"
_JOB_BYTES = 3e9  # Besides replay.


def begin(plan: Plan, folder: Path, jobs: list[Job]) -> list[Job]:
    """Records the plan, and returns those of `jobs` that need running."""
    if (folder / CONFIG).exists():
        raise DialacError(f"{folder} holds one run. Choose another work directory for a sweep.")
    if (folder / MANIFEST).exists():
        before = files.read_stamped(folder / MANIFEST, "sweep")  # Refuses another program's.
    else:
        before = {}
        ours = *outputs.named_as_ours(folder), outputs.LEDGER, EPISODES_CSV
        outputs.refuse_to_replace(folder, ours)
    entries = [job.entry for job in plan.jobs]
    manifest.write_note(folder / MANIFEST, manifest.Manifest(entries, plan.request))
    now = manifest.statuses(folder, [job.entry for job in jobs])
    for job, status in zip(jobs, now, strict=True):
        # Its weights may have changed behind the same name. If not, it reuses all its traces.
        if job.runs_users_code and status.state == DONE:
            task_for(job, folder).note(WAITING)
    left = unfinished(folder, jobs)
    if before and (left or before != files.read_stamped(folder / MANIFEST, "sweep")):
        outputs.withdraw(folder)
    return left


def unfinished(folder: Path, jobs: list[Job]) -> list[Job]:
    """A job that another host holds counts, since that host may have died. Its task finds out."""

    def may_be_dead(job: Job) -> bool:
        own = folder / job.entry.name
        submission = manifest.read_note(own / manifest.SUBMISSION, manifest.Submission)
        return is_leased_elsewhere(own) and not (submission and submission.slurm_id)

    now = manifest.statuses(folder, [job.entry for job in jobs])
    return [
        job
        for job, status in zip(jobs, now, strict=True)
        if status.state in (WAITING, FAILED) or (status.state == RUNNING and may_be_dead(job))
    ]


def task_for(job: Job, folder: Path, environment: Mapping[str, str | None] = {}) -> Task:
    own = folder.resolve() / job.entry.name
    return Task(own, job.entry.inputs, job.config, job.overrides, dict(environment))


def new_log_folder(folder: Path) -> Path:
    """submitit names a local job's files by its process id, which two containers may share."""
    return folder.resolve() / LOGS / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"


def note_submission(folder: Path, job: Job, submitted: Any, slurm_id: str = "") -> None:
    log = submitted.paths.stdout.relative_to(folder.resolve()).as_posix()
    path = folder / job.entry.name / manifest.SUBMISSION
    manifest.write_note(path, manifest.Submission(log, slurm_id))


def most_bytes(jobs: list[Job]) -> float:
    """The memory that the hungriest job needs."""
    return _JOB_BYTES + max((job.replay_bytes for job in jobs), default=0)
