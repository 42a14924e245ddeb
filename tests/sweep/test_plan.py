import os
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import dialac_jax as dx
from dialac_jax.cli.main import main
from dialac_jax.stages.config import default_config
from dialac_jax.sweep.local import shard_of
from dialac_jax.sweep.plan import plan_sweep
from dialac_jax.sweep.presets import plan_command
from dialac_jax.sweep.slurm import minutes
from tests.support import cartpole_policy


def test_each_combination_is_a_job_with_its_own_settings():
    config = default_config()
    config.sweep.games, config.sweep.seeds = ("pong", "ALE/Pong-v5", "Breakout"), (0, 1)
    config.sweep.variants = {"duel": {}, "prior": {"games": "Pong", "network": {"head": "plain"}}}
    jobs = plan_sweep(config, {"sweep.settings.train.discount": "0.9, 0.5"}).jobs
    assert len({job.entry.name for job in jobs}) == len({job.entry.inputs for job in jobs}) == 12
    (job,) = (job for job in jobs if job.entry.name == "Pong-prior-train.discount=0.5-seed1")
    experiment = job.experiment
    assert (experiment.network.head, experiment.train.discount, experiment.seed) == (
        "plain",
        0.5,
        1,
    )


def test_a_variant_may_have_seeds_of_its_own():
    overrides = {"game": "Pong", "sweep.variants.one.train.steps": 9, "sweep.seeds": 7}
    jobs = plan_sweep(default_config(), overrides | {"sweep.variants.two.seeds": "0,1"}).jobs
    assert [job.entry.name for job in jobs] == [
        "Pong-one-seed7",
        "Pong-two-seed0",
        "Pong-two-seed1",
    ]


def test_a_flag_holds_for_the_variants_that_lack_that_setting():
    flags = {"game": "RoadRunner", "policy": "{game}-robust", "conditions.blur.modes": "offline"}
    jobs = {job.entry.name: job for job in plan_command("study", None, flags, {}).jobs}
    own, rival = jobs["RoadRunner-seed0"], jobs["RoadRunner-prior-seed1"]
    assert (own.policy_label, rival.policy_label) == ("RoadRunner-robust", "RoadRunner-prior-1")
    assert {c.modes for c in own.experiment.conditions if c.name == "blur"} == {("offline",)}
    assert not rival.experiment.conditions


def test_a_swept_training_setting_trains_at_its_default_too():
    overrides = {"game": "BankHeist", "sweep.settings.train.discount": "0.99,0.95"}
    assert [job.policy for job in plan_sweep(default_config(), overrides).jobs] == [""] * 2


def test_the_study_is_a_sweep_of_the_bundled_policies_and_the_papers_trains_its_own():
    jobs = plan_command("study", None, {}, {}).jobs
    assert len({job.policy for job in jobs}) == len(jobs) == 18
    assert {job.policy_label for job in jobs} >= {
        "TimePilot",
        "RoadRunner-prior",
        "RoadRunner-duel-2",
        "BankHeist-duel",
        "BankHeist-prior-2",
    }
    paper = plan_command("study", "paper", {}, {}).jobs
    assert [job.policy for job in paper] == [""] * 24


def test_a_jobs_inputs_follow_its_policys_content_and_not_its_place(tmp_path):
    def inputs(seed, name):
        dx.save_policy(cartpole_policy(seed), tmp_path / name)
        overrides = {"game": "CartPole", "policy": str(tmp_path / name)}
        return plan_sweep(default_config(), overrides).jobs[0].entry.inputs

    assert inputs(0, "a") == inputs(0, "b") != inputs(1, "b")


