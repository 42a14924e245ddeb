"""Submits a sweep's unfinished jobs to Slurm, through submitit."""

import math
import re
import subprocess
from pathlib import Path
from typing import Any

import submitit

from dialac_jax.errors import DialacError
from dialac_jax.files import Json
from dialac_jax.results.manifest import QUEUED, WAITING
from dialac_jax.sweep.plan import Plan
from dialac_jax.sweep.submission import begin, most_bytes, new_log_folder, note_submission, task_for
from dialac_jax.terminal import say

_DEFAULTS = {"job_name": "dialac", "time": 240, "cpus_per_task": 2, "stderr_to_stdout": True}
_MOST_REQUEUES = 100  # After a time limit. submitit's own default is three.


def submit_to_slurm(plan: Plan, folder: Path) -> None:
    """Submits arrays and returns. Jobs that are done, queued or running are left alone."""
    options, logs = slurm_options(plan), new_log_folder(folder)
    try:
        executor = submitit.SlurmExecutor(logs, _MOST_REQUEUES)
        executor.update_parameters(**options)
    except RuntimeError as error:
        raise DialacError("There is no Slurm here: `srun` is not on the PATH.") from error
    except ValueError as error:
        raise DialacError(f"sweep.slurm: {str(error).splitlines()[0]}") from error
    jobs, size = begin(plan, folder, plan.jobs), _largest_array()
    for first in range(0, len(jobs), size):
        part = jobs[first : first + size]
        tasks = [task_for(job, folder) for job in part]
        for task in tasks:
            task.note(QUEUED)
        try:
            submitted = executor.submit_array(tasks)
        except submitit.core.utils.FailedJobError as error:
            for task in tasks:
                task.note(WAITING)
            raise DialacError(
                f"Slurm refused {len(jobs) - first} of {len(jobs)} jobs, which the same command "
                f"submits again: {' '.join(str(error).split())}"
            ) from error
        for job, handle in zip(part, submitted, strict=True):
            note_submission(folder, job, handle, handle.job_id)
    say(f"Submitted {len(jobs)} jobs. `dialac status --workdir {folder}` shows where they stand.")


def slurm_options(plan: Plan) -> Json:
    """In the forms that submitit needs. It does arithmetic on `time` to decide on a requeue."""
    options: Json = _DEFAULTS | plan.slurm
    options["time"] = minutes(options["time"])
    for name in options.keys() & {"setup", "teardown", "srun_args"}:
        options[name] = [options[name]] if isinstance(options[name], str) else list(options[name])
    if not any(name.startswith("mem") for name in options):
        options["mem"] = f"{math.ceil(most_bytes(plan.jobs) / 1e9) + 1}G"
    options["additional_parameters"] = {"requeue": True} | options.get("additional_parameters", {})
    return options


def minutes(limit: Any) -> int:
    """Of a time as sbatch takes it: M, M:S, H:M:S, D-H, D-H:M or D-H:M:S."""
    parts = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", str(limit).strip())
    if not parts:
        raise DialacError(f"sweep.slurm.time must be minutes or such as 4:00:00, not {limit!r}.")
    days, clock = parts[1], list(map(int, parts[2].split(":")))
    seconds_each = (3600, 60, 1) if days or len(clock) == 3 else (60, 1)
    seconds = sum(count * each for count, each in zip(clock, seconds_each, strict=False))
    return int(days or 0) * 24 * 60 + math.ceil(seconds / 60)


def _largest_array() -> int:
    answer = subprocess.run(["scontrol", "show", "config"], capture_output=True, text=True)
    found = re.search(r"MaxArraySize\s*=\s*(\d+)", answer.stdout)
    if not found:
        raise DialacError(f"Slurm does not give its settings: {answer.stderr.strip()}")
    return max(int(found[1]), 1)
