import json
import pickle
import zipfile

import gymnax
import jax
import numpy as np
import pytest
import scipy.special
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import dialac_jax as dx
from dialac_jax.cli.main import main
from dialac_jax.policy.foreign.containers import open_container
from dialac_jax.policy.history import provenance
from tests.support import FIXTURES, cartpole_policy, fixture_states, reference, torch_save, unpacked

FORMATS = sorted(path.stem for path in FIXTURES.glob("*.gz"))


def layers(**shapes):
    rng, tensors = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        tensors[f"{name}.weight"] = np.float32(rng.normal(size=shape))
        tensors[f"{name}.bias"] = np.float32(rng.normal(size=shape[0]))
    return tensors


def through(tensors, names, x):
    for i, name in enumerate(names):
        x = tensors[f"{name}.weight"] @ (np.maximum(x, 0) if i else x) + tensors[f"{name}.bias"]
    return x


@pytest.mark.parametrize("name", FORMATS)
def test_q_values_match_the_library_that_wrote_the_file(name, tmp_path):
    expected, policy = (
        np.load(FIXTURES / "expected.npz")[name],
        dx.load_policy(unpacked(name, tmp_path), activation="relu" if "dueling" in name else None),
    )
    assert (
        np.abs(expected[0] - expected[1]).max() > 1e-2 * np.abs(expected).max()
    )  # It reads its input.
    dx.save_policy(policy, tmp_path / "ours")
    for q_fn in (policy, dx.load_policy(tmp_path / "ours")):
        assert_allclose(
            jax.vmap(q_fn)(fixture_states()), expected, atol=1e-4 * np.abs(expected).max()
        )


@pytest.mark.parametrize(
    ("shapes", "advantage", "value"),
    [
        ({"a": (8, 4), "b": (8, 4), "c": (3, 8), "d": (1, 8)}, "a c", "b d"),
        (
            {"fc_val": (8, 4), "fc_adv": (8, 4), "out_adv": (3, 8), "out_val": (1, 8)},
            "fc_adv out_adv",
            "fc_val out_val",
        ),
        ({"fc1": (8, 4), "fc2": (8, 8), "v": (1, 8), "a": (3, 8)}, "fc1 fc2 a", "fc1 fc2 v"),
        (
            {"body": (8, 4), "V0": (8, 8), "V2": (1, 8), "Q0": (8, 8), "Q2": (3, 8)},
            "body Q0 Q2",
            "body V0 V2",
        ),
        ({"p": (5, 4), "q": (1, 5), "r": (8, 4), "s": (3, 8)}, "r s", "p q"),
        (
            {"fc1": (8, 4), "fc_value": (8, 8), "fc_adv": (8, 8), "V": (1, 8), "A": (3, 8)},
            "fc1 fc_adv A",
            "fc1 fc_value V",
        ),
    ],
)
def test_dueling_streams_are_found_whatever_their_names(shapes, advantage, value, tmp_path):
    tensors, x = layers(**shapes), np.float32([0.3, -1, 2, 0.5])
    a, v = (through(tensors, names.split(), x) for names in (advantage, value))
    checkpoint = {
        "step": 5,
        "model": tensors,
        "target_model": {k: 0 * t for k, t in tensors.items()},
    }
    assert_allclose(
        dx.load_policy(torch_save(checkpoint, tmp_path / "f"), activation="relu")(x),
        v + a - a.mean(),
        rtol=1e-4,
    )


def test_an_unrecorded_number_of_quantiles_is_asked_for(tmp_path):
    tensors, x = layers(a=(8, 4), b=(10, 8)), np.ones(4, np.float32)
    with pytest.raises(dx.DialacError, match="quantiles=5"):
        dx.load_policy(torch_save(tensors, tmp_path / "f"), "CartPole", activation="relu")
    policy = dx.load_policy(tmp_path / "f", "CartPole", quantiles=5, activation="relu")
    assert_allclose(policy(x), through(tensors, "ab", x).reshape(2, 5).mean(1), rtol=1e-4)
    assert policy.bounds[1][0] == np.float32(4.8)


