"""This host's device, a GPU too, beside eight simulated CPUs, which need a process of their own."""

import os
import re
import subprocess
import sys

import jax
import numpy as np
import pytest

import dialac_jax as dx
from dialac_jax import devices
from dialac_jax.agent import convolution
from dialac_jax.batch_sizes import for_accelerator
from dialac_jax.batching import _map_batch
from dialac_jax.training import learner
from dialac_jax.training.replay import Batch
from tests.support import ROOT, TINY, TINY_MLP, cartpole_policy, tiny_policy

SHAPE = (4, 24, 24)


def batch_of(size):
    rng = np.random.default_rng(0)
    slots, next_slots = rng.integers(20, size=(2, size, 4), dtype=np.int32)
    reward, discount, weight = rng.random((3, size), np.float32)
    frames = rng.integers(256, size=(20, *SHAPE[1:]), dtype=np.uint8)
    return frames, Batch(slots, slots[:, 0] % 6, reward, discount, next_slots, weight)


def measurements():
    policy = tiny_policy(None, 6, 0, TINY, SHAPE)
    states = np.random.default_rng(0).integers(256, size=(27, *SHAPE), dtype=np.uint8)
    found = {"probe": dx.map_states(dx.probe, policy, states, batch_size=11).grad_norm}
    for attack in (dx.attacks.pgd, dx.attacks.minimal_l2):
        out = dx.attacks.run(attack(), jax.random.key(0), policy, states, batch_size=11)
        found[attack.__name__] = np.stack([out.l2, out.flipped])
    trace = dx.rollout(cartpole_policy(), episodes=3, perturbation=dx.attacks.fgsm(0.1))
    found["rollout"] = trace.measured.grad_norm
    trained = dx.load_policy("RoadRunner")
    (played,) = dx.rollout(
        trained, episodes=1, max_steps=200, epsilon=1, keep_obs=True, measure=None
    ).obs
    probed = dx.map_states(dx.probe, trained, played[-16:])
    placed = _map_batch(
        jax.tree_util.Partial(dx.probe), (devices.replicated(policy),), states[:16]
    ).grad_norm
    rows = [len(shard.data) for shard in placed.addressable_shards]
    return found | {"q": probed.q, "grad_norm": probed.grad_norm, "rows on each": rows}


@jax.default_matmul_precision("highest")  # Unlike a measurement, training may round.
def trainings(folder):
    policy, found = tiny_policy(None, 6, 0, TINY, SHAPE), {}
    settings = dx.TrainSettings(
        batch_size=13, optimizer="adam", adam_epsilon=1.0, robust_weight=0.1
    )
    first = learner.new_learner(settings, policy.params)
    stepped, found["errors"] = learner.update(
        policy.network, settings, first, *batch_of(13), 1.0, 1.0
    )
    found["update"] = stepped.params["conv0"]["kernel"] - policy.params["conv0"]["kernel"]
    settings = dx.TrainSettings(
        steps=300, envs=3, warmup_steps=200, batch_size=20, optimizer="adam"
    )
    found["trained"] = dx.train("CartPole", folder, settings, TINY_MLP).weights["shared0/kernel"]
    return found


def results(folder):
    return measurements() | trainings(folder)


@pytest.mark.slow
def test_eight_devices_share_the_work_and_give_one_devices_results(tmp_path):
    program = (
        "import sys, numpy, tests.test_devices as t; "
        "numpy.savez(sys.argv[1] + '.npz', **t.results(sys.argv[1]))"
    )
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "8", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", program, tmp_path / "eight"]
    subprocess.run(command, cwd=ROOT, env=environment, check=True)
    one, eight = results(tmp_path / "one"), dict(np.load(tmp_path / "eight.npz"))
    assert (one.pop("rows on each"), list(eight["rows on each"])) == ([16], [2] * 8)
    for name, expected in one.items():
        assert np.abs(expected).max() > 0
        np.testing.assert_allclose(eight[name], expected, rtol=1e-3, atol=1e-5, err_msg=name)
    np.testing.assert_allclose(eight["q"], one["q"], rtol=1e-5, atol=1e-5)


def test_an_accelerators_batches_follow_its_memory_and_its_number():
    sizes = [for_accelerator(memory, 1).states for memory in (80 << 30, 6 << 30, 1 << 20, None)]
    assert sizes == [1024, 512, 1, 1024]
    assert for_accelerator(16 << 30, 8).attacked == 8192


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_the_core_lowers_for_accelerators_and_measures_in_full_float32(platform, monkeypatch):
    monkeypatch.setattr(convolution, "on_cpu", lambda: False)
    monkeypatch.setenv("DIALAC_BATCH_SIZES", "accelerator")
    # No other test has this many actions, so nothing traced for a CPU is used again, or left.
    policy, obs = tiny_policy(None, 7, 0, TINY, SHAPE), np.zeros(SHAPE, np.uint8)

    def products(function, *arguments):
        text = jax.export.export(jax.jit(function), platforms=[platform])(*arguments).mlir_module()
        return [
            line
            for line in text.splitlines()
            if re.search(r"stablehlo.(dot_general|convolution)", line)
        ]

    for measure in (
        dx.probe,
        dx.theory.proximity,
        lambda policy, obs: dx.theory.steepest_ascent(policy, obs, 1.0),
        lambda policy, obs: dx.certified(policy, obs, 0.1),
        lambda policy, obs: dx.worst_margin(policy, obs, jax.numpy.array(0), 0.1),
        lambda policy, obs: dx.attacks.carlini_wagner(uint8=True)(jax.random.key(0), policy, obs),
        lambda policy, obs: dx.attacks.pgd()(jax.random.key(0), policy, obs),
        lambda policy, obs: dx.shifts.dct()(jax.random.key(0), policy, obs),
    ):
        lines = products(lambda obs, measure=measure: jax.tree.leaves(measure(policy, obs)), obs)
        assert any("stride = [6, 6]" in line for line in lines)
        assert all("HIGHEST" in line for line in lines)

    settings = dx.TrainSettings(batch_size=64, robust_weight=0.1)
    first = learner.new_learner(settings, policy.params)
    assert products(
        lambda: jax.tree.leaves(
            learner.update(policy.network, settings, first, *batch_of(64), 1, 1)
        )
    )
