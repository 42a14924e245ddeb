import errno
import functools
import html
import os
import re
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import scipy.stats

import dialac_jax as dx
from dialac_jax import files
from dialac_jax.cli.main import main
from dialac_jax.lease import InUse, leased
from dialac_jax.report.page import write_report
from dialac_jax.results.traces import ClosedLoop, Examined, Film, Offline
from dialac_jax.stages.conditions import condition
from dialac_jax.stages.config import load_config
from dialac_jax.stages.pipeline import run_stages
from tests.support import ROOT, cartpole_policy, rows, snapshot, stored, without_payloads


@pytest.fixture(scope="module")
def smoke(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smoke")
    assert main(["run", "--game", "time_pilot", "--config", "smoke", "--workdir", str(folder)]) == 0
    return folder


def test_the_smoke_run_leaves_every_file_and_a_page_that_stands_alone(smoke):
    expected = {
        "config.json",
        "policy.safetensors",
        "curve.csv",
        "verdicts.csv",
        "monitor.safetensors",
        "theory.csv",
        "tables/scores.csv",
        "tables/table1.tex",
        "figures/figure4.pdf",
    }
    assert expected <= set(snapshot(smoke))
    page = (smoke / "report.html").read_text()
    assert page.count("data:image/webp") >= 8
    assert not re.search(r"(src|href)=\"(?!data:|#)|\bnan\b", without_payloads(page))
    assert dx.load_policy(smoke).game == "TimePilot"


def test_episodes_csv_agrees_with_scipy_on_the_stored_traces(smoke):
    table, trace = rows(smoke / "episodes.csv"), stored(smoke, "fgsm-closed_loop", ClosedLoop)
    assert {
        "game",
        "policy",
        "condition",
        "episode",
        "steps",
        "score",
        "spearman",
        "kendall",
        "pearson",
    } <= set(table[0])
    assert {row["condition"] for row in table} == {"clean", "fgsm", "pgd", "blur"}
    row = next(
        row
        for row in table
        if (row["condition"], row["mode"], row["episode"]) == ("fgsm", "closed_loop", "3")
    )
    assert float(row["kendall"]) == pytest.approx(
        scipy.stats.kendalltau(trace.advantage[3], trace.grad_norm[3])[0], abs=1e-6
    )
    assert float(row["linf"]) == pytest.approx(1 / 255, rel=1e-3)


def test_offline_states_are_the_clean_episodes_own_and_calibration_is_apart(smoke):
    clean, calibration = (stored(smoke, name, ClosedLoop) for name in ("clean", "calibration"))
    offline = stored(smoke, "blur-offline", Offline)
    np.testing.assert_allclose(
        offline.clean.grad_norm, clean.grad_norm[:, np.arange(8) * 60 // 8], rtol=1e-4
    )
    assert not np.array_equal(clean.grad_norm, calibration.grad_norm)


def test_the_controls_are_taken_on_the_clean_episodes_own_states(smoke):
    clean, attacked = (stored(smoke, name, ClosedLoop) for name in ("clean", "fgsm-closed_loop"))
    theory, film = stored(smoke, "theory", Examined), stored(smoke, "fgsm-film", Film)
    sampled = np.arange(8) * 60 // 8
    np.testing.assert_allclose(theory.grad_norm, clean.grad_norm[:, sampled], rtol=1e-4)
    assert not np.allclose(theory.untrained.grad_norm, theory.grad_norm)
    assert theory.identity_error.max() < 1e-4
    # Before the first action, the replay is in clean play's state and the attack is not.
    first = clean.grad_norm[:, 0]
    np.testing.assert_allclose(attacked.replayed.grad_norm[:, 0], first, rtol=1e-4)
    assert not np.allclose(attacked.grad_norm[:, 0], first)
    np.testing.assert_allclose(film.clean.grad_norm, clean.grad_norm[0, 30:38], rtol=1e-4)
    assert list(film.clean.action) == list(clean.action[0, 30:38])
    # The two sides start from one state, and the attack changes the action in it.
    assert film.unperturbed_action[0] == film.clean.action[0] != film.perturbed.action[0]


def test_a_full_disk_names_the_file_and_loses_nothing(smoke, tmp_path, monkeypatch, capsys):
    folder = shutil.copytree(smoke, tmp_path / "copy")
    (leftover := folder / "traces" / f".0123{files.PARTIAL}").write_text("from a kill")
    before = snapshot(folder, "**/*.safetensors")
    flags = ["evaluate", f"--workdir={folder}", "--config.conditions.blur.sigma=1.0"]

    def fsync(descriptor):
        if os.fstat(descriptor).st_size > 20_000:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    assert main(flags) == 2
    assert re.search("No space left.*blur-closed_loop", capsys.readouterr().err)
    assert snapshot(folder, "**/*.safetensors") == before
    assert not leftover.exists()
    assert not snapshot(folder, f"**/.*{files.PARTIAL}")


def test_a_small_temporary_folder_is_named(smoke, tmp_path, monkeypatch, capsys):
    folder = shutil.copytree(smoke, tmp_path / "copy")
    monkeypatch.setattr(tempfile, "TemporaryFile", functools.partial(open, "/dev/full", "wb", 0))
    assert main(["evaluate", f"--workdir={folder}", "--config.evaluate.offline_states=9"]) == 2
    assert f"The temporary folder {tempfile.gettempdir()} cannot hold" in capsys.readouterr().err


def test_the_tables_are_numbers_in_python_and_in_csv(smoke):
    before, results = snapshot(smoke), dx.load_results(smoke)
    assert snapshot(smoke) == before
    for name, table in results.tables.items():
        saved = pd.read_csv(smoke / "tables" / f"{name}.csv")
        numbers = list(table.select_dtypes("number"))
        np.testing.assert_allclose(saved[numbers], table[numbers], rtol=1e-6)
        words = table.drop(columns=[*numbers, "evidence"], errors="ignore")
        assert not re.search(r"\[|%|\d of \d", words.to_csv())
    (pgd,) = results.tables["harm"].query("condition == 'pgd'").itertuples()
    regrets = results.episodes.query("condition == 'pgd' and mode == 'closed_loop'").regret
    assert 0 < pgd.regret_low < pgd.regret == pytest.approx(regrets.mean())
    assert (pgd.regret_n, pgd.step_limit) == (8, 60)


def test_offline_conditions_may_have_more_episodes_than_play(smoke, tmp_path):
    folder = shutil.copytree(smoke, tmp_path / "copy")
    off = {f"conditions.{name}.modes": () for name in ("fgsm", "pgd")}
    run_stages(None, off | {"evaluate.offline_episodes": 9}, folder)
    counts = dx.load_results(folder).episodes.query("condition == 'blur'")["mode"].value_counts()
    assert counts.to_dict() == {"offline": 9, "closed_loop": 8}
    more, fewer = (stored(each, "blur-offline", Offline).grad_norm for each in (folder, smoke))
    np.testing.assert_array_equal(more[:8], fewer)


def test_the_path_of_steepest_ascent_does_not_follow_the_sample_size(smoke, tmp_path):
    folder = shutil.copytree(smoke, tmp_path / "copy")
    off = {f"conditions.{name}.modes": () for name in ("fgsm", "pgd", "blur")}
    run_stages(None, off | {"evaluate.offline_states": 4}, folder, ("evaluate",))
    fewer, more = (stored(each, "theory", Examined).ascent for each in (folder, smoke))
    np.testing.assert_allclose(fewer, more[:, ::2], rtol=1e-3)


@pytest.mark.slow
def test_the_same_seed_gives_the_same_episodes_csv(smoke, tmp_path):
    run_stages("smoke", {"game": "TimePilot"}, tmp_path, ("train", "evaluate"))
    assert (tmp_path / "episodes.csv").read_bytes() == (smoke / "episodes.csv").read_bytes()


def test_only_what_depends_on_a_change_is_redone(smoke, tmp_path):
    folder = shutil.copytree(smoke, tmp_path / "copy")
    before = snapshot(folder, "**/*.safetensors")
    assert main(["evaluate", f"--workdir={folder}", "--config.conditions.blur.sigma", "1.0"]) == 0
    assert main(["report", f"--workdir={folder}"]) == 2  # Its verdicts are now out of date.
    assert main(["diagnose", f"--workdir={folder}"]) == 0
    changed = {
        name for name, time in snapshot(folder, "**/*.safetensors").items() if time != before[name]
    }
    assert changed == {
        f"traces/blur-{x}.safetensors" for x in ("closed_loop", "offline", "example", "film")
    }


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--game=TimePilt"], "Did you mean 'TimePilot'"),
        (["--game=Pong"], "holds results for TimePilot"),
        (["--config=smok"], "Did you mean 'smoke'"),
        (["--gaem=Pong"], "Did you mean '--game'"),
        (["--config.evaluate.episods=3"], "Did you mean 'evaluate.episodes'"),
        (["--config.evaluate.epsilon=2"], "nearest valid is 1"),
        (["--config.train.discount=0.5"], "Only train.steps may grow"),
        (["--config.conditions.pgd.start_step=60"], "nothing would be perturbed"),
        (["--config.train.steps"], "needs a value"),
        (["--policy=TimePilot"], "holds results for its own"),
        (["--policy=Seaquest"], "plays Seaquest"),
        (["--policy={tmp}/truncated"], "truncated"),
        (["--policy={tmp}/truncatd"], "Did you mean"),
    ],
)
def test_bad_input_ends_in_one_line_and_touches_nothing(smoke, tmp_path, capsys, flags, message):
    (tmp_path / "truncated").write_bytes((smoke / "policy.safetensors").read_bytes()[:50_000])
    before = snapshot(smoke)
    assert main(["run", f"--workdir={smoke}", *(flag.format(tmp=tmp_path) for flag in flags)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert snapshot(smoke) == before


def test_a_folder_in_use_or_of_another_program_is_left_alone(smoke, tmp_path):
    with leased(smoke), ThreadPoolExecutor() as other, pytest.raises(InUse, match="Another run"):
        other.submit(run_stages, workdir=smoke).result()
    (tmp_path / "config.json").write_text('{"mine": 1}')
    with pytest.raises(dx.DialacError, match="not a dialac_jax"):
        run_stages("smoke", {"game": "Pong"}, tmp_path)
    assert (tmp_path / "config.json").read_text() == '{"mine": 1}'


@pytest.mark.slow
def test_a_vector_agent_with_awkward_names_and_several_strengths(tmp_path):
    name = "=1+<b>&_%$x^$"
    dx.save_policy(cartpole_policy(), path := tmp_path / f"{name}.safetensors")
    config = load_config("smoke")
    config.conditions[name] = condition("fgsm", ("closed_loop",), epsilon=(0.01, 0.5))
    config.conditions["/up"] = condition("minimal_l2", ("offline",))
    folder = run_stages(config, {"game": "CartPole", "policy": str(path)}, tmp_path / "run")
    page = write_report(folder).path.read_text()
    assert html.escape(name) in page
    assert name not in page
    assert "blur is left out" in page
    assert "against the strength" in page
    assert {(row["policy"], row["strength"]) for row in rows(folder / "episodes.csv")} == {
        (f"'{name}", s) for s in ("", "0.01", "0.5")
    }
    assert sorted(path.name for path in tmp_path.iterdir()) == [path.name, "run"]


@pytest.mark.slow
def test_the_example_attack_runs_from_its_own_experiment_file(smoke, tmp_path):
    flags = [
        "--game=TimePilot",
        f"--policy={smoke}",
        f"--config={ROOT / 'examples' / 'new_attack.py'}",
    ]
    assert main(["evaluate", f"--workdir={tmp_path}", *flags]) == 0
    distances = [
        float(row["linf"])
        for row in rows(tmp_path / "episodes.csv")
        if row["condition"] == "adam_ascent"
    ]
    assert max(distances) == pytest.approx(2 / 255, rel=1e-3)
