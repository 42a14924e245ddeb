"""`make check-device`: checks and times the accelerator at hand, in at most eight minutes.

    python -m benchmarks.device [PART ...]

Each part is a process, and saves its figures as they come. They share the time, since a limit for
each would end them all while a GPU is still compiling. What was compiled is kept, so a second
run gets further.
"""

import os
import subprocess
import sys
import time

SECONDS = 480
# Each is a module with its arguments.
PARTS = {
    "agreement": ("agreement",),
    "probe": ("gradients",),
    "training": ("training",),
    "attacks": ("attacks", "iterations"),
    "play": ("play", "Seaquest"),
    "job": ("main_job",),
}
ENVIRONMENT = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # PyTorch needs room beside JAX.
    "JAX_COMPILATION_CACHE_DIR": "runs/check-device",
}


def run_part(name, deadline):
    start = time.monotonic()
    if start >= deadline:
        print(f"No time is left. Run `python -m benchmarks.device {name}`.")
        return False
    module, *options = PARTS[name]
    command = "timeout", f"{deadline - start:.3f}", sys.executable, "-m", f"benchmarks.{module}"
    status = subprocess.run([*command, *options], env=os.environ | ENVIRONMENT).returncode
    outcome = {0: "passed", 124: "ran out of time"}.get(status, "failed")
    print(f"The part {name!r} {outcome} after {time.monotonic() - start:.0f} s.", flush=True)
    return status == 0


if __name__ == "__main__":
    deadline = time.monotonic() + SECONDS
    passed = [run_part(name, deadline) for name in sys.argv[1:] or PARTS]
    sys.exit(not all(passed))
