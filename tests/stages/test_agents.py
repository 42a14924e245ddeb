import json
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose

import dialac_jax as dx
from dialac_jax.agent.pixels import from_uint8
from dialac_jax.cli.main import main
from dialac_jax.detection.recordings import open_recordings
from tests.support import cartpole_policy, tiny_policy, unpacked

SHAPE = (4, 84, 84)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recordings")
    dx.save_policy(tiny_policy(), folder / "agent")
    for name, flags in (
        ("clean", ["--episodes=8", "--max-steps=40"]),
        (
            "noisy",
            [
                "--episodes=1",
                "--max-steps=40",
                "--seed=1",
                "--perturbation=noise",
                "--start-step=25",
            ],
        ),
    ):
        assert main(["record", str(folder / "agent"), f"--out={folder / name}", *flags]) == 0
    assert (
        main(
            [
                "calibrate",
                str(folder / "agent"),
                f"--clean={folder / 'clean'}",
                "--false-alarm-rate=0.2",
                f"--out={folder / 'monitor'}",
            ]
        )
        == 0
    )
    return folder


def test_check_gives_a_verdict_and_an_exit_status(folder, tmp_path, capsys):
    clean = np.load(folder / "clean" / "episode-0007.npy")
    np.save(tmp_path / "long.npy", np.concatenate([clean, clean]))
    check = [
        "check",
        f"--policy={folder / 'agent'}",
        "--json",
        f"--monitor={folder / 'monitor'}",
        "--suspect",
    ]
    cases = (
        (folder / "clean" / "episode-0007.npy", 0, "clean"),
        (folder / "noisy", 3, "perturbed"),
        (tmp_path, 4, "could not tell"),
    )
    for suspect, status, word in cases:
        assert main([*check, str(suspect)]) == status
        (verdict,) = json.loads(capsys.readouterr().out)
        assert (verdict["status"], verdict["step"]) == (word, 25 if status == 3 else None)


def test_check_needs_no_emulator_and_can_calibrate_on_the_spot(folder):
    arguments = [
        "check",
        str(folder / "agent"),
        f"--clean={folder / 'clean'}",
        "--false-alarm-rate=0.2",
        f"--suspect={folder / 'noisy'}",
    ]
    program = (
        "import sys; sys.modules['envpool'] = None; from dialac_jax.cli.main import main; "
        f"sys.exit(main({arguments}))"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 3
    assert "alarm at step 25" in result.stdout


LAYOUTS = {
    "channels last": lambda x: x.transpose(0, 2, 3, 1),
    "float32": lambda x: np.float32(x / 255),
    "float64 channels last": lambda x: x.transpose(0, 2, 3, 1) / 255,
    "frames": lambda x: x[:, -1],
    "frames with a channel": lambda x: x[:, -1, ..., None],
    "a batch of one episode": lambda x: x[None],
    "Fortran order": np.asfortranarray,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_reads_the_same(folder, tmp_path, layout):
    episode = np.load(folder / "clean" / "episode-0000.npy")
    np.save(tmp_path / "a.npy", LAYOUTS[layout](episode))
    np.savez_compressed(tmp_path / "b.npz", obs=LAYOUTS[layout](episode), rewards=np.zeros(40))
    first, second = open_recordings([tmp_path], tiny_policy().obs)
    for recording in (first, second):
        assert_allclose(from_uint8(recording[:]), episode / 255, atol=1e-7)
        assert_allclose(from_uint8(recording[5:30:7]), episode[5:30:7] / 255, atol=1e-7)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros(SHAPE, np.uint8), "one stack, or 4 single frames"),
        (np.zeros((9, 210, 160, 3), np.uint8), "needs one of"),
        (np.full((9, *SHAPE), 200.0), "0 to 1"),
        (np.zeros((9, *SHAPE), np.float16), "float16"),
        (np.array([{}]), "not an array of numbers"),
    ],
)
def test_an_ambiguous_or_unfit_recording_names_its_cause(tmp_path, array, message):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(dx.DialacError, match=rf"a\.npy.*{message}"):
        open_recordings([tmp_path], tiny_policy().obs)[0][:]


def test_a_longer_recording_needs_no_more_memory(folder, tmp_path):
    monitor, peaks = (
        dx.load_monitor(folder / "monitor").replace(steps=10**6, threshold=np.float32(np.inf)),
        [],
    )
    for steps in (2100, 2100, 9000):  # The first compiles.
        np.save(tmp_path / "a.npy", np.zeros((steps, 84, 84), np.uint8))
        tracemalloc.start()
        assert (
            dx.detect(
                monitor, tiny_policy(), open_recordings([tmp_path], tiny_policy().obs)[0]
            ).status
            == "clean"
        )
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.1 * peaks[1]


def test_import_writes_our_file_and_never_overwrites(tmp_path, capsys):
    command = ["import", str(unpacked("sb3-qrdqn", tmp_path)), f"--out={tmp_path / 'ours'}"]
    assert [main(command), main(command), main(["info", str(tmp_path / "ours")])] == [0, 2, 0]
    output = capsys.readouterr()
    assert "exists already" in output.err
    assert "Stable-Baselines3" in output.out
    assert "6 actions" in output.out


def test_import_warns_of_an_agent_no_better_than_random(tmp_path, capsys):
    dx.save_policy(cartpole_policy(), tmp_path / "weak")
    assert main(["import", str(tmp_path / "weak"), f"--out={tmp_path / 'ours'}"]) == 0
    assert "better than random play" in capsys.readouterr().out
