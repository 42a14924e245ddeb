"""A user's own agent and environment through the whole product."""

import json
import re
import runpy

import jax.numpy as jnp
import numpy as np
import pytest

import dialac_jax as dx
from dialac_jax.cli.main import main
from dialac_jax.results.traces import Examined, Games
from dialac_jax.stages.conditions import condition, read_conditions
from dialac_jax.stages.config import load_config
from dialac_jax.stages.pipeline import run_stages
from tests.support import ROOT, cartpole_policy, rows, snapshot, stored, without_payloads

EXAMPLES = ROOT / "examples"
SMALL = {
    "evaluate": {"games": 4, "game_max_steps": 50, "episodes": 4, "max_steps": 40},
    "diagnose": {"false_alarm_rate": 0.2, "calibration_episodes": 9, "clean_episodes": 4},
}
OWN_CODE = """
import gymnasium, numpy as np, dialac_jax as dx

def env():
    return gymnasium.make("CartPole-v1")

def actor():
    weights = np.load({weights!r})
    return dx.Agent(lambda params, s: s @ params, weights, outputs="logits")

def broken():
    raise RuntimeError("no checkpoint")
"""


def miniature(*conditions):
    config = load_config("smoke")
    config.update(SMALL)
    config.conditions = {name: config.conditions[name] for name in conditions}
    return config


def check_is_full(folder):
    page = without_payloads((folder / "report.html").read_text())
    for heading in ("six claims", "Algorithm 1", "The theory", "online monitor", "Every condition"):
        assert heading in page
    assert not re.search(r"\bnan\b", page)
    return page


