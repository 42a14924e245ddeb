"""What runs in a job's own process."""

import contextlib
import dataclasses
import os
import time
from pathlib import Path

from submitit.helpers import Checkpointable

from dialac_jax.errors import DialacError
from dialac_jax.files import Json
from dialac_jax.lease import InUse, leased
from dialac_jax.results import manifest
from dialac_jax.results.manifest import Attempt
from dialac_jax.results.workdir import DIAGNOSIS, Workdir
from dialac_jax.stages.pipeline import run_stages


@dataclasses.dataclass
class Task(Checkpointable):
    """Slurm requeues it as it is, since all its progress is in its work directory.

    Attributes:
        environment: variables to set for it, or with None to remove.
    """

    folder: Path
    inputs: str
    config: Json
    overrides: Json
    environment: dict[str, str | None] = dataclasses.field(default_factory=dict)

    def __call__(self) -> None:
        for name, value in self.environment.items():  # JAX reads them when it first needs a device.
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})
        with contextlib.suppress(InUse), leased(self.folder):
            self._run()

    def note(
        self, state: str, cause: str = "", seconds: float = 0, core_seconds: float = 0
    ) -> None:
        path = self.folder / manifest.RECORD
        before = manifest.read_note(path, Attempt) or Attempt(state, self.inputs)
        times = round(before.seconds + seconds, 1), round(before.core_seconds + core_seconds, 1)
        results = Workdir(self.folder).checksum(DIAGNOSIS) if state == manifest.DONE else None
        manifest.write_note(path, Attempt(state, self.inputs, cause, *times, results))

    def _run(self) -> None:
        from dialac_jax.report.page import write_report  # The launcher has no need of it.

        began, state, cause = time.monotonic(), manifest.FAILED, "It was stopped."
        self.note(manifest.RUNNING)
        try:
            write_report(run_stages(self.config, self.overrides, self.folder, replace=True))
            state, cause = manifest.DONE, ""
        except Exception as error:
            kind = "" if isinstance(error, DialacError | OSError) else f"{type(error).__name__}: "
            cause = kind + " ".join(str(error).split())[:500]
            raise
        finally:
            self.note(state, cause, time.monotonic() - began, time.process_time())
