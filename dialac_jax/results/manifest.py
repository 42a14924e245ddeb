"""A sweep's folder: its list of jobs, and where each stands, read from their work directories."""

import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from dialac_jax import files
from dialac_jax.errors import DialacError
from dialac_jax.files import Json
from dialac_jax.results.workdir import InUse, exclusive

MANIFEST, RECORD, SUBMISSION, JOB_LOCK = "sweep.json", "job.json", "submission.json", ".job.lock"
DONE, RUNNING, QUEUED, FAILED, WAITING = "done", "running", "queued", "failed", "waiting"


class Entry(NamedTuple):
    """A job. Its `name` is its folder, and `inputs` a digest of all that decides its results."""

    name: str
    game: str
    label: str
    seed: int
    inputs: str


class Status(NamedTuple):
    """`detail` is a failure's cause. The seconds add up over attempts, but for killed ones."""

    entry: Entry
    state: str
    detail: str = ""
    seconds: float = 0.0
    core_seconds: float = 0.0


def write_manifest(folder: Path, entries: list[Entry]) -> None:
    write_note(folder / MANIFEST, {"jobs": [entry._asdict() for entry in entries]})


def read_manifest(folder: Path) -> list[Entry]:
    if not (folder / MANIFEST).is_file():
        raise DialacError(f"{folder} holds no sweep: it has no {MANIFEST}.")
    return [Entry(**entry) for entry in read_note(folder / MANIFEST)["jobs"]]


def write_note(path: Path, content: Json) -> None:
    files.write_json(path, files.stamped("sweep", content))


def read_note(path: Path) -> Json:
    return files.read_stamped(path, "sweep") if path.is_file() else {}


def statuses(folder: Path, entries: list[Entry]) -> list[Status]:
    submissions = [read_note(folder / entry.name / SUBMISSION) for entry in entries]
    # The queue is read first. A job that leaves it meanwhile has then written its record.
    queue = _slurm_queue() if any("slurm_id" in note for note in submissions) else {}
    return [
        _status(folder, entry, submission, queue.get(submission.get("slurm_id", "")))
        for entry, submission in zip(entries, submissions, strict=True)
    ]


def _status(folder: Path, entry: Entry, submission: Json, in_slurm: str | None) -> Status:
    is_running = _is_locked(folder / entry.name / JOB_LOCK)
    record = read_note(folder / entry.name / RECORD)
    state = record["state"] if record.get("inputs") == entry.inputs else WAITING
    detail = record.get("cause", "")
    if state != DONE and (is_running or in_slurm):
        state, detail = RUNNING if is_running or in_slurm == "RUNNING" else QUEUED, ""
    elif state in (RUNNING, QUEUED):
        state, detail = FAILED, _last_words(folder, submission)
    elif record and record["inputs"] != entry.inputs:
        detail = "its settings or its policy have changed"
    return Status(entry, state, detail, record.get("seconds", 0), record.get("core_seconds", 0))


def _is_locked(path: Path) -> bool:
    try:
        if path.exists():
            with exclusive(path):
                pass
    except InUse:
        return True
    return False


def _last_words(folder: Path, submission: Json) -> str:
    """For a job that could not record why it ended."""
    if not submission or not (log := folder / submission["log"]).is_file():
        return (
            "It left no log: it was cancelled before it began, or its node cannot see this folder."
        )
    last = "".join(log.read_text(errors="replace").strip().splitlines()[-1:])
    return f"It was killed, or ran out of memory or disk. {submission['log']} ends: {last[:200]}"


def _slurm_queue() -> dict[str, str]:
    """Empty on a machine without Slurm. `sacct` would need accounting, which may be off."""
    if not shutil.which("squeue"):
        return {}
    command = ["squeue", "--noheader", "--array", "--all", "--format=%i %T"]
    answer = subprocess.run(command, capture_output=True, text=True)
    if answer.returncode:
        raise DialacError(f"Slurm does not say which jobs it holds: {answer.stderr.strip()}")
    return dict(line.split() for line in answer.stdout.splitlines())
