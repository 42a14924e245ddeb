"""Small policies, and files as other libraries write them."""

import collections
import contextlib
import csv
import functools
import gzip
import io
import os
import pickle
import re
import sys
import tarfile
import time
import types
import zipfile
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dialac_jax as dx
from dialac_jax.results.workdir import Workdir
from dialac_jax.stages.config import default_config

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "tests" / "fixtures"
KEY = jax.random.key(0)
TINY = dx.Architecture(convolutions=((8, 6, 6), (8, 4, 2)), stream=(16,))
TINY_MLP = dx.Architecture(convolutions=(), shared=(32,), stream=())


def reference(name):
    if not (folder := os.environ.get("DIALAC_REFERENCE_DIR")):
        pytest.skip("DIALAC_REFERENCE_DIR is unset")
    return Path(folder, name)


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def without_payloads(page):
    """A report without its pictures and files, whose letters may spell anything."""
    return re.sub(r"(base64,|data-packed=\")[^\"]*", "", page)


def stored(folder, name, record):
    """A trace of a folder's current evaluation."""
    workdir = Workdir(folder)
    return workdir.store.load(name, workdir.evaluation().receipts[name], record)


def zero_the_body(path):
    """A safetensors file keeps its header and its size, as after some crashes of a file system."""
    content = path.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    path.write_bytes(content[:start].ljust(len(content), b"\0"))


def quick_config(**conditions):
    """CartPole in a second or so, for a policy that is given."""
    config = default_config()
    config.game, config.conditions, config.monitor_conditions = "CartPole", conditions, {}
    config.evaluate.update(
        games=4, episodes=4, max_steps=40, calibration_episodes=4, controls=False
    )
    config.evaluate.offline_states = 8
    config.diagnose.update(monitor=False, false_alarm_rate=0.2, calibration_episodes=9)
    config.diagnose.update(clean_episodes=4, perturbed_episodes=4)
    return config


def snapshot(folder, pattern="**/*"):
    """When each file was last written."""
    found = (path for path in folder.glob(pattern) if path.is_file())
    return {str(path.relative_to(folder)): path.stat().st_mtime_ns for path in found}


@contextlib.contextmanager
def compilations():
    """Lists what is lowered for compiling, whether or not the cache on disk then has it."""
    events = []

    def note(event, seconds, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


def wait_for(look, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := look()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return found


@functools.cache
def tiny_policy(game="Pong", actions=6, seed=0, architecture=TINY, obs_shape=(4, 84, 84)):
    """Untrained, but with biases and with Q-values of a trained agent's scale."""
    policy = dx.new_policy(jax.random.key(seed), architecture, obs_shape, actions, game=game)
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda p: p + np.float32(0.05 * rng.normal(size=p.shape)), policy)


def cartpole_policy(seed=0):
    return tiny_policy("CartPole-v1", 2, seed, TINY_MLP, (4,))


def linear(weights, bias=0.0):
    weights = np.asarray(weights, np.float32)
    return lambda s: weights.reshape(len(weights), -1) @ s.ravel() + jnp.asarray(bias, jnp.float32)


def always(action, actions):
    return lambda obs: jnp.eye(actions)[action]


def fixture_states():
    return np.random.default_rng(1).integers(0, 256, (2, 4, 84, 84), dtype=np.uint8)


def unpacked(name, folder):
    """Its file name says nothing of its format."""
    (path := folder / "checkpoint.bin").write_bytes(
        gzip.decompress((FIXTURES / f"{name}.gz").read_bytes())
    )
    return path


def extracted(name, tmp_path_factory):
    folder = tmp_path_factory.mktemp("extracted")
    with tarfile.open(FIXTURES / f"{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def lpips_weights():
    rng, backbone, linear = np.random.default_rng(2), {}, {}
    shapes = {
        0: (64, 3, 11),
        3: (192, 64, 5),
        6: (384, 192, 3),
        8: (256, 384, 3),
        10: (256, 256, 3),
    }
    for layer, (index, (out, inputs, size)) in enumerate(shapes.items()):
        backbone[f"features.{index}.weight"] = np.float32(
            rng.normal(size=(out, inputs, size, size)) / size / inputs**0.5
        )
        backbone[f"features.{index}.bias"] = np.float32(rng.normal(size=out) / 10)
        linear[f"lin{layer}.model.1.weight"] = np.float32(rng.random((1, out, 1, 1)))
    return backbone, linear


def torch_save(content, path, claimed_shape=None):
    """PyTorch's zip format for nested dicts of float32 arrays, without PyTorch."""
    storage_type = type("FloatStorage", (), {"__module__": "torch"})
    rebuild = type("_rebuild_tensor_v2", (), {"__module__": "torch._utils"})
    fakes = {name: types.ModuleType(name) for name in ("torch", "torch._utils")}
    fakes["torch"].FloatStorage, fakes["torch._utils"]._rebuild_tensor_v2 = storage_type, rebuild
    storages = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            if isinstance(value, memoryview):
                storages.append(value)
                return "storage", storage_type, str(len(storages) - 1), "cpu", len(value) // 4

        def reducer_override(self, value):
            if not isinstance(value, np.ndarray):
                return NotImplemented
            array = np.ascontiguousarray(value, np.float32)
            shape, strides = claimed_shape or array.shape, tuple(s // 4 for s in array.strides)
            return rebuild, (
                memoryview(array.tobytes()),
                0,
                shape,
                strides,
                False,
                collections.OrderedDict(),
            )

    with mock.patch.dict(sys.modules, fakes):
        Pickler(file := io.BytesIO(), protocol=2).dump(content)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", file.getvalue())
        for i, storage in enumerate(storages):
            archive.writestr(f"archive/data/{i}", bytes(storage))
    return path
