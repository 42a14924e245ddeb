import csv
import dataclasses
import signal
import subprocess
import sys
import time

import jax.numpy as jnp
import numpy as np
import pytest

import dialac_jax as dx
from dialac_jax import files
from dialac_jax.policy.history import trained_steps, training_curve
from dialac_jax.training import learner, run
from dialac_jax.training.loop import Diverged
from tests.support import TINY_MLP

QUICK = dx.TrainSettings(
    steps=1_600, envs=16, warmup_steps=500, batch_size=64, samples_per_step=4.0,
    target_period_steps=256, exploration_steps=5_000,
    validation_period_steps=800, validation_max_steps=20,
)  # fmt: skip


def test_double_q_picks_with_one_network_and_values_with_the_other():
    assert (
        learner.double_q_target(
            jnp.array(1.0), jnp.array(0.5), jnp.array([0.0, 9.0]), jnp.array([8.0, 4.0])
        )
        == 3
    )


def test_schedules():
    settings = dx.TrainSettings(
        steps=1000, learning_rate=1.0, cooldown_share=0.5, exploration_steps=100, final_epsilon=0.1
    )
    assert [learner.learning_rate(settings, step, 999) for step in (0, 500, 750, 1000)] == [
        1,
        1,
        0.5,
        0.05,
    ]
    assert [learner.exploration_rate(settings, step) for step in (0, 50, 900)] == pytest.approx(
        [1, 0.55, 0.1]
    )
    assert learner.shape_reward(np.array([-400, 0, 100]), "root").tolist() == [-2, 0, 1]


@pytest.mark.parametrize(
    ("head", "changes"),
    [
        ("dueling", {}),
        ("plain", {"priority_exponent": 0.6, "optimizer": "adam"}),
    ],
)
@pytest.mark.slow
def test_it_learns_to_balance_a_pole(tmp_path, head, changes):
    settings = dataclasses.replace(
        QUICK,
        steps=20_000,
        samples_per_step=16.0,
        return_steps=5,
        discount=0.98,
        exploration_steps=10_000,
        validation_period_steps=20_000,
        **changes,
    )
    policy = dx.train("CartPole", tmp_path, settings, dx.Architecture((), (64, 64), head, ()))
    trained, chance = (
        dx.rollout(policy, episodes=16, epsilon=e, measure=None).scores.mean() for e in (0, 1)
    )
    assert trained > 4 * chance


def test_the_default_network_drops_its_convolutions_for_a_vector(tmp_path):
    policy = dx.train("CartPole", tmp_path, QUICK)
    assert policy.architecture.convolutions == ()
    assert policy(np.zeros(4)).shape == (2,)


def test_a_run_can_be_extended_and_nothing_else(tmp_path):
    first = dx.train("CartPole", tmp_path, QUICK, TINY_MLP)
    assert dx.train("CartPole", tmp_path / "again", QUICK, TINY_MLP).digest() == first.digest()
    before = (tmp_path / run.POLICY_FILE).read_bytes()
    for change, message in (
        ({"discount": 0.5}, "train.discount=0.99"),
        ({"steps": 800}, "at least"),
    ):
        with pytest.raises(dx.DialacError, match=message):
            dx.train("CartPole", tmp_path, dataclasses.replace(QUICK, **change), TINY_MLP)
    longer = dx.train("CartPole", tmp_path, dataclasses.replace(QUICK, steps=2400), TINY_MLP)
    assert longer.digest() != first.digest()
    assert (tmp_path / "policy-1600.safetensors").read_bytes() == before
    rows = list(csv.DictReader((tmp_path / run.CURVE_FILE).read_text().splitlines()))
    assert (
        [int(row["step"]) for row in rows]
        == [point["step"] for point in training_curve(longer.history)]
        == [800, 1600, 2400]
    )
    assert all(-1 <= float(row["spearman"]) <= 1 for row in rows)

    onward = dx.train("CartPole", tmp_path / "onward", QUICK, dx.load_policy(tmp_path))
    assert trained_steps(onward.history) == training_curve(onward.history)[-1]["step"] == 4000
    (tmp_path / run.CHECKPOINT_FILE).unlink()
    for steps, message in ((1600, "has trained 2400 steps"), (3200, "no checkpoint")):
        with pytest.raises(dx.DialacError, match=message):
            dx.train("CartPole", tmp_path, dataclasses.replace(QUICK, steps=steps), TINY_MLP)


def test_a_loss_that_is_not_finite_keeps_the_last_good_checkpoint(tmp_path, monkeypatch):
    calls = iter(range(10**6))
    monkeypatch.setattr(
        "dialac_jax.training.loop.shape_reward",
        lambda points, _: points * (np.inf if next(calls) > 55 else 1),
    )
    with pytest.raises(Diverged, match="last good checkpoint"), np.errstate(invalid="ignore"):
        dx.train("CartPole", tmp_path, QUICK, TINY_MLP)
    arrays, header = files.load_arrays(tmp_path / run.CHECKPOINT_FILE, "checkpoint")
    assert header["step"] == 800
    assert all(np.isfinite(array).all() for array in arrays.values())
    assert not (tmp_path / run.POLICY_FILE).exists()


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]
)
def test_a_stopped_run_resumes(tmp_path, number, status):
    settings = dataclasses.replace(QUICK, steps=10**8)
    flags = [
        f"--config.train.{name}={value}" for name, value in dataclasses.asdict(settings).items()
    ]
    command = [
        sys.executable,
        "-m",
        "dialac_jax",
        "train",
        "--game=CartPole",
        f"--workdir={tmp_path}",
        "--config.network.shared=32",
    ]
    process = subprocess.Popen(command + flags, stderr=subprocess.PIPE)
    try:
        while not run.steps_done(tmp_path) and process.poll() is None:
            time.sleep(0.1)
        process.send_signal(number)
        assert b"Traceback" not in process.communicate(timeout=120)[1]
    finally:
        process.kill()
    assert process.returncode == status

    done, seen = run.steps_done(tmp_path), []
    policy = dx.train(
        "CartPole",
        tmp_path,
        dataclasses.replace(settings, steps=done + 160),
        TINY_MLP,
        progress=seen.append,
    )
    assert [state.step for state in seen] == list(range(done + 16, done + 161, 16))
    steps = [point["step"] for point in training_curve(policy.history)]
    assert steps == sorted(set(steps))
    assert steps[0] == 800
