"""Each library's agents: their outputs beside their framework's, and the frames that they see."""

import dataclasses
import pickle

import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose

import dialac_jax as dx
from dialac_jax.envs.resolve import find_game
from dialac_jax.play.subject import subject_of
from dialac_jax.results.settings import AuditSettings
from dialac_jax.stages.evaluate.audit import facts_of
from tests.support import KEY, extracted, fixture_states, unpacked

STATES, ACTIONS, ATOMS = fixture_states(), 6, 5
SUPPORT = np.linspace(-10, 10, ATOMS, dtype=np.float32)


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    return extracted("families", tmp_path_factory)


def check(policy, states, expected, tmp_path):
    assert np.abs(expected[0] - expected[1]).max() > 1e-3 * np.abs(expected).max()
    dx.save_policy(policy, tmp_path / "saved")
    saved = dx.load_policy(tmp_path / "saved")
    assert (saved.digest(), saved.outputs) == (policy.digest(), policy.outputs)
    assert_allclose(jax.vmap(saved)(states), expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("name", "states", "outputs", "options"),
    [
        ("sa-dqn-dueling", STATES[:, :1], "q", {"game": "Pong"}),
        ("sa-dqn-plain", STATES[:, :1], "q", {"game": "Pong"}),
        ("radial", STATES[:, :1, :80, :80], "q", {"game": "Pong"}),
        ("rainbow", STATES, "q", {"activation": "relu", "support": (-10, 10, ATOMS)}),
        ("cleanrl-ppo", STATES, "logits", {}),
        ("sb3-ppo", STATES, "logits", {}),
        ("sb3-a2c", np.float32(STATES[:, 0, 0, :6] / 255), "logits", {}),
        ("sb3-float-frames", STATES, "q", {}),
    ],
)
def test_outputs_match_pytorchs(families, tmp_path, name, states, outputs, options):
    policy = dx.load_policy(families / name, **options)
    assert policy.outputs == outputs
    check(policy, states, np.load(families / "outputs.npz")[name], tmp_path)


def convolutions(x, padding, after=lambda x: x):
    for features, size, stride in ((4, 8, 4), (6, 4, 2), (6, 3, 1)):
        x = nn.relu(after(nn.Conv(features, (size, size), stride, padding)(x)))
    return x.ravel()


class NoisyNetwork(nn.Module):
    features: int

    @nn.compact
    def __call__(self, x):
        shapes = {"kernel": (len(x), self.features), "bias": (self.features,)}
        names = [
            (f"{name}_{part}", shape) for name, shape in shapes.items() for part in ("mu", "sigma")
        ]
        kernel, _, bias, _ = (
            self.param(name, nn.initializers.normal(0.1), shape) for name, shape in names
        )
        return x @ kernel + bias


class Dopamine(nn.Module):
    head: str

    @nn.compact
    def __call__(self, obs):
        dense = NoisyNetwork if self.head == "full" else nn.Dense
        x = nn.relu(dense(16)(convolutions(obs.transpose(1, 2, 0) / 255, "SAME")))
        if self.head == "dqn":
            return dense(ACTIONS)(x)
        out = dense(ACTIONS * ATOMS)(x).reshape(ACTIONS, ATOMS)
        if self.head == "full":
            out = dense(ATOMS)(x)[None] + out - out.mean(0, keepdims=True)
        return out.mean(1) if self.head == "quantile" else nn.softmax(out) @ SUPPORT


