import json
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose

import dialac_jax as dx
from dialac_jax.agent.pixels import from_uint8
from dialac_jax.cli import monitor_commands
from dialac_jax.cli.main import main
from dialac_jax.detection.recording_files import open_recordings
from tests.support import cartpole_policy, snapshot, tiny_policy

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


def episode_in(folder, name="clean", number=0):
    return dict(np.load(folder / name / f"episode-{number:04}.npz"))


def check(folder, capsys, suspect, monitor=None):
    flags = f"--monitor={monitor or folder / 'monitor'}", f"--suspect={suspect}", "--json"
    capsys.readouterr()
    status, (out, err) = main(["check", str(folder / "agent"), *flags]), capsys.readouterr()
    return status, err or [(verdict["status"], verdict["step"]) for verdict in json.loads(out)]


def opened(path):
    return list(open_recordings([path], tiny_policy().obs).values())


def test_check_gives_a_verdict_and_an_exit_status(folder, tmp_path, capsys):
    np.save(tmp_path / "none.npy", np.zeros((0, *SHAPE), np.uint8))
    assert check(folder, capsys, folder / "clean" / "episode-0007.npz") == (0, [("clean", None)])
    assert check(folder, capsys, folder / "noisy") == (3, [("perturbed", 25)])
    assert check(folder, capsys, tmp_path) == (4, [("could not tell", None)])


def test_check_passes_nothing_that_it_has_not_judged(folder, tmp_path, capsys):
    noisy = episode_in(folder, "noisy")["obs"]
    np.save(tmp_path / "one-copy.npy", noisy[:, None])
    assert check(folder, capsys, tmp_path / "one-copy.npy") == (3, [("perturbed", 25)])
    np.savez(tmp_path / "empty.npz")
    status, message = check(folder, capsys, tmp_path / "empty.npz")
    assert (status, "empty.npz holds no episode" in message) == (2, True)
    (tmp_path / "top" / "below").mkdir(parents=True)
    np.savez(tmp_path / "top" / "a.npz", **episode_in(folder, number=7))
    np.save(tmp_path / "top" / "below" / "b.npy", noisy)
    assert check(folder, capsys, tmp_path / "top") == (3, [("clean", None), ("perturbed", 25)])


def test_a_monitor_is_found_in_the_home_folder_and_in_a_work_directory(
    folder, tmp_path, capsys, monkeypatch
):
    monkeypatch.setenv("HOME", str(folder))
    assert check(folder, capsys, folder / "noisy", "~/monitor")[0] == 3
    assert "There is no monitor at" in check(folder, capsys, folder / "noisy", tmp_path)[1]
    (tmp_path / "monitor.safetensors").write_bytes((folder / "monitor").read_bytes())
    assert check(folder, capsys, folder / "noisy", tmp_path)[0] == 3