def test_an_import_records_what_it_assumed(tmp_path):
    dueling = dx.load_policy(unpacked("dueling-shared", tmp_path), activation="relu")
    for assumed in (
        "usual frames",
        "A white pixel",
        "strides are taken to be 4, 2, 1",
        "value.0 for V",
    ):
        assert assumed in " ".join(provenance(dueling.history))
    path = unpacked("tianshou-dqn", tmp_path)
    assert "scale_obs" in " ".join(provenance(dx.load_policy(path).history))
    assert [dx.load_policy(path, input_scale=scale).architecture.gain for scale in (None, 1)] == [
        255,
        1,
    ]


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (layers(**{"0": (4, 1, 8, 8), "7": (3, 1600)}), "SA_DQN.*name the game"),
        (layers(conv=(4, 1, 8, 8), fc=(3, 1600)), "1 channels.*torch.onnx.export"),
        (layers(conv=(4, 4, 8, 8), fc=(3, 1764)), "no padding"),
        (layers(conv=(4, 4, 7, 7), fc=(3, 576)), "stride"),
        (layers(a=(8, 4), norm=(8,), b=(3, 8)), "norm.weight"),
        (layers(a=(16, 4), v=(1, 8), b=(3, 8)), "neither a plain nor a dueling"),
        ({"one": layers(a=(3, 4)), "two": layers(a=(3, 4))}, "one network"),
        ({"a.weight": np.full((2, 4), np.nan)}, "not finite"),
    ],
)
def test_networks_that_we_cannot_match_are_refused_with_the_cause(tensors, message, tmp_path):
    with pytest.raises(dx.DialacError, match=message):
        dx.load_policy(torch_save(tensors, tmp_path / "f"))


def test_a_bare_state_dicts_activation_is_asked_for(tmp_path, capsys):
    tensors, x = layers(a=(8, 4), b=(2, 8)), np.float32([0.3, -1, 2, 0.5])
    path, hidden = torch_save(tensors, tmp_path / "f"), through(tensors, "a", x)
    assert main(["info", str(path)]) == main(["run", "--game=CartPole", f"--policy={path}"]) == 2
    assert capsys.readouterr().err.count("--activation") == 2
    for name, activated in (
        ("Tanh", np.tanh(hidden)),
        ("gelu", hidden * scipy.special.ndtr(hidden)),
    ):
        expected = through(tensors, "b", activated)
        assert_allclose(dx.load_policy(path, activation=name)(x), expected, rtol=1e-4)
    assert main(["info", str(path), "--activation=tanh"]) == 0
    assert "activation tanh" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("content", "path"),
    [
        (
            layers(
                **{"critic.0": (8, 4), "critic.2": (1, 8), "actor.0": (8, 4), "actor.2": (3, 8)}
            ),
            "actor.0 actor.2",
        ),
        (layers(body=(8, 4), pi=(3, 8), v=(1, 8)), "body pi"),
        (layers(body=(8, 4), action_head=(3, 8), value_head=(1, 8)), "body action_head"),
        ({"critic": layers(c=(1, 4)), "actor": layers(a=(8, 4), b=(3, 8))}, "a b"),
    ],
)
def test_an_actor_and_a_critic_are_read_as_the_actors_logits(tmp_path, content, path):
    policy, x = dx.load_policy(torch_save(content, tmp_path / "f"), activation="relu"), np.ones(4)
    assert_allclose(policy(x), through(content.get("actor", content), path.split(), x), rtol=1e-4)
    assert policy.outputs == "logits"
    with pytest.raises(dx.DialacError, match="is an actor"):
        dx.train("CartPole", tmp_path / "more", start=cartpole_policy().replace(outputs="logits"))


def test_inputs_can_be_rescaled_and_a_weak_import_is_told_so(tmp_path, capsys):
    tensors, x = layers(a=(3, 2)), np.float32([-0.3, 0.035])  # MountainCar's middle, and 3/4.
    path = torch_save(tensors, tmp_path / "f")
    for options, scaled in (
        ({"input_range": (0, 1)}, [0.5, 0.75]),
        ({"input_range": (-1, 1)}, [0, 0.5]),
        ({"input_mean": [0.7, 0], "input_deviation": 0.5}, [-2, 0.07]),
    ):
        policy = dx.load_policy(path, "MountainCar", **options)
        assert_allclose(policy(x), through(tensors, "a", np.float32(scaled)), rtol=1e-4)
    for options, message in (
        ({"input_range": (0, 1)}, "name the game"),
        ({"input_mean": [1] * 3}, "3 entries"),
    ):
        with pytest.raises(dx.DialacError, match=message):
            dx.load_policy(path, **options)
    assert main(["import", str(path), "--game=MountainCar", f"--out={tmp_path / 'out'}"]) == 0
    assert "inputs were rescaled in training" in capsys.readouterr().out


def test_tianshous_policy_alone_is_still_tianshous(tmp_path):
    tensors = layers(**{"model.net.0.0": (4, 4, 8, 8), "model.net.1": (6, 1600)})
    assert dx.load_policy(torch_save(tensors, tmp_path / "f")).architecture.gain == 255


def test_all_18_actions_play_and_ram_is_refused(tmp_path):
    path = torch_save(layers(conv=(4, 4, 8, 8), fc=(18, 1600)), tmp_path / "f")
    policy = dx.load_policy(path, "Pong", activation="relu")
    trace = dx.rollout(policy, episodes=1, max_steps=40, epsilon=1, measure=None)
    assert trace.actions.max() > 5
    with pytest.raises(dx.DialacError, match="RAM"):
        dx.load_policy(torch_save(layers(a=(18, 128)), path), "Seaquest")