class CNN(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = convolutions(x, "VALID", lambda x: nn.LayerNorm()(x))
        return nn.relu(nn.LayerNorm()(nn.Dense(16)(x)))


class PQN(nn.Module):
    @nn.compact
    def __call__(self, obs):
        x = obs.transpose(1, 2, 0) / 255
        nn.BatchNorm(use_running_average=True)(x)  # It makes this one, and does not use it.
        return nn.Dense(ACTIONS)(CNN()(x))


def initialised(network):
    """Its variables, with no weight left at 0 or 1, and its outputs."""
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(network.init, KEY, STATES[0])
    variables = jax.tree.map(
        lambda x: jnp.asarray(np.float32(rng.normal(0.01, 0.1, x.shape))), shapes
    )
    return variables, jax.jit(jax.vmap(network.apply, (None, 0)))(variables, STATES)


def write_dopamine(path, head="dqn", form=dict, protocol=4):
    variables, outputs = initialised(Dopamine(head))
    bundle = {
        "online_params": form(variables),
        "target_params": jax.tree.map(np.zeros_like, variables),
    }
    bundle |= {"optimizer_state": optax.adam(1).init(variables), "training_steps": np.int64(5)}
    path.write_bytes(pickle.dumps(bundle, protocol))
    return outputs


def write_pqn(path):
    variables, outputs = initialised(PQN())
    safetensors.numpy.save_file(
        flax.traverse_util.flatten_dict(jax.device_get(variables["params"]), sep=","), path
    )
    return outputs


@pytest.mark.parametrize(
    ("head", "options", "form", "protocol"),
    [
        ("dqn", {}, dict, 4),
        ("c51", {"support": (-10, 10, ATOMS)}, flax.core.freeze, 3),
        ("quantile", {"quantiles": ATOMS}, jax.device_get, 5),
        ("full", {"support": (-10, 10, ATOMS)}, dict, 2),
    ],
)
def test_dopamines_q_values_match_flaxs(tmp_path, head, options, form, protocol):
    expected = write_dopamine(path := tmp_path / "ckpt.199", head, form, protocol)
    check(dx.load_policy(path, "Pong", **options), STATES, expected, tmp_path)
    if options:
        with pytest.raises(dx.DialacError, match="Give support"):
            dx.load_policy(path)


def test_pqns_q_values_match_flaxs_and_its_config_is_heeded(tmp_path):
    expected = write_pqn(path := tmp_path / "pqn_Pong-v5_seed0.safetensors")
    check(dx.load_policy(path), STATES, expected, tmp_path)
    (config := tmp_path / "pqn_Pong-v5_seed0_config.yaml").write_text("ENV_NAME: Pong-v5")
    assert dx.rollout(dx.load_policy(path), episodes=1, max_steps=2, measure=None).steps == 2
    config.write_text("alg: {NORM_INPUT: true}")
    with pytest.raises(dx.DialacError, match="statistics are not saved"):
        dx.load_policy(path)


@pytest.fixture(scope="module")
def frames_of(families, tmp_path_factory):
    folder = tmp_path_factory.mktemp("frames")
    write_dopamine(folder / "Dopamine")
    write_pqn(folder / "PQN")
    paths = {name: folder / name for name in ("Dopamine", "PQN")} | {
        "Stable-Baselines3": families / "sb3-ppo",
        "CleanRL": families / "cleanrl-ppo",
        "RADIAL": families / "radial",
        "Tianshou": unpacked("tianshou-dqn", folder),
    }
    found = {name: dx.load_policy(path).preprocessing for name, path in paths.items()}
    # Only the game says how SA_DQN crops it.
    pong = dx.load_policy(families / "sa-dqn-plain", "Pong").preprocessing
    assert (pong.crop, pong.action_subset) == ((31, 199, -4, 164), (0, 1, 2, 3))
    return found | {
        "SA_DQN": dataclasses.replace(pong, crop=(21, 189, -4, 164), action_subset=None)
    }


def replayed(preprocessing, actions):
    """From BankHeist's very first frame, with no luck."""
    plain = dataclasses.replace(preprocessing, noop_max=1, fire_reset=False, sticky_probability=0)
    with find_game("BankHeist").preprocessed(plain).open([0], 999) as pool:
        return [pool.first_obs[0], *(pool.step(np.array([action])).obs[0] for action in actions)]


@pytest.mark.parametrize(
    "name", ["Stable-Baselines3", "CleanRL", "SA_DQN", "RADIAL", "Dopamine", "PQN"]
)
def test_frames_are_those_of_opencv_on_ale_py(families, frames_of, name):
    reference = np.load(families / "frames.npz")
    stacks, expected = replayed(frames_of[name], reference["actions"]), reference[name]
    assert np.ptp(expected, axis=0).any()
    # OpenCV rounds a tie its own way, which shows in a pixel here and there.
    gaps = np.abs(np.float32([stack[-1] for stack in stacks[-8:]]) - expected)
    assert gaps.max() <= (1e-6 if name == "RADIAL" else 1)
    assert np.mean(gaps > 1e-6) < 0.01
    assert np.array_equal(stacks[-1][:-1], stacks[-2][1:])
    starts_black = not stacks[0][0].any()
    assert starts_black == (name in ("Stable-Baselines3", "Dopamine"))


def test_radials_resizing_is_bilinear_for_any_crop(families, frames_of):
    reference = np.load(families / "frames.npz")
    taller = dataclasses.replace(frames_of["RADIAL"], crop=(8, 196, 0, 160))
    assert_allclose(replayed(taller, reference["actions"])[-1][0], reference["taller"], atol=1e-5)


def test_fire_sticky_actions_and_the_discount_are_as_trained(families, frames_of):
    assert {name for name, frames in frames_of.items() if not frames.fire_after_life} == {
        "Dopamine"
    }
    assert {name for name, frames in frames_of.items() if frames.sticky_probability} == {"Dopamine"}
    subject = subject_of(dx.load_policy(families / "sb3-float-frames"), find_game("Pong"), {})
    assert facts_of(subject, AuditSettings(), dx.TrainSettings()).units.discount == 0.9


def test_games_end_and_start_again_alike_whoever_repeats_the_actions():
    def outcomes(pooled_frames):
        game = find_game("Breakout").preprocessed(dx.Preprocessing(pooled_frames=pooled_frames))
        with game.open([0, 1], 150) as pool:
            return np.array([pool.step(np.array([1, 0]))[1:] for _ in range(320)])

    ours, envpools = outcomes(3), outcomes(2)
    assert envpools[:, 2].any() and envpools[:, 3].any()  # Some are over, and some out of time.
    np.testing.assert_array_equal(ours, envpools)


def test_an_attack_keeps_to_its_budget_in_the_pixels_that_the_network_sees(families):
    policy = dx.load_policy(families / "radial", "Pong")
    trace = dx.rollout(
        policy, episodes=1, max_steps=4, perturbation=dx.attacks.fgsm(), keep_obs=True
    )
    assert trace.obs[0].shape == (4, 1, 80, 80)
    assert_allclose(trace.effect.linf, 1 / 255, rtol=1e-3)
