"""A sweep's folder: its list of jobs, and where each stands, read from their work directories."""

import shutil
import subprocess
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from dialac_jax import files
from dialac_jax.errors import DialacError
from dialac_jax.files import Damaged
from dialac_jax.lease import is_leased
from dialac_jax.results.request import Request
from dialac_jax.results.run import read_run
from dialac_jax.results.workdir import DIAGNOSIS, Workdir

MANIFEST, RECORD, SUBMISSION = "sweep.json", "job.json", "submission.json"
DONE, RUNNING, QUEUED, FAILED, WAITING = "done", "running", "queued", "failed", "waiting"


class Entry(Struct, frozen=True):
    """A job. Its `name` is its folder, and `inputs` the key of its provenance."""

    name: str
    game: str
    label: str
    seed: int
    inputs: str


class Manifest(Struct):
    jobs: list[Entry]
    request: Request | None = None


class Attempt(Struct):
    """What a job last said of itself. The seconds add up over attempts, but for killed ones.

    Attributes:
        results: the checksum of the diagnosis that it left, which covers all its results.
    """

    state: str
    inputs: str
    cause: str = ""
    seconds: float = 0.0
    core_seconds: float = 0.0
    results: str | None = None


class Submission(Struct):
    log: str
    slurm_id: str = ""


class JobStatus(NamedTuple):
    """`detail` is the cause of a failure, or of a finished job's waiting again."""

    entry: Entry
    state: str
    detail: str = ""
    seconds: float = 0.0
    core_seconds: float = 0.0


def read_manifest(folder: Path) -> list[Entry]:
    if not (path := folder / MANIFEST).is_file():
        raise DialacError(f"{folder} holds no sweep: it has no {MANIFEST}.")
    return files.as_record(path, files.read_stamped(path, "sweep"), Manifest).jobs


def read_request(folder: Path) -> Request | None:
    """None where the folder holds no sweep, or one that no command made."""
    note = read_note(folder / MANIFEST, Manifest)
    return note.request if note else None


def write_note(path: Path, record: Any) -> None:
    files.write_json(path, files.stamped("sweep", msgspec.to_builtins(record)))


def read_note[T](path: Path, record: type[T]) -> T | None:
    """None where it is missing or damaged, since a job writes its notes again."""
    try:
        return files.as_record(path, files.read_stamped(path, "sweep"), record)
    except (FileNotFoundError, Damaged):
        return None


def statuses(folder: Path, entries: list[Entry]) -> list[JobStatus]:
    submissions = [read_note(folder / entry.name / SUBMISSION, Submission) for entry in entries]
    ids = [submission.slurm_id if submission else "" for submission in submissions]
    # The queue is read first. A job that leaves it meanwhile has then written its record.
    queue = _slurm_queue() if any(ids) else {}
    return [
        _status(folder, entry, submission, queue.get(slurm_id))
        for entry, submission, slurm_id in zip(entries, submissions, ids, strict=True)
    ]


def _status(
    folder: Path, entry: Entry, submission: Submission | None, in_slurm: str | None
) -> JobStatus:
    is_running = is_leased(folder / entry.name)
    last = read_note(folder / entry.name / RECORD, Attempt) or Attempt(WAITING, entry.inputs)
    state, detail = last.state, last.cause
    if last.inputs != entry.inputs:
        state, detail = WAITING, "Its settings, its policy or its code have changed."
    elif state == DONE and (flaw := _flaw(folder / entry.name, last.results)):
        state, detail = WAITING, flaw
    if state != DONE and (is_running or in_slurm):
        state, detail = RUNNING if is_running or in_slurm == "RUNNING" else QUEUED, ""
    elif state in (RUNNING, QUEUED):
        state, detail = FAILED, _last_words(folder, submission)
    return JobStatus(entry, state, detail, last.seconds, last.core_seconds)


def _flaw(folder: Path, results: str | None) -> str | None:
    """Why a finished job's folder no longer holds what the job made."""
    try:
        run = read_run(folder)
    except DialacError as error:
        return str(error)
    # Version 0.2 noted no checksum, so its job stands only while its files are of that version.
    is_as_left = (
        Workdir(folder).checksum(DIAGNOSIS) == results
        if results
        else not run.evaluation.receipts[run.clean.unit.trace].key
    )
    return None if is_as_left else "It was run again by hand, with other settings."


def _last_words(folder: Path, submission: Submission | None) -> str:
    """For a job that could not record why it ended."""
    if not submission or not (log := folder / submission.log).is_file():
        return (
            "It left no log: it was cancelled before it began, or its node cannot see this folder."
        )
    last = "".join(log.read_text(errors="replace").strip().splitlines()[-1:])
    return f"It was killed, or ran out of memory or disk. {submission.log} ends: {last[:200]}"


def _slurm_queue() -> dict[str, str]:
    """Empty on a machine without Slurm. `sacct` would need accounting, which may be off."""
    if not shutil.which("squeue"):
        return {}
    command = ["squeue", "--noheader", "--array", "--all", "--format=%i %T"]
    answer = subprocess.run(command, capture_output=True, text=True)
    if answer.returncode:
        raise DialacError(f"Slurm does not say which jobs it holds: {answer.stderr.strip()}")
    return dict(line.split() for line in answer.stdout.splitlines())
