"""`make check-device`: checks and times the accelerator at hand, in at most eight minutes.

    python -m benchmarks.device [PART ...]

Each part is a process with a time limit of its own, and saves its figures as they come.
"""

import os
import subprocess
import sys
import time

# The module and its arguments, and its limit in seconds.
PARTS = {
    "agreement": (("agreement",), 70),
    "job": (("main_job",), 170),
    "probe": (("gradients",), 50),
    "attacks": (("attacks", "iterations"), 60),
    "play": (("play", "Seaquest"), 65),
    "training": (("training",), 65),
}


def run_part(name):
    arguments, limit = PARTS[name]
    module, *options = arguments
    # PyTorch and the main job need room beside this process's JAX.
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    command = "timeout", str(limit), sys.executable, "-m", f"benchmarks.{module}", *options
    start = time.monotonic()
    status = subprocess.run(command, env=environment).returncode
    outcome = {0: "passed", 124: "ran out of time"}.get(status, "failed")
    print(f"The part {name!r} {outcome} after {time.monotonic() - start:.0f} s.", flush=True)
    return status == 0


if __name__ == "__main__":
    passed = [run_part(name) for name in sys.argv[1:] or PARTS]
    sys.exit(not all(passed))
