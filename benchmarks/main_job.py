"""The time of `dialac run --game TimePilot`, as a whole process with nothing compiled before."""

import os
import subprocess
import sys
import tempfile

from benchmarks.common import timed
from benchmarks.figures import record


def main_job():
    with tempfile.TemporaryDirectory() as folder:
        command = sys.executable, "-m", "dialac_jax", "run", "--game", "TimePilot"
        seconds, _ = timed(
            lambda: subprocess.run(
                [*command, "--workdir", f"{folder}/run"],
                env=os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{folder}/cache"},
                check=True,
            )
        )
    return {"job": "dialac run --game TimePilot", "seconds": seconds}


if __name__ == "__main__":
    record("main job", [main_job()])