def test_record_saves_whole_games_and_goes_on_after_ctrl_c(tmp_path, monkeypatch, capsys):
    dx.save_policy(cartpole_policy(), tmp_path / "agent")
    command = ["record", str(tmp_path / "agent"), f"--out={tmp_path / 'out'}", "--episodes=4"]
    save = monitor_commands.save_recording

    def interrupted(path, *rest):
        if path.stem.endswith("2"):
            raise KeyboardInterrupt
        save(path, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(monitor_commands, "save_recording", interrupted)
        assert main(command) == 130
    before = snapshot(tmp_path / "out")
    assert (len(before), main(command), main([*command, "--seed=1"])) == (2, 0, 2)
    assert "exists already" in capsys.readouterr().err
    assert before.items() < snapshot(tmp_path / "out").items()
    played = dx.detection.as_recordings(dx.rollout(cartpole_policy(), episodes=4, keep_obs=True))
    for number, expected in enumerate(played):
        saved = episode_in(tmp_path, "out", number)
        assert np.flatnonzero(saved["dones"]).tolist() == [expected.steps - 1]
        for name, array in expected._asdict().items():
            assert_allclose(saved[name], array)


def test_the_commands_take_ones_own_agent_and_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(
        "import gymnasium, jax.numpy as jnp\n"
        "def q(s): return jnp.array([-1, 1]) * (s[2] + s[3])\n"
        "def env(): return gymnasium.make('CartPole-v1', max_episode_steps=60)\n"
    )
    own = "own.py:q", "--env=own.py:env"
    assert main(["record", *own, "--out=clean", "--episodes=9"]) == 0
    assert main(["calibrate", *own, "--clean=clean", "--false-alarm-rate=0.2", "--out=m"]) == 0
    episode = episode_in(tmp_path)
    np.savez("late.npz", **episode | {"obs": np.roll(episode["obs"], 3, axis=0)})
    assert main(["check", *own, "--monitor=m", "--suspect=late.npz"]) == 3
    assert main(["check", "own.py:q", "--monitor=m", "--suspect=late.npz"]) == 2


@pytest.mark.parametrize("end", ["dones", "truncated", "episode_starts"])
@pytest.mark.parametrize("layout", ["frames", "channels last"])
def test_a_file_is_split_where_its_episodes_end(folder, tmp_path, layout, end):
    first, second = episode_in(folder), episode_in(folder, number=1)
    both = {name: np.concatenate([first[name], second[name]]) for name in dx.Recording._fields}
    both["obs"], both[end] = LAYOUTS[layout](both["obs"]), np.arange(80) == 39 + ("start" in end)
    np.savez(tmp_path / "a.npz", frames=np.zeros((80, 21, 16, 3), np.uint8), **both)
    for read, saved in zip(opened(tmp_path), (first, second), strict=True):
        for name in dx.Recording._fields:
            assert np.array_equal(getattr(read, name)[:], saved[name])


@pytest.mark.parametrize(
    ("actions", "message"),
    [(np.zeros(7), "40 observations, but its actions"), (np.full(40, 6), "from 0 to 5, not 6")],
)
def test_actions_that_do_not_fit_are_refused_by_name(folder, tmp_path, capsys, actions, message):
    np.savez(tmp_path / "a.npz", obs=episode_in(folder)["obs"], actions=actions)
    status, said = check(folder, capsys, tmp_path)
    assert (status, "a.npz" in said, message in said) == (2, True, True)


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
    episode = episode_in(folder)["obs"]
    np.save(tmp_path / "a.npy", LAYOUTS[layout](episode))
    np.savez_compressed(tmp_path / "b.npz", obs=LAYOUTS[layout](episode), rewards=np.zeros(40))
    first, second = opened(tmp_path)
    for recording in (first, second):
        assert_allclose(from_uint8(recording.obs[:]), episode / 255, atol=1e-7)
        assert_allclose(from_uint8(recording.obs[5:30:7]), episode[5:30:7] / 255, atol=1e-7)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros(SHAPE, np.uint8), "one stack, or 4 single frames"),
        (np.zeros((9, 210, 160, 3), np.uint8), "needs one of"),
        (np.full((9, *SHAPE), 200.0), "0 to 1"),
        (np.zeros((9, *SHAPE), np.float16), "float16"),
        (np.zeros((16, 2, *SHAPE), np.uint8), "2 environments side by side"),
        (np.array([{}]), "not an array of numbers"),
    ],
)
def test_an_ambiguous_or_unfit_recording_names_its_cause(tmp_path, array, message):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(dx.DialacError, match=rf"a\.npy.*{message}"):
        opened(tmp_path)[0].obs[:]


def test_a_longer_recording_needs_no_more_memory(folder, tmp_path):
    monitor, peaks = (
        dx.load_monitor(folder / "monitor").replace(steps=10**6, threshold=np.float32(np.inf)),
        [],
    )
    for steps in (1100, 1100, 4000):  # The first compiles.
        np.save(tmp_path / "a.npy", np.zeros((steps, 84, 84), np.uint8))
        tracemalloc.start()
        assert dx.detect(monitor, tiny_policy(), opened(tmp_path)[0]).status == "clean"
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.1 * peaks[1]
