"""A holder on another host is a file and nothing more, as it is on gcsfuse or Lustre."""

import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from dialac_jax import lease
from dialac_jax.lease import InUse, is_leased, leased
from dialac_jax.results import manifest
from dialac_jax.stages.config import default_config
from dialac_jax.sweep.plan import plan_sweep
from dialac_jax.sweep.submission import task_for, unfinished


def held_elsewhere(folder, seconds_ago=0):
    (path := folder / f"{lease.PREFIX}other").write_text(json.dumps({"host": "another"}))
    os.utime(path, (time.time() - seconds_ago,) * 2)


def test_a_job_on_another_host_is_running_until_its_lease_is_no_longer_renewed(tmp_path):
    (job,) = plan_sweep(default_config(), {"game": "CartPole"}).jobs
    task_for(job, tmp_path).note(manifest.RUNNING)
    for seconds_ago, state in ((60, "running"), (600, "failed")):
        held_elsewhere(tmp_path / job.entry.name, seconds_ago)
        assert manifest.statuses(tmp_path, [job.entry])[0].state == state
        assert unfinished(tmp_path, [job]) == [job]  # Its task waits to see which it is.


def test_a_lease_that_is_renewed_refuses_and_one_that_is_not_is_taken_over(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.05)
    holds, done = threading.Event(), threading.Event()

    def hold():
        with leased(tmp_path):
            holds.set()
            done.wait(60)

    with ThreadPoolExecutor() as other:
        other.submit(hold)
        holds.wait(60)
        monkeypatch.setattr(lease, "_this_host", lambda: "a second host")
        with pytest.raises(InUse), leased(tmp_path):
            pass
        done.set()
    held_elsewhere(tmp_path, lease.EXPIRY_SECONDS - 0.3)
    with leased(tmp_path):
        assert len(list(tmp_path.iterdir())) == 1
    assert not list(tmp_path.iterdir())


def test_a_killed_holder_on_this_host_frees_its_folder_at_once(tmp_path):
    program = "import sys, pathlib, dialac_jax.lease as l\n"
    program += "with l.leased(pathlib.Path(sys.argv[1])): input('held\\n')"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program, tmp_path], **pipes) as holder:
        holder.stdout.readline()
        assert is_leased(tmp_path)
        holder.kill()
    assert not is_leased(tmp_path)


def test_no_two_hold_it_at_once(tmp_path):
    inside, counts = [], []

    def contend(_):
        for _ in range(20):
            try:
                with leased(tmp_path):
                    inside.append(None)
                    time.sleep(0.001)
                    counts.append(len(inside))
                    inside.pop()
            except InUse:
                pass

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(contend, range(4)))
    assert set(counts) == {1}