def repacked(path, member, content):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()} | {member: content}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return path


@pytest.mark.parametrize("name", ["sb3-dqn", "cleanrl-c51"])
def test_compiled_names_and_numpy_scalars_change_nothing(tmp_path, name):
    plain, content = dx.load_policy(path := unpacked(name, tmp_path)), open_container(path).content
    tensors = {f"_orig_mod.{key}": x for key, x in content.get("model_weights", content).items()}
    if name == "sb3-dqn":
        repacked(path, "policy.pth", torch_save(tensors, tmp_path / "inner").read_bytes())
    else:
        torch_save(content | {"model_weights": tensors, "best": np.float64(3)}, path)
    assert dx.load_policy(path).digest() == plain.digest()


def test_what_we_cannot_read_rightly_is_refused(tmp_path):
    big_endian = repacked(torch_save(layers(a=(2, 4)), tmp_path / "f"), "archive/byteorder", "big")
    with pytest.raises(dx.DialacError, match="big-endian"):
        dx.load_policy(big_endian)
    data = open_container(path := unpacked("sb3-dqn", tmp_path)).settings
    data["policy_kwargs"]["activation_fn"] = "<class 'mine.Tanh'>"
    with pytest.raises(dx.DialacError, match=r"mine.Tanh.*torch.onnx.export"):
        dx.load_policy(repacked(path, "data", json.dumps(data)))


@pytest.mark.parametrize(
    ("start", "member", "expected"),
    [
        (b"\x89HDF\r\n\x1a\n", None, "Keras.*model.export"),
        (None, "model.weights.h5", "Keras.*model.export"),
        (None, "model/constants.pkl", "TorchScript.*torch.jit.load"),
        (pickle.dumps({"params": {}}), None, "Flax.*jax2onnx"),
        (b"\x1c\0\0\0TFL3", None, "Lite.*tf2onnx"),
        (b"version https://git-lfs.github.com/spec/v1", None, "git lfs pull"),
        (None, "_CHECKPOINT_METADATA", "Orbax.*jax2onnx"),
    ],
)
def test_other_formats_are_named_with_the_way_in(tmp_path, start, member, expected):
    path = tmp_path / "f"
    if start:
        path.write_bytes(start)
    elif member.startswith("_"):
        (path / member).mkdir(parents=True)
    else:
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr(member, "")
    with pytest.raises(dx.DialacError, match=expected):
        dx.load_policy(path)


def test_our_own_file_is_read_when_its_headers_length_spells_a_zips_start(tmp_path):
    def start(padding):
        history = json.dumps([{"event": "import", "notes": "x" * padding}])
        dx.save_policy(cartpole_policy().replace(history_json=history), tmp_path / "f")
        return (tmp_path / "f").read_bytes()[:8]

    assert start(19_280 - int.from_bytes(start(0), "little")).startswith(b"PK")
    assert dx.load_policy(tmp_path / "f").digest() == cartpole_policy().digest()


def test_loading_runs_no_code(tmp_path):
    class WritesAFile:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    with pytest.raises(dx.DialacError, match="pickles a Python object"):
        dx.load_policy(torch_save({"a.weight": WritesAFile()}, tmp_path / "f"))
    beside = {"model": layers(a=(2, 4)), "args": WritesAFile()}
    assert dx.load_policy(torch_save(beside, tmp_path / "f")).actions == 2
    for content in (WritesAFile(), {"online_params": WritesAFile()}, np.array([WritesAFile()])):
        (tmp_path / "pickle").write_bytes(pickle.dumps(content))
        for source, options in (("pickle", {}), ("f", {"vecnormalize": tmp_path / "pickle"})):
            with pytest.raises(dx.DialacError):
                dx.load_policy(tmp_path / source, **options)
    assert not (tmp_path / "ran").exists()


