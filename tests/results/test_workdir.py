"""A work directory never shows what is not so, and never loses what cannot be made again."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import dialac_jax as dx
from dialac_jax.cli.main import main
from dialac_jax.report import page
from dialac_jax.results.store import Store
from dialac_jax.stages.conditions import condition
from dialac_jax.stages.evaluate import orders
from dialac_jax.stages.pipeline import run_stages
from tests.support import cartpole_policy, quick_config, snapshot, zero_the_body

TRAINING = {"network.shared": 8, "train.steps": 64, "train.envs": 8, "train.validation_games": 1}
TRAINING |= {"train.warmup_steps": 96, "train.optimizer": "adam", "train.batch_size": 8}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    config = quick_config(fgsm=condition("fgsm", epsilon=0.1), noise=condition("noise", size=0.1))
    config.monitor_conditions = {"own": condition("noise", size=0.5, uint8=True)}
    config.diagnose.monitor = True
    page.write_report(run_stages(config, TRAINING, folder))
    return folder


@pytest.fixture
def folder(original, tmp_path, monkeypatch):
    # Drawing would take most of these tests' time.
    monkeypatch.setattr(page, "shown_figure", lambda chart: None)
    return shutil.copytree(original, tmp_path / "run")


def dialac(command, folder, **settings):
    flags = (f"--config.{name.replace('__', '.')}={value}" for name, value in settings.items())
    return main([command, f"--workdir={folder}", *flags])


def same_episodes(*folders):
    first, second = (pd.read_csv(folder / "episodes.csv") for folder in folders)
    pd.testing.assert_frame_equal(first, second, rtol=1e-5)
    return True


@pytest.mark.slow
def test_more_episodes_add_to_those_that_were_played_and_fewer_play_nothing(
    original, folder, tmp_path, monkeypatch
):
    played, play = [], orders.play

    def noting(agent, env, episodes, *rest):
        played.extend(episode.index for episode in episodes)
        return play(agent, env, episodes, *rest)

    more = {"evaluate__episodes": 7, "diagnose__perturbed_episodes": 6}
    monkeypatch.setattr(orders, "play", noting)
    assert dialac("diagnose", folder, **more) == 0
    assert played == [4, 5, 6] * 3

    at_once = shutil.copytree(original, tmp_path / "at-once", ignore=lambda *_: ["traces"])
    assert dialac("diagnose", at_once, **more) == 0
    assert same_episodes(folder, at_once)
    tables = (dx.load_results(each).tables["detectors_by_condition"] for each in (folder, at_once))
    pd.testing.assert_frame_equal(*tables)

    before = snapshot(folder / "traces")
    assert dialac("diagnose", folder, evaluate__episodes=4) == 0
    assert snapshot(folder / "traces") == before
    assert same_episodes(folder, original)


def test_new_settings_never_stand_over_old_numbers(original, folder):
    assert dialac("evaluate", folder, diagnose__tolerance=9) == 0
    assert dx.load_results(folder).study.runs[0].diagnosis.config["diagnose"]["tolerance"] == 3

    seeded = {"policy": folder / "policy.safetensors", "seed": 7, "evaluate__episodes": 5}
    assert dialac("diagnose", folder, **seeded) == dialac("report", folder) == 0
    new, old = (
        dx.load_results(each).episodes.query("condition == 'clean'") for each in (folder, original)
    )
    assert len(new) == 5
    assert not np.allclose(new.spearman[:4], old.spearman)


def test_training_on_refuses_the_old_report_and_keeps_the_old_results(original, folder, capsys):
    before = (folder / "config.json").read_bytes()
    assert dialac("train", folder, evaluate__episodes=32) == 0  # There is nothing to train.
    assert dialac("train", folder, seed=7) == 2
    assert (folder / "config.json").read_bytes() == before

    assert dialac("train", folder, train__steps=256) == 0
    assert dialac("report", folder) == 2
    assert "has trained on since" in capsys.readouterr().err
    assert dialac("run", folder, diagnose__monitor=False) == 0
    (earlier,) = (folder / "earlier").iterdir()
    assert dx.load_results(earlier).episodes.equals(dx.load_results(original).episodes)
    assert (earlier / "report.html").read_bytes() == (original / "report.html").read_bytes()


@pytest.mark.parametrize("name", ["figures/figure1.pdf", "episodes.csv", "report.html"])
@pytest.mark.parametrize("command", ["run", "sweep"])
def test_a_folder_with_the_users_own_files_is_refused(tmp_path, capsys, name, command):
    (tmp_path / "figures").mkdir()
    (tmp_path / name).write_text("mine")
    assert main([command, "--config=smoke", "--game=CartPole", f"--workdir={tmp_path}"]) == 2
    assert f"{name} is not ours" in capsys.readouterr().err
    assert list(snapshot(tmp_path)) == [name]


def test_files_that_the_user_adds_stay(folder, capsys):
    (folder / "figures" / "figure9.pdf").write_text("mine")
    assert dialac("run", folder, diagnose__monitor=False) == 0
    (folder / "tables" / "detectors.csv").write_text("mine")
    assert dialac("run", folder, diagnose__monitor=True) == 2
    assert "detectors.csv is not ours" in capsys.readouterr().err
    assert {(folder / x).read_text() for x in ("figures/figure9.pdf", "tables/detectors.csv")} == {
        "mine"
    }


def test_two_policies_of_one_name_both_keep_their_results(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(place, workdir=None):
        return run_stages(quick_config(), {"policy": f"{place}/model.zip"}, workdir)

    for seed, place in enumerate("ab"):
        dx.save_policy(cartpole_policy(seed), f"{place}/model.zip")
    first = run("a")
    before = snapshot(first)
    assert run("b") == run(tmp_path / "b") != first
    with pytest.raises(dx.DialacError, match=r"holds results for .*a/model.zip"):
        run("b", first)
    assert main(["run", "--game=CartPole", f"--workdir={first}"]) == 2
    assert snapshot(first) == before


def test_only_current_outputs_stay(folder, monkeypatch):
    stale = {"figures/scatter.pdf", "tables/offline.csv"}
    assert stale <= set(snapshot(folder))
    assert (
        dialac("run", folder, conditions__noise__modes=(), conditions__fgsm__modes="closed_loop")
        == 0
    )
    assert not stale & set(snapshot(folder))

    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(Store, "add", interrupt)
    assert dialac("diagnose", folder, diagnose__false_alarm_rate=0.3) == 130
    assert not {"report.html", "verdicts.csv", "tables/detectors.csv"} & set(snapshot(folder))
    assert dx.load_monitor(folder / "monitor.safetensors").false_alarm_rate == 0.3
    assert dialac("report", folder) == 2


def without_a_key(path):
    stored = json.loads(path.read_text())
    path.write_text(json.dumps({"format": "workdir", "format_version": stored["format_version"]}))


def with_another_number(path):
    path.write_text(path.read_text().replace('"episode": 1', '"episode": 9'))


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("traces/games.safetensors", zero_the_body),
        ("traces/monitor-own.safetensors", os.remove),
        ("evaluation.json", without_a_key),
        ("evaluation.json", with_another_number),
        ("diagnosis.json", without_a_key),
    ],
)
def test_damage_is_noticed_and_mended(original, folder, capsys, name, damage):
    damage(folder / name)
    assert dialac("report", folder) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert name in line
    assert dialac("run", folder) == 0
    assert dx.load_results(folder).summary == dx.load_results(original).summary


def test_settings_that_are_lost_are_asked_for_and_block_no_report(folder, capsys):
    without_a_key(folder / "config.json")
    (folder / "report.json").write_text("")
    assert (dialac("report", folder), dialac("evaluate", folder)) == (0, 2)
    assert "config.json is damaged" in capsys.readouterr().err


@pytest.mark.parametrize("damage", [zero_the_body, lambda path: path.write_bytes(b"cut")])
def test_a_damaged_checkpoint_blocks_only_more_training(folder, capsys, damage):
    damage(folder / "checkpoint.safetensors")
    assert dialac("evaluate", folder) == 0
    assert dialac("train", folder, train__steps=128) == 2
    assert "checkpoint.safetensors is" in capsys.readouterr().err


def test_a_vector_task_tries_its_monitor_conditions_too(original):
    tried = dx.load_results(original).tables["detectors_by_condition"].condition
    assert set(tried) == {"own", "fgsm", "noise"}


def test_an_episode_that_ends_before_its_perturbation_is_not_judged(folder):
    late = {"conditions__fgsm__start_step": 499, "evaluate__max_steps": 500}
    assert dialac("diagnose", folder, **late, diagnose__monitor=False) == 0
    tables = dx.load_results(folder).tables
    (flagged,), (harm,) = (
        tables[x].query("condition == 'fgsm'").itertuples() for x in ("detection", "harm")
    )
    assert (flagged.undetermined, flagged.flagged_n, harm.harm) == (4, 0, "unclear")
    assert harm.score_n == harm.score_lost_n == 0
    with pytest.raises(dx.DialacError, match="both have a score"):
        dx.compare(folder, conditions=("fgsm", "clean"))


def test_two_results_compare_even_once_their_folder_has_moved_on(folder, capsys):
    weights = np.float32([[0, 0], [0, 0], [0, 1], [0, 1]])
    options = {"config": quick_config(), "workdir": folder / "own"}
    good, bad = (dx.evaluate(lambda s, w=w: s @ w, **options) for w in (weights, -weights))
    (row,) = dx.compare(good, bad, conditions=("clean", "clean")).itertuples()
    assert row.difference == (good.episodes.score - bad.episodes.score).mean() > 25
    assert (row.improvement, row.paired, row.difference_n) == (1, True, 4)
    assert main(["compare", str(folder), "--conditions", "fgsm", "clean"]) == 0
    assert "Chance that first is higher" in capsys.readouterr().out
    assert main(["compare", str(folder)]) == 2


@pytest.mark.slow
def test_a_closed_pipe_and_a_narrow_encoding_end_no_command(folder):
    command = [sys.executable, "-m", "dialac_jax", "run", f"--workdir={folder}"]
    text = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert b"Are Omega and G correlated?" in text
    (folder / "report.html").unlink()
    reader, writer = os.pipe()
    os.close(reader)
    assert subprocess.run(command, stdout=writer, stderr=writer).returncode == 0
    assert (folder / "report.html").exists()