@pytest.fixture
def in_tmp(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    np.save("weights.npy", np.float32([[0, 0], [0, 0], [0, 1], [0, 1]]))
    (tmp_path / "mine.py").write_text(OWN_CODE.format(weights=str(tmp_path / "weights.npy")))
    return tmp_path


@pytest.mark.slow
def test_the_flax_example_on_gymnax(in_tmp):
    results = runpy.run_path(str(EXAMPLES / "minatar_flax.py"))["main"](
        2, miniature("fgsm", "blur")
    )
    assert "Watch it play" in check_is_full(results.workdir)
    attacked = results.episodes.query("condition == 'fgsm'")
    np.testing.assert_allclose(attacked.linf, 1 / 255, rtol=1e-3)
    assert len(results.episodes) == len(rows(results.workdir / "episodes.csv")) == 5 * 4
    assert "screen/meaning" in dx.load_monitor(results.workdir / "monitor.safetensors").reference
    theory = stored(results.workdir, "theory", Examined)
    assert not np.allclose(theory.untrained.grad_norm, theory.grad_norm)


@pytest.mark.slow
def test_the_nnx_example_in_gymnasium(in_tmp):
    flags = [f"--config.{s}.{k}={v}" for s, values in SMALL.items() for k, v in values.items()]
    assert main(["run", f"--config={EXAMPLES / 'gymnasium_nnx.py'}", *flags]) == 0
    (folder,) = (in_tmp / "runs").iterdir()
    assert "This agent is an actor" in check_is_full(folder)
    assert {row["score"] for row in rows(folder / "games.csv")[:4]} == {"50"}


@pytest.mark.slow
def test_the_four_bit_example(in_tmp):
    results = runpy.run_path(str(EXAMPLES / "four_bit_defence.py"))["main"](miniature("fgsm"))
    assert "Gradients were masked" in check_is_full(results.workdir)
    assert (results.episodes.zero_gradient_share == 1).all()


def test_stored_results_follow_the_weights_and_the_environment(tmp_path):
    config, weights = miniature(), np.float32([[0, 0], [0, 0], [0, 1], [0, 1]])
    config.update({"evaluate": {"controls": False}, "diagnose": {"monitor": False}})

    def score():
        results = dx.evaluate(lambda s: s @ weights, "CartPole", config=config, workdir=tmp_path)
        return results.episodes.score.mean(), snapshot(tmp_path / "traces")

    first, again = score(), score()
    assert first == again
    weights *= -1
    assert score()[0] < 12 < first[0]
    assert main(["evaluate", f"--workdir={tmp_path}"]) == 2  # It cannot know the agent.


def test_other_weights_get_another_default_folder(in_tmp):
    config, stages = miniature(), ("evaluate",)
    config.evaluate.controls = False
    folders = {
        run_stages(config, {}, None, stages, agent=cartpole_policy(seed), env="CartPole")
        for seed in (0, 1)
    }
    assert len(folders) == 2


@pytest.mark.slow
def test_a_sweep_and_an_audit_take_references(in_tmp, capsys):
    tiny = f"--config={ROOT / 'tests' / 'sweep' / 'tiny.py'}"
    sweep = ["sweep", tiny, "--env=mine:env", "--policy=mine.py:actor", "--workdir=sweep"]

    def score():
        assert main(sweep) == 0
        return float(rows(in_tmp / "sweep" / "mine.env-seed0" / "games.csv")[0]["score"])

    assert main([*sweep, "--dry-run"]) == 0
    balanced = score()
    np.save("weights.npy", -np.load("weights.npy"))
    assert score() < 12 < balanced

    sides = "--vanilla=mine:actor", "--robust=mine:actor"
    assert main(["audit", tiny, "--env=mine:env", *sides, "--workdir=audit"]) == 0
    assert "need true ones, and are left out" in capsys.readouterr().out
    assert rows(in_tmp / "audit" / "tables" / "claims.csv")[1]["verdict"] == "not tested"
    assert "Q(s, a*)" not in (in_tmp / "audit" / "tables" / "values.csv").read_text()
    assert rows(in_tmp / "audit" / "tables" / "certified.csv")[0]["robust_certified"] == "1"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--game=CartPole", "--policy=mine:acter"], "Did you mean 'actor'"),
        (["--game=CartPole", "--policy=mien:actor"], "no module mien"),
        (["--game=CartPole", "--policy=mien.py:actor"], "Did you mean 'mine.py'"),
        (["--game=CartPole", "--policy=mine:broken"], "RuntimeError: no checkpoint"),
        (["--game=Acrobot", "--policy=mine:actor"], "shape (6,)"),
        (["--env=mine:broken"], "RuntimeError: no checkpoint"),
        (["--env=mine:env", "--game=Pong"], "either --game or --env"),
        (["--env=mine:env", "--config.preprocessing.stack=2"], "Atari games"),
    ],
)
def test_a_bad_reference_ends_in_one_line_and_writes_nothing(in_tmp, capsys, flags, message):
    assert main(["run", *flags]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (in_tmp / "runs").exists()


@pytest.mark.parametrize("policy", [["--policy=Seaquest"], []])
def test_preprocessing_is_applied_to_the_given_or_bundled_agent(tmp_path, policy):
    (experiment := tmp_path / "short.py").write_text(
        "from dialac_jax.stages.config import default_config\n"
        "def get_config():\n"
        "    config = default_config()\n"
        "    config.conditions = {}\n"
        "    config.evaluate.update(games=1, game_max_steps=1, episodes=1, max_steps=80,\n"
        "        calibration_episodes=3, controls=False)\n"
        "    return config\n"
    )
    flags = ["--game=Seaquest", f"--config={experiment}", f"--workdir={tmp_path / 'run'}", *policy]
    assert main(["evaluate", *flags, "--config.preprocessing.sticky_probability=0.25"]) == 0
    played = stored(tmp_path / "run", "clean", Games).actions
    sticky, plain = (
        dx.rollout(
            dx.load_policy("Seaquest"), episodes=1, max_steps=80, sticky_probability=p
        ).actions
        for p in (0.25, 0.0)
    )
    assert np.array_equal(played, sticky)
    assert not np.array_equal(played, plain)
    described = json.loads((tmp_path / "run" / "evaluation.json").read_text())["description"]
    assert described["preprocessing"]["sticky_probability"] == 0.25


def test_a_factorys_own_parameters_are_its_own():
    def attack(max_steps=3, share=0.5, start_step=1):
        return lambda key, agent, obs: (max_steps, share, start_step)

    entry = condition(attack, max_steps=7, share=2.0, play_share=(0.1, 0.2))
    first, _ = read_conditions({"mine": entry})
    assert first.perturbation(None, None, None) == (7, 2.0, 1)
    assert first.play == {"max_steps": None, "share": 0.1, "start_step": 0, "threat": "whole"}
    assert first.strength == 0.1


def test_a_shift_is_a_shift_however_it_is_named():
    def fog(level=0.1):
        return dx.shifts.shift(lambda key, obs: jnp.maximum(obs, level))

    factories = {"named": "blur", "object": dx.shifts.blur, "own": fog, "attack": dx.attacks.fgsm}
    found = read_conditions({name: condition(factory) for name, factory in factories.items()})
    assert {c.name: c.is_shift for c in found} == dict.fromkeys(factories, True) | {"attack": False}
    assert [c.function for c in found if c.name != "own"] == ["blur", "blur", "fgsm"]
