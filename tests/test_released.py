"""What version 0.2.0 stored still opens, and the programs in its docs still run."""

import dataclasses
import json
import runpy
import shutil

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import dialac_jax as dx
from dialac_jax.cli.main import main
from dialac_jax.envs.envpool import EnvPoolTask
from dialac_jax.stages.config import load_config, resolve
from dialac_jax.sweep.plan import plan_sweep
from tests.support import ROOT, extracted, snapshot, zero_the_body


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return extracted("released-0.2.0", tmp_path_factory)


def test_a_monitor_gives_the_scores_that_it_gave(released):
    policy, expected = dx.load_policy(released / "atari"), np.load(released / "values.npz")
    monitor = dx.load_monitor(released / "atari" / "monitor.safetensors")
    state, scores = dx.detection.init(monitor, policy), []
    for obs in expected["obs"]:
        state, score = dx.detection.update(monitor, policy, state, obs)
        scores.append(score)
    assert_allclose(scores, expected["scores"], rtol=0.01, atol=0.01)
    assert dx.detect(monitor, policy, expected["obs"]).step == expected["alarm"] >= 0
    with pytest.raises(dx.DialacError, match="Calibrate it again"):
        dx.detect(monitor, dx.load_policy("TimePilot"), expected["obs"])


@pytest.mark.parametrize("method", ["interval", "crown_ibp"])
def test_bounds_are_as_tight_as_they_were(released, method):
    policy, expected = dx.load_policy(released / "atari"), np.load(released / "values.npz")
    found = [dx.q_bounds(policy, obs, 0.25 / 255, method) for obs in expected["obs"][:4]]
    assert_allclose(found, expected[method], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", ["cartpole", "atari"])
def test_a_work_directory_opens_whole_and_reports_without_playing(
    released, tmp_path, monkeypatch, name
):
    folder = shutil.copytree(released / name, tmp_path / name)
    before = snapshot(folder)
    monkeypatch.setattr(EnvPoolTask, "open", None)
    assert main(["report", f"--workdir={folder}"]) == 0
    assert before.items() <= snapshot(folder).items()
    results, old = dx.load_results(folder), pd.read_csv(folder / "episodes.csv")
    numbers = list(old.select_dtypes("number").columns.drop("undetermined"))
    assert_allclose(results.episodes[numbers], old[numbers], rtol=1e-6)
    assert {"harm", "theory", "noise_control", "detectors"} <= set(results.tables)
    assert "dialac_jax 0.2.0" in results.report.read_text()
    assert (folder / "figures" / "examples.pdf").exists() == (name == "atari")


def test_its_report_gives_the_settings_of_its_numbers_and_notices_a_zeroed_trace(
    released, tmp_path
):
    folder = shutil.copytree(released / "cartpole", tmp_path / "run")
    record = json.loads((folder / "config.json").read_text())
    record["config"]["seed"] = record["config"]["evaluate"]["episodes"] = 32
    (folder / "config.json").write_text(json.dumps(record))
    config = dx.load_results(folder).study.runs[0].diagnosis.config
    assert (config["seed"], config["evaluate"]["episodes"]) == (0, 8)
    zero_the_body(folder / "traces" / "games.safetensors")
    with pytest.raises(dx.DialacError, match=r"games.safetensors is damaged"):
        dx.load_results(folder)


def test_a_sweep_opens_with_its_audit(released):
    results = dx.load_results(released / "audit")
    assert set(results.episodes.variant) == {"vanilla", "robust"}
    old = pd.read_csv(released / "audit" / "tables" / "values.csv")
    means = [float(cell.split()[0].replace("−", "-")) for cell in old.Robust]
    assert_allclose(results.tables["values"].robust, means, atol=1e-3)


@pytest.mark.parametrize("name", ["cartpole", "atari"])
@pytest.mark.slow
def test_its_episodes_come_out_the_same(released, tmp_path, name):
    folder = shutil.copytree(released / name, tmp_path / name)
    # The changelog's upgrade step.
    as_before = (f"--config.conditions.{attack}.temperature=1" for attack in ("fgsm", "pgd"))
    assert main(["evaluate", f"--workdir={folder}", *as_before]) == 0
    old, new = (pd.read_csv(path / "episodes.csv") for path in (released / name, folder))
    assert list(new)[: len(old.columns)] == list(old)
    old, new = (table[list(old.select_dtypes("number"))].to_numpy() for table in (old, new))
    # On another processor a near tie may change an action or a rank, and with it an episode.
    assert np.isclose(new, old, rtol=1e-2, atol=1e-3, equal_nan=True).all(1).mean() >= 0.85


def test_a_training_goes_on(released, tmp_path):
    folder = shutil.copytree(released / "cartpole", tmp_path / "run")
    assert main(["train", f"--workdir={folder}", "--config.train.steps=2100"]) == 0
    assert (folder / "policy-2000.safetensors").exists()
    settings = dataclasses.replace(resolve(load_config("smoke")).train, steps=2100)
    assert dx.load_policy(folder).history[-1]["train"] == dataclasses.asdict(settings)


@pytest.mark.parametrize("name", ["readme", "api", "monitor", "robust"])
@pytest.mark.slow
def test_the_programs_in_its_docs_run(released, name, capsys):
    runpy.run_path(str(released / "programs" / f"{name}.py"))
    printed = capsys.readouterr().out
    assert printed
    assert "nan" not in printed


def test_its_experiment_files_and_examples_hold(released):
    programs = released / "programs"
    conditions = resolve(load_config(str(programs / "experiments.py"))).conditions
    assert [c.play["share"] for c in conditions if c.name == "worst"] == [0.5]
    assert len(plan_sweep(load_config(str(programs / "sweeps.py"))).jobs) == 24
    # Other tests run today's examples. Should one change, the released one must be run here.
    for name in ("monitor_in_scan.py", "new_attack.py", "own_network.py"):
        assert (programs / name).read_text() == (ROOT / "examples" / name).read_text()