@given(st.integers(0, 40), st.integers(1, 12))
def test_the_shards_hold_every_job_once(count, shards):
    jobs = list(range(count))
    assert sorted(job for i in range(shards) for job in shard_of(jobs, f"{i}/{shards}")) == jobs


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--config.sweep.settings.train.discont=0.9,0.5"], "Did you mean 'train.discount'"),
        (["--config.sweep.settings.train.discount=0.9,2"], "discount=2-seed0: train.discount must"),
        (["--config.sweep.seed=1"], "Did you mean 'sweep.seeds'"),
        (["--config.sweep.seeds=1,x"], "seed must be a whole number"),
        (["--config.sweep.settings=3"], "must hold named settings"),
        (["--config.sweep.variants.a=3"], "must hold settings"),
        (["--config.sweep.settings.train.steps=1,2", "--config.train.steps=3"], "set twice"),
        (["--config.sweep.variants.a.train.steps=1", "--config.train.steps=3"], "set twice"),
        (["--config.sweep.seeds=" + ",".join(map(str, range(10_001)))], "limit is 10,000"),
        (["--config.policy={game}-robust"], "Unknown policy 'Pong-robust'"),
        (["--config.policy=Seaquest"], "plays Seaquest"),
        (["--game=Pong,Brekout"], "Did you mean 'Breakout'"),
        (["--config.sweep.seeds=0", "--config.seed=1"], "seed is set twice"),
        (["--shard=2/2"], "count from 0"),
        (["--shard=half"], "such as 0/4"),
        (["--workers=0"], "at least 1"),
        (["--slurm", "--shard=0/2"], "Slurm places the jobs"),
    ],
)
def test_a_bad_sweep_is_refused_before_anything_is_written(tmp_path, capsys, flags, message):
    assert main(["sweep", "--config=smoke", "--game=Pong", f"--workdir={tmp_path}", *flags]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_dry_run_lists_the_jobs_and_their_cost(tmp_path):
    command = [sys.executable, "-m", "dialac_jax", "study", "--dry-run", "--config=paper"]
    no_device = os.environ | {"JAX_PLATFORMS": "none"}
    text = subprocess.check_output(command, cwd=tmp_path, env=no_device, text=True)
    assert "BankHeist-prior-seed2" in text
    assert "trains 50,000,000 steps" in text
    assert "24 of 24 jobs are left: roughly" in text
    assert not list(tmp_path.iterdir())


def test_names_may_hold_dots():
    config = default_config()
    config.game, config.sweep.settings = "CartPole", {"train.discount": (0.5, 0.9)}
    config.sweep.variants = {"lr0.1": {"train.learning_rate": 0.1}}
    config.sweep.variants["lr0.2"] = {"train": {"learning_rate": 0.2}}
    overrides = {
        "sweep.settings.train.discount": "0.7",
        "sweep.variants.lr0.1.train.learning_rate": "0.11",
        "sweep.variants.lr0.3.train.learning_rate": "0.3",
    }

    def planned(overrides):
        jobs = plan_sweep(config, overrides).jobs
        trainings = {job.entry.label: job.experiment.train for job in jobs}
        return {label: (t.learning_rate, t.discount) for label, t in trainings.items()}

    assert planned({})["lr0.1, train.discount=0.9"] == (0.1, 0.9)
    assert planned(overrides) == {
        f"lr0.{i}, train.discount=0.7": (rate, 0.7) for i, rate in enumerate((0.11, 0.2, 0.3), 1)
    }


def test_an_audit_takes_a_policy_for_each_seed(tmp_path):
    for seed in (0, 1):
        dx.save_policy(cartpole_policy(seed), tmp_path / f"own{seed}")
    sides = dict.fromkeys(("vanilla", "robust"), str(tmp_path / "own{seed}"))
    plan = plan_command("audit", None, {"game": "CartPole", "sweep.seeds": "0,1"}, sides)
    assert [job.policy_label for job in plan.jobs] == ["own0", "own1"] * 2


def test_a_time_limit_is_read_as_sbatch_reads_it():
    limits = {
        90: 90,
        "90": 90,
        "1:30": 2,
        "4:00:00": 240,
        "1-2": 1560,
        "1-0:30": 1470,
        "2-0:0:1": 2881,
    }
    assert {limit: minutes(limit) for limit in limits} == limits
    with pytest.raises(dx.DialacError, match="such as 4:00:00"):
        minutes("4h")
