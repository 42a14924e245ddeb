import dataclasses
import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose, assert_array_equal

import dialac_jax as dx
from dialac_jax import files
from dialac_jax.agent.convolution import folded_convolution, plain_convolution
from dialac_jax.agent.preprocessing import Preprocessing
from dialac_jax.policy.file import describe
from tests.support import KEY, TINY, fixture_states, tiny_policy


@pytest.mark.parametrize(
    ("side", "size", "stride"), [(20, 8, 4), (9, 3, 1), (12, 4, 4), (14, 5, 2), (11, 2, 3)]
)
def test_the_rewrite_has_the_plain_convolutions_values_and_derivatives(side, size, stride):
    rng = np.random.default_rng(side)
    image, kernel = (
        np.float32(rng.normal(size=(side, side + 1, 3))),
        np.float32(rng.normal(size=(size, size, 3, 5))),
    )

    def everything(convolution):
        def energy(image, kernel):
            return jnp.sin(convolution(image, kernel, (stride, stride)) / 9).sum()

        gradients = jax.grad(energy, (0, 1))
        return (
            energy(image, kernel),
            jax.jvp(gradients, (image, kernel), (image, kernel)),
            jax.jvp(energy, (image, kernel), (image, kernel)),
        )

    folded, plain = (
        jax.jit(everything, static_argnums=0)(c) for c in (folded_convolution, plain_convolution)
    )
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-3, atol=1e-4), folded, plain)


def test_the_default_is_the_dueling_nature_network():
    shapes = jax.eval_shape(lambda: dx.new_policy(KEY)).weights
    assert sum(shape.size for shape in shapes.values()) == 3_300_019


def test_a_network_that_does_not_fit_is_refused():
    with pytest.raises(dx.DialacError, match="do not fit"):
        dx.new_policy(KEY, dx.Architecture(convolutions=((8, 8, 8), (8, 11, 1))))


def test_a_policy_file_keeps_everything(tmp_path):
    policy = tiny_policy(
        architecture=dataclasses.replace(TINY, centred=True, gain=3.0, head="plain")
    )
    policy = policy.replace(preprocessing=Preprocessing(sticky_probability=0.25), name="agent")
    dx.save_policy(policy, tmp_path / "agent.safetensors")
    loaded = dx.load_policy(tmp_path / "agent.safetensors")
    assert jax.tree.structure(loaded) == jax.tree.structure(policy)
    assert (
        loaded.digest() == policy.digest() != policy.replace(preprocessing=Preprocessing()).digest()
    )
    assert_array_equal(loaded(fixture_states()[0]), policy(fixture_states()[0]))
    assert [path.name for path in tmp_path.iterdir()] == ["agent.safetensors"]


def test_a_file_written_from_several_devices_loads_on_one(tmp_path):
    program = f"""
import jax, dialac_jax as dx
policy = dx.new_policy(jax.random.key(0), dx.Architecture((), (8,), "plain", ()), (4,), 4)
sharding = jax.NamedSharding(jax.make_mesh((4,), ("d",)), jax.P("d"))
dx.save_policy(jax.device_put(policy, sharding), {str(tmp_path / "p")!r})"""
    subprocess.run(
        [sys.executable, "-c", program],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"},
        check=True,
    )
    expected = dx.new_policy(KEY, dx.Architecture((), (8,), "plain", ()), (4,), 4)
    assert dx.load_policy(tmp_path / "p").digest() == expected.digest()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 99}, "newer"),
        ({"format": "trace"}, "not a dialac_jax policy"),
        ({"actions": 7}, "should have shape"),
    ],
)
def test_a_file_that_does_not_match_its_header_is_refused(tmp_path, change, message):
    header = files.stamped("policy", describe(tiny_policy())) | change
    weights = jax.tree.map(np.array, tiny_policy().weights)
    safetensors.numpy.save_file(weights, tmp_path / "p", {files.HEADER_KEY: json.dumps(header)})
    with pytest.raises(dx.DialacError, match=message):
        dx.load_policy(tmp_path / "p")


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    files.write_atomically(tmp_path / "file", "old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        files.write_atomically(tmp_path / "file", "new")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "old"}


def test_bundled_policies_are_small_and_load_by_any_spelling():
    bundled = dx.bundled_policies()
    assert sum(path.stat().st_size for path in bundled.values()) < 30e6
    for name in bundled:
        assert dx.load_policy(name.lower()).game == name.split("-")[0]
    assert dx.load_policy("JamesBond").name == dx.load_policy("ALE/Jamesbond-v5").name
    with pytest.raises(dx.DialacError, match="Did you mean 'Seaquest'"):
        dx.load_policy("Seaqest")
