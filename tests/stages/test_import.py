import dialac_jax as dx
from dialac_jax.cli.main import main
from tests.support import cartpole_policy, unpacked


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
