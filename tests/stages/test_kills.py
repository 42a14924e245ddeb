"""SIGKILL at a random moment of each stage in turn, with the same command after each."""

import random
import subprocess
import sys
import time

import pytest
import safetensors.numpy

from dialac_jax import files
from dialac_jax.cli.main import main
from tests.support import ROOT, rows, snapshot

FIRST_FILE_OF = {
    "train": "checkpoint.safetensors",
    "evaluate": "traces/games.safetensors",
    "diagnose": "verdicts.csv",
    "report": "tables/claims.csv",
}


@pytest.mark.slow
def test_no_finished_work_is_lost_and_no_file_is_half_written(tmp_path):
    flags = ["run", "--game=CartPole", f"--config={ROOT / 'tests' / 'sweep' / 'tiny.py'}"]
    flags += [f"--workdir={tmp_path}", "--config.diagnose.monitor=true"]
    luck, finished = random.Random(0), {}
    for marker in FIRST_FILE_OF.values():
        process = subprocess.Popen([sys.executable, "-m", "dialac_jax", *flags])
        while not (tmp_path / marker).exists():
            assert process.poll() is None
            time.sleep(0.002)
        time.sleep(luck.uniform(0, 0.05))
        process.kill()
        assert process.wait() < 0

        for path in tmp_path.rglob("*.safetensors"):
            safetensors.numpy.load_file(path)
        for path in tmp_path.glob("*.json"):
            files.read_json(path)
        now = snapshot(tmp_path, "traces/*.safetensors") | snapshot(tmp_path, "policy.*")
        assert finished.items() <= now.items()
        finished = now

    assert main(flags) == 0
    assert "traces/monitor-clean.safetensors" in finished
    assert finished.items() <= snapshot(tmp_path).items()
    assert not snapshot(tmp_path, f"**/.*{files.PARTIAL}")
    assert len(rows(tmp_path / "episodes.csv")) == 8
