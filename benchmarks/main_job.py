"""The time of `dialac run --game TimePilot`, as a whole process with nothing compiled before.

Its results stay in runs/main-job, for `benchmarks.report`.
"""

import os
import shutil
import subprocess
import sys
import tempfile

from benchmarks.common import timed
from benchmarks.figures import record

WORKDIR = "runs/main-job"


def main_job():
    shutil.rmtree(WORKDIR, ignore_errors=True)
    command = sys.executable, "-m", "dialac_jax", "run", "--game=TimePilot", f"--workdir={WORKDIR}"
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": cache}
        seconds, _ = timed(lambda: subprocess.run(command, env=environment, check=True))
    busy = os.times().children_user + os.times().children_system
    return {
        "job": "`dialac run --game TimePilot`",
        "minutes": seconds / 60,
        "cores kept busy": busy / seconds,
    }


if __name__ == "__main__":
    record("main job", [main_job()], "envpool")
