"""Real local sweeps of three small jobs: one is killed, one fails and one has an awkward name."""

import csv
import html
import os
import shutil
import signal
import subprocess
import sys

import pandas as pd
import pytest

import dialac_jax as dx
from dialac_jax import files
from dialac_jax.cli.main import main
from dialac_jax.results import manifest
from dialac_jax.results.manifest import Submission
from dialac_jax.sweep.task import Task
from tests.support import ROOT, rows, snapshot, wait_for

pytestmark = pytest.mark.slow
NAME = "=a<b>&_%"
LAUNCHER = """
import sys, jax._src.xla_bridge as bridge, dialac_jax.cli.main
status = dialac_jax.cli.main.main(sys.argv[1:])
sys.exit(99 if bridge.backends_are_initialized() else status)
"""


def experiment_file(folder):
    (path := folder / "experiment.py").write_text(
        (ROOT / "tests" / "sweep" / "tiny.py").read_text().replace("    return config", "")
        + f"""
    config.sweep.variants = {{
        "killed": {{"conditions": {{"fragile": {{"stalled": "{folder}/stalled"}}}}}},
        "broken": {{"conditions": {{"fragile": {{"broken": "{folder}/broken"}}}}}},
        {NAME!r}: {{}},
    }}
    return config
"""
    )
    return path


def launch(folder, *flags, **options):
    flags = f"--config={folder / 'experiment.py'}", f"--workdir={folder / 'sweep'}", *flags
    command = [sys.executable, "-c", LAUNCHER, "sweep", *flags]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options)


def states(folder):
    found = manifest.statuses(folder / "sweep", manifest.read_manifest(folder / "sweep"))
    return {status.entry.label: status for status in found}


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    folder, seen = tmp_path_factory.mktemp("launch"), {}
    experiment_file(folder)
    (folder / "stalled").touch()
    (folder / "broken").touch()
    first = launch(folder, "--workers=2")
    pid = int(wait_for(lambda: (folder / "stalled").read_text() or (first.poll() and "ended")))
    seen["cores"], seen["meanwhile"] = os.sched_getaffinity(pid), states(folder)
    second = launch(folder, "--shard=2/3")
    seen["second launcher"] = second.communicate()[0], second.returncode
    os.kill(pid, signal.SIGKILL)
    seen["first"] = first.communicate()[0], first.returncode, states(folder)
    seen["page"] = (folder / "sweep" / "report.html").read_text()
    seen["files"] = snapshot(folder / "sweep", "CartPole*/**/*")
    (folder / "stalled").unlink()
    (folder / "broken").unlink()
    again = launch(folder)
    seen["again"] = again.communicate()[0], again.returncode, states(folder)
    return folder, seen


