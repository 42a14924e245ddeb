"""The commands that a report prints do what it says."""

import shlex
import subprocess
from pathlib import Path

import pandas as pd
import pytest

import dialac_jax as dx
from dialac_jax.cli.main import main
from dialac_jax.stages.conditions import condition
from tests.report.pages import commands, reported
from tests.support import ROOT, cartpole_policy, quick_config

pytestmark = pytest.mark.slow


def run(command):
    """A shell splits it, as the reader's would."""
    words = subprocess.check_output(["sh", "-c", f"printf '%s\\0' {command}"], text=True)
    program, *arguments = words.split("\0")[:-1]
    assert (program, main(arguments)) == ("dialac", 0)


def assert_same_results(first, second):
    first, second = dx.load_results(first), dx.load_results(second)
    frames = (each.episodes.drop(columns="policy") for each in (first, second))
    pd.testing.assert_frame_equal(*frames)
    pd.testing.assert_frame_equal(first.tables["overview"], second.tables["overview"])


def test_a_run_is_repeated_from_any_folder(tmp_path_factory, tmp_path, monkeypatch):
    folder = reported("run", tmp_path_factory)
    monkeypatch.chdir(tmp_path)
    run(commands(folder)[-1])
    assert_same_results(folder, f"{folder}-again")
    if (ROOT / ".git").exists():
        commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=ROOT, text=True)
        assert f"commit {commit[:12]}" in (folder / "report.html").read_text()


def test_a_trained_run_that_took_several_commands_is_repeated_and_settled(tmp_path):
    folder, sizes = (
        tmp_path / "run",
        ["--config.train.steps=600", "--config.diagnose.monitor=false"],
    )
    assert main(["run", "--game=CartPole", "--config=smoke", f"--workdir={folder}", *sizes]) == 0
    assert main(["run", f"--workdir={folder}", "--config.conditions.fgsm.epsilon=1/2,1"]) == 0
    run(commands(folder)[-1])
    assert_same_results(folder, tmp_path / "run-again")

    assert main(["run", f"--workdir={folder}", "--config.evaluate.controls=false"]) == 0
    (settling,) = (text for text in commands(folder) if "controls=True" in text)
    run(settling)
    assert dx.load_results(folder).tables["claims"]["6 Convexity"][0] != "not tested"


def test_a_config_from_python_is_repeated_through_the_file_beside_the_page(tmp_path):
    config, agent = quick_config(mine=condition("fgsm", epsilon=0.5)), cartpole_policy()
    dx.evaluate(agent, config=config, workdir=tmp_path / "run")
    eval(commands(tmp_path / "run")[-1], {"dx": dx, "agent": agent})
    assert_same_results(tmp_path / "run", tmp_path / "run-again")


def test_a_sweep_is_repeated_and_its_jobs_point_to_it(tmp_path):
    dx.save_policy(cartpole_policy(), policy := tmp_path / "policy.safetensors")
    flags = f"--config={ROOT / 'tests' / 'sweep' / 'tiny.py'}", f"--policy={policy}"
    assert main(["sweep", *flags, "--config.seed=5", f"--workdir={tmp_path / 'sweep'}"]) == 0
    repeating = commands(tmp_path / "sweep")[-1]
    assert commands(tmp_path / "sweep" / "CartPole-v1-seed5")[-1] == repeating
    run(repeating)
    assert_same_results(tmp_path / "sweep", tmp_path / "sweep-again")


def test_the_command_for_claim_2_trains_three_seeds_of_both_agents(tmp_path_factory, capsys):
    (command,) = (x for x in commands(reported("run", tmp_path_factory)) if "sweep" in x.split())
    run(f"{command} --dry-run")
    listed = capsys.readouterr().out
    assert all(f"Pong-{kind}-seed{seed}" in listed for kind in ("duel", "prior") for seed in "012")
    assert not Path(shlex.split(command)[-1].partition("=")[2]).exists()
