"""A sweep through a real Slurm. `make test-slurm` runs it; its name keeps it out of `make test`."""

import os
import signal
import subprocess

from dialac_jax.cli.main import main
from dialac_jax.results import manifest
from tests.support import snapshot, wait_for
from tests.sweep.test_launch import NAME, experiment_file, launch, states


def submit(folder, *flags):
    launcher = launch(folder, "--slurm", "--config.sweep.slurm.cpus_per_task=1", *flags)
    launcher.communicate()
    return launcher.returncode


def settled(folder):
    found = states(folder)
    return {s.state for s in found.values()} <= {"done", "failed"} and found


def test_a_killed_job_is_requeued_and_only_the_failed_one_runs_again(tmp_path):
    experiment_file(tmp_path)
    stalled, broken, sweep = tmp_path / "stalled", tmp_path / "broken", tmp_path / "sweep"
    stalled.touch()
    broken.touch()
    assert submit(tmp_path, "--config.sweep.slurm.partition=absent") == 2
    assert submit(tmp_path, "--config.sweep.slurm.partiton=test") == 2
    assert {s.state for s in states(tmp_path).values()} == {"waiting"}
    # With a limit under ten minutes, the signal below counts as its warning, and not as preemption.
    setup = f"--config.sweep.slurm.setup=('echo one >> {tmp_path}/set-up', 'true')"
    assert submit(tmp_path, "--config.sweep.slurm.time=0:09:00", setup) == 0

    first = wait_for(stalled.read_text)
    own = sweep / "CartPole-v1-killed-seed0"
    job = manifest.read_note(own / manifest.SUBMISSION, manifest.Submission).slurm_id
    finished = snapshot(own, "**/*.safetensors")
    assert "policy.safetensors" in finished
    # As preemption does: Slurm kills the job and puts it back in the queue.
    subprocess.run(["scontrol", "requeue", job], check=True)
    second = wait_for(lambda: (pid := stalled.read_text()) != first and pid)
    # As the warning before a time limit does: the job puts itself back.
    os.kill(int(second), signal.SIGUSR2)
    wait_for(lambda: stalled.read_text() not in (second, ""))
    stalled.unlink()

    found = wait_for(lambda: settled(tmp_path))
    assert {label: s.state for label, s in found.items()} == {
        "killed": "done",
        "broken": "failed",
        NAME: "done",
    }
    assert "the sensor is unplugged" in found["broken"].detail
    assert finished.items() <= snapshot(own, "**/*.safetensors").items()
    assert (tmp_path / "set-up").read_text().count("one") == 5  # Three jobs, and two requeues.
    assert "this job is timed-out" in "".join(log.read_text() for log in sweep.glob("logs/*/*.out"))
    assert main(["status", f"--workdir={sweep}"]) == 1

    before = snapshot(sweep, "CartPole*/**/*")
    broken.unlink()
    assert submit(tmp_path) == submit(tmp_path) == 0  # The second finds it in the queue.
    assert {s.state for s in wait_for(lambda: settled(tmp_path)).values()} == {"done"}
    changed = dict(snapshot(sweep, "CartPole*/**/*").items() - before.items())
    assert {path.split("/")[0] for path in changed} == {"CartPole-v1-broken-seed0"}
    assert len(list(sweep.glob("logs/*/*_log.out"))) == 4
    assert main(["report", f"--workdir={sweep}"]) == 0


def test_more_jobs_than_one_array_holds_go_in_several(tmp_path):
    experiment_file(tmp_path)
    seeds = ",".join(map(str, range(335)))  # Of three variants. Slurm's default limit is 1,001.
    held = "--config.sweep.slurm.additional_parameters.hold=true"
    try:
        assert submit(tmp_path, f"--config.sweep.seeds={seeds}", held) == 0
        sweep = tmp_path / "sweep"
        found = manifest.statuses(sweep, manifest.read_manifest(sweep))
        assert [status.state for status in found] == ["queued"] * 1005
        arrays = subprocess.check_output(["squeue", "--noheader", "--format=%F"], text=True)
        assert len(set(arrays.split())) == 2
    finally:
        subprocess.run(["scancel", "--name=dialac"], check=True)