def test_a_failure_and_a_kill_are_named_and_stop_no_other_job(history):
    # The launcher's status would be 99 had it taken a device.
    text, status, found = history[1]["first"]
    assert status == 1
    assert [found[job].state for job in ("killed", "broken", NAME)] == ["failed", "failed", "done"]
    assert "RuntimeError: the sensor is unplugged" in found["broken"].detail
    assert "It was killed" in found["killed"].detail
    assert found["broken"].detail in text
    assert len(history[1]["cores"]) == -(-len(os.sched_getaffinity(0)) // 2)


def test_a_second_launcher_leaves_a_running_job_alone(history):
    text, status = history[1]["second launcher"]
    assert history[1]["meanwhile"]["killed"].state == "running"
    assert (status, text.splitlines()[-1]) == (0, "1 running.")


def test_running_again_redoes_only_what_is_unfinished(history):

    folder, seen = history
    _, status, found = seen["again"]
    assert (status, {s.state for s in found.values()}) == (0, {"done"})
    now = snapshot(folder / "sweep", "CartPole*/**/*")
    changed = {path for path, time in seen["files"].items() if now.get(path) != time}
    assert not [p for p in changed if p.endswith(".safetensors") or found[NAME].entry.name in p]
    table = rows(folder / "sweep" / "CartPole-v1-killed-seed0" / "episodes.csv")
    assert len({(row["condition"], row["episode"]) for row in table}) == len(table) == 8
    task = Task(folder, "", {}, {})
    assert task.checkpoint().function is task  # Without it, a time limit would end the job.


def test_the_report_names_missing_jobs_and_mixed_versions(history, tmp_path):

    assert "CartPole-v1-broken-seed0 is missing: failed. RuntimeError" in history[1]["page"]
    folder = shutil.copytree(history[0] / "sweep", tmp_path / "moved")
    assert dx.load_results(folder).study.warnings == []
    path = folder / "CartPole-v1-killed-seed0" / "traces" / "clean.safetensors"
    arrays, header = files.load_arrays(path, "trace")
    header["made_by"][0]["jax"] = "0.1"
    files.save_arrays(path, "trace", arrays, header)
    (warning,) = dx.load_results(folder).study.warnings
    assert "mix versions of jax" in warning
    assert "0.1 in 1, such as CartPole-v1-killed" in warning


def test_a_job_is_done_only_while_its_folder_holds_what_it_made(history, tmp_path):
    folder = shutil.copytree(history[0] / "sweep", tmp_path / "sweep")
    (folder / "CartPole-v1-broken-seed0" / "traces" / "clean.safetensors").unlink()
    by_hand = f"--config={history[0] / 'experiment.py'}", "--config.evaluate.epsilon=0.5"
    assert (
        main(
            [
                "diagnose",
                *by_hand,
                "--game=CartPole",
                f"--workdir={folder}/CartPole-v1-killed-seed0",
            ]
        )
        == 0
    )
    found = states(tmp_path)
    assert [found[job].state for job in ("killed", "broken", NAME)] == ["waiting"] * 2 + ["done"]
    assert "run again by hand" in found["killed"].detail
    assert "clean.safetensors is missing" in found["broken"].detail
    assert set(dx.load_results(folder).episodes.variant) == {NAME}

    assert main(["sweep", by_hand[0], f"--workdir={folder}"]) == 0
    rebuilt, first = (dx.load_results(each).episodes for each in (folder, history[0] / "sweep"))
    # The lost trace was played again in a batch of another size, which may round differently.
    pd.testing.assert_frame_equal(rebuilt, first, rtol=1e-5)


def test_a_sweep_has_one_table_of_episodes_and_its_variants_compare(history, capsys):
    folder = history[0] / "sweep"
    table = rows(folder / "episodes.csv")
    assert len({(row["variant"], row["condition"], row["episode"]) for row in table}) == 3 * 2 * 4
    assert all(float(row["score"]) > 0 for row in table)
    assert main(["compare", str(folder), "--variants", "killed", "broken", "--csv"]) == 0
    compared = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    assert [(row["first"], row["difference"], row["improvement"]) for row in compared] == [
        (f"killed: {name}", "0", "0.5") for name in ("whole games", "clean", "fragile")
    ]


def test_launchers_whose_jobs_get_one_process_id_keep_their_tasks_apart(history):
    """submitit names a task's files by that id alone, so they must lie in different folders."""
    folder = history[0] / "sweep"
    submissions = (
        manifest.read_note(path, Submission) for path in folder.glob("*/submission.json")
    )
    assert len({(folder / submission.log).parent for submission in submissions}) == 2


def test_an_awkward_name_stays_text_in_html_latex_and_csv(history):
    folder = history[0] / "sweep"
    page = (folder / "report.html").read_text()
    assert html.escape(NAME) in page
    assert NAME not in page
    assert r"(=a$<$b$>$\&\_\%)" in (folder / "tables" / "table1.tex").read_text()
    assert rows(folder / "tables" / "table1.csv")[0]["game"] == f"CartPole-v1 ({NAME})"


def test_a_changed_setting_is_waiting_and_a_sweep_is_no_place_for_one_run(history, capsys):
    flags = f"--config={history[0] / 'experiment.py'}", f"--workdir={history[0] / 'sweep'}"
    assert main(["sweep", *flags, "--dry-run"]) == 0
    assert "0 of 3 jobs are left" in capsys.readouterr().out
    assert main(["sweep", *flags, "--dry-run", "--config.evaluate.episodes=5"]) == 0
    assert "3 of 3 jobs are left" in capsys.readouterr().out
    assert main(["run", "--game=CartPole", *flags]) == 2
    assert "holds a sweep" in capsys.readouterr().err


def test_sigterm_stops_a_launcher_in_the_background_and_its_workers(tmp_path):
    experiment_file(tmp_path)
    (tmp_path / "stalled").touch()
    previous = signal.signal(signal.SIGINT, signal.SIG_IGN)  # As a shell leaves it after `&`.
    launcher = launch(tmp_path, "--shard=2/3", stderr=subprocess.PIPE)
    signal.signal(signal.SIGINT, previous)
    wait_for((tmp_path / "stalled").read_text)
    launcher.terminate()
    assert launcher.wait(60) == 130
    assert "Traceback" not in launcher.stderr.read()
    assert states(tmp_path)["killed"].state == "failed"