def test_oversized_tensors_and_archives_are_refused_before_they_are_read(tmp_path, monkeypatch):
    with pytest.raises(dx.DialacError, match="the limit is"):
        dx.load_policy(torch_save(layers(a=(2, 4)), tmp_path / "f", claimed_shape=(10**6, 10**6)))
    (tmp_path / "memo").write_bytes(b"\x80\x02}r\xff\xff\xff\x7f.")  # Its index would take 32 GB.
    with pytest.raises(dx.DialacError, match="more objects than it holds"):
        dx.load_policy(tmp_path / "memo")
    monkeypatch.setattr("dialac_jax.policy.foreign.limits.MAX_BYTES", 10_000)
    with zipfile.ZipFile(tmp_path / "z", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("policy.pth", bytes(100_000))
    with pytest.raises(dx.DialacError, match="unpacked archive"):
        dx.load_policy(tmp_path / "z")


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("damaged")
    dx.save_policy(cartpole_policy(), folder / "ours")
    names = ["sb3-dqn", "cleanrl-c51", "cleanrl-flax-dqn", "dueling-streams-legacy"]
    return folder / "f", [(folder / "ours").read_bytes()] + [
        unpacked(name, folder).read_bytes() for name in names
    ]


@settings(max_examples=150)
@example(which=1, share=0.999, junk=None)  # An archive within the archive is still whole.
@given(st.integers(0, 4), st.floats(0, 0.999), st.none() | st.binary(min_size=1, max_size=4))
def test_damaged_files_end_in_one_clear_line(originals, which, share, junk):
    path, content = originals[0], originals[1][which]
    cut = int(share * (min(len(content), 1500) if junk else len(content)))
    path.write_bytes(content[:cut] + junk + content[cut + len(junk) :] if junk else content[:cut])
    try:
        policy = dx.load_policy(path)
    except dx.DialacError as error:
        assert str(path) in str(error)
        assert "\n" not in str(error)
    else:  # Some bytes carry no meaning, and no format here can tell a changed weight.
        assert junk
        assert policy.actions in (2, 6)


@pytest.mark.parametrize(
    ("name", "game", "expected", "tolerance"),
    [
        ("sb3/dqn-CartPole-v1.zip", "CartPole", 500, 0.1),
        ("sb3/dqn-Acrobot-v1.zip", "Acrobot", -76, 0.1),
        ("sb3/qrdqn-Acrobot-v1.zip", "Acrobot", -70, 0.1),
        ("tianshou/dqn-CartPole-v1.pth", "CartPole-v1", 333, 0.2),
    ],
)
def test_published_agents_reach_their_scores(name, game, expected, tolerance):
    trace = dx.rollout(dx.load_policy(reference(name), game), episodes=32, epsilon=0, measure=None)
    assert_allclose(trace.scores.mean(), expected, rtol=tolerance)


def test_other_published_files_load_or_are_refused():
    assert dx.probe(
        dx.load_policy(reference("cleanrl/dqn.cleanrl_model")), np.ones(72)
    ).q.shape == (4,)
    for name, message in (
        ("tianshou/fqf-CartPole-v1.pth", "FQF"),
        ("bankheist/rgb-padded.pth", "12 channels"),
    ):
        with pytest.raises(dx.DialacError, match=message):
            dx.load_policy(reference(name))


@pytest.mark.parametrize(
    ("name", "game", "options", "score"),
    [
        (
            "lander-actor-critic/PPO_LunarLander-v2_0_0.pth",
            "LunarLander",
            {"activation": "tanh"},
            220,
        ),
        (
            "mountaincar-minmax/final_weights_1000.pth",
            "MountainCar",
            {"activation": "relu", "input_range": (0, 1)},
            -135,
        ),
        ("acrobot-sb3-ppo/Acrobot-v1.zip", "Acrobot", {"vecnormalize": "vecnormalize.pkl"}, -68),
    ],
)
def test_wild_agents_match_their_references_and_reach_their_scores(
    monkeypatch, name, game, options, score
):
    monkeypatch.chdir(reference(f"wild/{name}").parent)
    policy, expected = (
        dx.load_policy(reference(f"wild/{name}"), game, **options),
        np.load("reference.npz"),
    )
    # The reference holds observations as the network receives them.
    assert_allclose(
        jax.vmap(policy.replace(scaling=None))(expected["obs"]), expected["q"], atol=1e-4
    )
    assert_allclose(dx.rollout(policy, epsilon=0, measure=None).scores.mean(), score, rtol=0.2)


def test_the_other_wild_agents_are_refused_with_a_way_in_and_the_flax_one_plays_as_an_agent():
    with pytest.raises(dx.DialacError, match=r"BatchNorm.*torch.onnx.export.*TrainingMode"):
        dx.load_policy(reference("wild/pong-batchnorm/pong-cnn-900.pkl"))
    with pytest.raises(dx.DialacError, match=r"Flax.*dx.Agent"):
        dx.load_policy(path := reference("wild/minatar-flax/ppo.pkl"))

    def apply(params, obs):
        x = obs.ravel()
        for i in range(3):
            x = (jax.nn.relu(x) if i else x) @ params[f"Dense_{i}"]["kernel"] + params[
                f"Dense_{i}"
            ]["bias"]
        return x

    agent = dx.Agent(apply, open_container(path).content["network"]["params"], outputs="logits")
    expected = np.load(path.with_name("reference.npz"))
    assert_allclose(jax.vmap(agent)(expected["obs"]), expected["q"], atol=1e-4)
    trace = dx.rollout(agent, gymnax.make("Breakout-MinAtar"), epsilon=0, measure=None)
    assert_allclose(trace.scores.mean(), 24, rtol=0.2)
