"""What a worker's environment holds once submitit, which hides every GPU, has started it."""

import importlib.util
import os
import tomllib
from unittest import mock

import pytest
from jaxlib import xla_client

from dialac_jax.sweep import allocation
from dialac_jax.sweep.task import Task
from tests.support import ROOT


@pytest.fixture
def workers(monkeypatch, tmp_path):
    monkeypatch.setattr(allocation, "usable_cores", lambda: list(range(8)))

    def start(count=None, jobs=9, job_bytes=1):
        """For each: its cores, its environment, and the share of a card that JAX would take."""
        seen = []
        for own in allocation.allocations(count, jobs, job_bytes):

            def run(task, cores=own.cores):
                options = xla_client.generate_pjrt_gpu_plugin_options()
                seen.append((cores, dict(os.environ), options.get("memory_fraction")))

            monkeypatch.setattr(Task, "_run", run)
            with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
                Task(tmp_path, "", {}, {}, own.environment)()
        return seen

    with mock.patch.dict(os.environ, PATH=str(tmp_path), clear=True):
        yield start


def cards(seen):
    return [(cores, own.get("CUDA_VISIBLE_DEVICES"), share) for cores, own, share in seen]


def test_workers_get_their_own_cores_card_and_share_of_its_memory(workers):
    os.environ["CUDA_VISIBLE_DEVICES"] = "2,5"
    assert cards(workers()) == [([0, 2, 4, 6], "2", 0.9), ([1, 3, 5, 7], "5", 0.9)]
    assert cards(workers(jobs=1)) == [(list(range(8)), "2,5", 0.9)]
    assert cards(workers(4))[2:] == [([2, 6], "2", 0.45), ([3, 7], "5", 0.45)]
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    assert cards(workers(job_bytes=10**15)) == [(list(range(8)), "", None)]


@pytest.mark.parametrize("name", ["XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"])
def test_the_users_own_share_of_a_card_is_divided(workers, name):
    os.environ.update({"CUDA_VISIBLE_DEVICES": "0", name: ".5"})
    assert [share for *_, share in workers(2)] == [0.25, 0.25]


def test_a_card_needs_no_device_file_and_one_that_cannot_be_listed_is_not_hidden(workers, tmp_path):
    assert [card for _, card, _ in cards(workers(1))] == [None]
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 0; echo 1\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    assert [card for _, card, _ in cards(workers())] == ["0", "1"]


def test_a_host_of_a_tpu_pod_is_set_up_alone(workers, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name == "libtpu")
    os.environ.update(TPU_WORKER_ID="3", TPU_WORKER_HOSTNAMES="a,b,c,d", TPU_HOST_BOUNDS="2,2,1")
    ((_, own, _),) = workers()
    names = "TPU_WORKER_ID", "TPU_WORKER_HOSTNAMES", "TPU_HOST_BOUNDS", "TPU_PROCESS_BOUNDS"
    assert [own[name] for name in names] == ["0", "localhost", "1,1,1", "1,1,1"]


def test_installing_refuses_what_cannot_work():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert "submitit>=1.5.4" in project["dependencies"]
    assert project["requires-python"] == f">={(ROOT / '.python-version').read_text().strip()}"
