import json
import pickle
import zipfile

import jax
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import dialac_jax as dx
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
        dx.load_policy(unpacked(name, tmp_path)),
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
        dx.load_policy(torch_save(checkpoint, tmp_path / "f"))(x), v + a - a.mean(), rtol=1e-4
    )


def test_an_unrecorded_number_of_quantiles_is_asked_for(tmp_path):
    tensors, x = layers(a=(8, 4), b=(10, 8)), np.ones(4, np.float32)
    with pytest.raises(dx.DialacError, match="quantiles=5"):
        dx.load_policy(torch_save(tensors, tmp_path / "f"), "CartPole")
    policy = dx.load_policy(tmp_path / "f", "CartPole", quantiles=5)
    assert_allclose(policy(x), through(tensors, "ab", x).reshape(2, 5).mean(1), rtol=1e-4)
    assert policy.bounds[1][0] == np.float32(4.8)


def test_an_import_records_the_preprocessing_that_it_cannot_match(tmp_path):
    assert "OpenCV" in " ".join(provenance(dx.load_policy(unpacked("sb3-dqn", tmp_path)).history))
    path = unpacked("tianshou-dqn", tmp_path)
    assert "scale_obs" in " ".join(provenance(dx.load_policy(path).history))
    assert [dx.load_policy(path, input_scale=scale).architecture.gain for scale in (None, 1)] == [
        255,
        1,
    ]


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (layers(**{"cnn.0": (4, 1, 8, 8), "advantage.0": (3, 1600)}), "SA_DQN"),
        (layers(**{"0": (4, 1, 8, 8), "7": (3, 1600)}), "SA_DQN"),
        (layers(**{"model.0": (4, 1, 8, 8), "model.7": (3, 1444)}), "RADIAL"),
        (layers(conv=(4, 4, 8, 8), fc=(3, 1764)), "no padding"),
        (layers(conv=(4, 4, 7, 7), fc=(3, 576)), "stride"),
        (layers(a=(8, 4), norm=(8,), b=(3, 8)), "norm.weight"),
        (layers(a=(16, 4), v=(1, 8), b=(3, 8)), "neither a plain nor a dueling"),
        ({"actor": layers(a=(3, 4)), "critic": layers(a=(3, 4))}, "one network"),
        ({"a.weight": np.full((2, 4), np.nan)}, "not finite"),
    ],
)
def test_networks_that_we_cannot_match_are_refused_with_the_cause(tensors, message, tmp_path):
    with pytest.raises(dx.DialacError, match=message):
        dx.load_policy(torch_save(tensors, tmp_path / "f"))


def test_dopamine_pqn_and_other_activations_are_refused_by_name(tmp_path):
    (tmp_path / "Dopamine").write_bytes(pickle.dumps({"online_params": {}}))
    safetensors.numpy.save_file({"CNN_0,Conv_0,kernel": np.zeros(1)}, tmp_path / "PQN")
    with zipfile.ZipFile(tmp_path / "Tanh", "w") as archive:
        archive.write(
            torch_save(layers(**{"q_net.q_net.0": (2, 4)}), tmp_path / "inner"), "policy.pth"
        )
        archive.writestr(
            "data", json.dumps({"policy_kwargs": {"activation_fn": "<class 'torch.nn.Tanh'>"}})
        )
    for name in ("Dopamine", "PQN", "Tanh"):
        with pytest.raises(dx.DialacError, match=f": .*{name}"):
            dx.load_policy(tmp_path / name)


def test_loading_runs_no_code(tmp_path):
    class WritesAFile:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    with pytest.raises(dx.DialacError, match="pickles a Python object"):
        dx.load_policy(torch_save({"a.weight": WritesAFile()}, tmp_path / "f"))
    assert not (tmp_path / "ran").exists()


def test_oversized_tensors_and_archives_are_refused_before_they_are_read(tmp_path, monkeypatch):
    with pytest.raises(dx.DialacError, match="the limit is"):
        dx.load_policy(torch_save(layers(a=(2, 4)), tmp_path / "f", claimed_shape=(10**6, 10**6)))
    monkeypatch.setattr("dialac_jax.policy.foreign.torch_file.MAX_BYTES", 10_000)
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
