"""What a stored result's key depends on."""

import pickle
import shutil
import sys
import types

import gymnasium
import numpy as np
import onnx
import pytest
from flax import traverse_util

import dialac_jax as dx
from dialac_jax import perceptual, sources
from dialac_jax.detection import DETECTORS
from dialac_jax.envs.resolve import as_env
from dialac_jax.play.subject import subject_of
from dialac_jax.provenance import digest, provenance_of
from dialac_jax.results.workdir import Workdir
from dialac_jax.stages import pipeline, train
from dialac_jax.stages.conditions import condition
from dialac_jax.stages.config import default_config, load_config, resolve
from dialac_jax.stages.diagnose import plan_trials
from dialac_jax.stages.evaluate.plan import plan_evaluation
from dialac_jax.sweep.plan import plan_sweep
from dialac_jax.training.run import check_run
from tests.policy.test_onnx import balancing, node
from tests.support import cartpole_policy, lpips_weights, quick_config, tiny_policy, torch_save

# Each of these is applied anew by every command, to traces that do not depend on it.
HARMLESS = {"diagnose.tolerance", "audit.minimum_score"}
# A trial starts at a random step, and stops at its deadline.
UNUSED_BY_TRIALS = ("start_step", "max_steps")

CHANGES = {
    "evaluate.game_max_steps": 9,
    "network.convolutions": ((8, 4, 4),),
    "network.shared": (8,),
    "network.stream": (8,),
    "network.value_stream": (8,),
    "network.support": (0.0, 1.0),
    "network.head": "plain",
    "network.activation": "tanh",
    "network.stream_activation": "tanh",
    "preprocessing.grey": "luma",
    "preprocessing.interpolation": "bilinear",
    "preprocessing.action_subset": (0, 1),
    "preprocessing.crop": (0, 160, 0, 160),
    "preprocessing.size": (64, 64),
    "train.rewards": "raw",
    "train.optimizer": "adam",
    "train.robust_solver": "pgd",
    "train.robust_labels": "target",
    "audit.epsilons": (0.1,),
    "audit.minimum_score": -1.0,
    "robustness.epsilons": (0.1,),
}
# The same, by the last part of a condition's setting.
CHANGES |= {"modes": (), "aim": "worst", "kind": "median", "norm": "l2", "objective": "loss"}
CHANGES |= {"max_steps": 100, "share": 0.5, "size": 5, "threat": "largest_gap"}


class VecNormalize:
    def __getstate__(self):
        moments = types.SimpleNamespace(mean=np.ones(2), var=np.ones(2))
        return {"norm_obs": True, "obs_rms": moments, "epsilon": 0, "clip_obs": 10}


def another(name, value):
    if name.startswith("preprocessing."):
        value = getattr(dx.Preprocessing(), name.split(".")[1])
    if name in CHANGES or ("conditions." in name and name.split(".")[-1] in CHANGES):
        return CHANGES.get(name, CHANGES.get(name.split(".")[-1]))
    if isinstance(value, bool):
        return not value
    return value + 1 if isinstance(value, int) else 0.9 * value if value else 0.03


def trace_keys(experiment, subject):
    agenda = plan_evaluation(experiment, subject, None)
    orders = [*agenda.games, *agenda.others, *plan_trials(experiment, subject)]
    return {order.trace: digest(provenance_of(order.recipe, order.episodes)) for order in orders}


@pytest.fixture(scope="module")
def pong():
    return subject_of(tiny_policy(), as_env("Pong"), {})


@pytest.fixture(scope="module")
def lpips_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lpips")
    for name, weights in zip(
        (perceptual.BACKBONE_FILE, perceptual.WEIGHTS_FILE), lpips_weights(), strict=True
    ):
        torch_save(weights, folder / name)
    return folder


@pytest.mark.slow
def test_every_setting_changes_some_key_or_is_harmless(tmp_path, pong, lpips_folder):
    config, workdir = default_config(), Workdir(tmp_path / "run")
    config.audit.enabled = config.robustness.enabled = True
    config.robustness.epsilons = (0.01,)
    dx.save_policy(tiny_policy(), start := tmp_path / "start")
    rng = np.random.default_rng(0)
    shapes = {"0": (4, 4, 8, 8), "2": (4, 4, 4, 4), "4": (4, 4, 3, 3), "7": (12, 196)}
    layers = {f"{i}.weight": rng.normal(size=shape) for i, shape in shapes.items()}
    layers |= {f"{i}.bias": np.zeros(shape[0]) for i, shape in shapes.items()}
    foreign = {"policy": str(torch_save(layers, tmp_path / "foreign")), "imported.quantiles": 2}
    foreign |= {"imported.activation": "relu"}
    vector = {
        "game": "MountainCar",
        "policy": str(torch_save({"a.weight": np.eye(3, 2)}, tmp_path / "v")),
    }
    (tmp_path / "statistics").write_bytes(pickle.dumps(VecNormalize()))
    two = balancing(tmp_path / "two", node("Neg", ["y"], ["z"]), outputs=("y", "z"))

    def work(overrides):
        """The keys of the training and of the traces, with the agent held as it is."""
        experiment = resolve(config, overrides)
        origin, preprocessing, env = train._start(experiment, pong.env)
        recipe = check_run(
            env, workdir.path, experiment.train, origin, experiment.seed, preprocessing
        )
        return recipe, trace_keys(experiment, pong)

    def agent(overrides):
        """What the keys hold of the agent and its environment. None is one yet to be trained."""
        experiment = resolve(config, {"game": "Seaquest"} | overrides)
        env = as_env(experiment.config["env"] or experiment.config["game"])
        subject = train.given_subject(experiment, env, workdir)
        return subject and pipeline._defended(subject, experiment).identity

    in_pong = foreign | {"game": "Pong"}
    of_the_agent = {
        "game": ({}, {"game": "Riverraid"}),
        "env": ({}, {"env": "Riverraid"}),
        "defence": ({}, {"defence": "bit_depth"}),
        "always_train": ({}, {"always_train": True}),
        "policy": ({"game": "BankHeist"}, {"policy": "BankHeist-robust"}),
        "imported.activation": (in_pong, {"imported.activation": "tanh"}),
        "imported.actor": (vector, {"imported.actor": True}),
        "imported.input_range": (vector, {"imported.input_range": (0, 1)}),
        "imported.input_mean": (vector, {"imported.input_mean": 1}),
        "imported.input_deviation": (vector, {"imported.input_deviation": 2}),
        "imported.vecnormalize": (vector, {"imported.vecnormalize": str(tmp_path / "statistics")}),
        "imported.output": (
            {"game": "CartPole", "policy": str(two), "imported.output": "y"},
            {"imported.output": "z"},
        ),
        "imported.input_scale": (in_pong, {"imported.input_scale": 255}),
        "imported.strides": (in_pong, {"imported.strides": (3, 1, 3)}),
        "imported.quantiles": (
            in_pong | {"game": "Breakout", "imported.quantiles": 3},
            {"game": "Pong", "imported.quantiles": 2},
        ),
        "imported.support": (in_pong, {"imported.quantiles": None, "imported.support": (0, 1, 2)}),
    }
    given = {"start_from": str(start), "evaluate.lpips_folder": str(lpips_folder)}
    usual, unchanged = work({}), set()
    for name, value in traverse_util.flatten_dict(resolve(config).config, sep=".").items():
        if name in of_the_agent:
            before, change = of_the_agent[name]
            is_same = agent(before) == agent(before | change)
        elif name.endswith(".function"):
            continue  # Another brings other settings, so it has the next test.
        else:
            is_same = work({name: given.get(name) or another(name, value)}) == usual
        unchanged |= {name} if is_same else set()
    trials = {
        f"monitor_conditions.{c}.{x}" for c in config.monitor_conditions for x in UNUSED_BY_TRIALS
    }
    assert unchanged == HARMLESS | trials


def test_a_key_follows_the_function_and_not_the_name_of_its_condition(pong):
    def key(name, function):
        config = quick_config(**{name: condition(function, ("offline",))})
        return trace_keys(resolve(config), pong)[f"{name}-offline"]

    assert key("a", "momentum") == key("b", "momentum") != key("a", "iterative_fgsm")


def changed(before, after):
    return {name for name in after if before.get(name) != after[name]}


ATTACK = """
import numpy as np, dialac_jax as dx
from dialac_jax.stages.conditions import Fitted, condition
from tests.policy.test_onnx import balancing, node
from tests.support import quick_config

def push():
    import helper
    offset = np.load({offset!r})
    return dx.shifts.shift(lambda key, obs: helper.scaled(obs) + offset)

def fitted():
    shift = push()
    return Fitted(lambda agent, states: shift)

def get_config():
    return quick_config(
        push=condition(push, "closed_loop"),
        fitted=condition(fitted, "closed_loop"),
        noise=condition("noise", "closed_loop", size=0.1),
    )
"""


@pytest.mark.parametrize(
    "edit", ["module", "module of that module", "data of that module", "closure"]
)
def test_an_edit_to_what_an_attack_uses_outdates_its_traces_and_its_job(
    tmp_path, monkeypatch, edit
):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "attack.py").write_text(ATTACK.format(offset=str(tmp_path / "offset.npy")))
    subject = subject_of(cartpole_policy(), as_env("CartPole"), {})

    data = str(tmp_path / "data.npy")

    def keys(edit=None):
        sign, factor = "-" * (edit == "module"), 2 + (edit == "module of that module")
        (tmp_path / "helper.py").write_text(f"import deep\ndef scaled(x): return {sign}deep.K * x")
        (tmp_path / "deep.py").write_text(f"import numpy\nK = {factor} + numpy.load({data!r})")
        np.save(data, np.float32(edit == "data of that module"))
        np.save(tmp_path / "offset.npy", np.float32([edit == "closure"] * 4))
        config = load_config(str(tmp_path / "attack.py"))
        found = trace_keys(resolve(config), subject) | {
            "job": plan_sweep(config).jobs[0].entry.inputs
        }
        del sys.modules["helper"], sys.modules["deep"]
        return found

    assert keys() == keys()
    assert changed(keys(), keys(edit)) == {"push-closed_loop", "fitted-closed_loop", "job"}


def test_other_lpips_weights_outdate_the_offline_traces_and_the_job(pong, lpips_folder, tmp_path):
    config = quick_config(blur=condition("blur"))
    config.evaluate.lpips_folder = str(folder := shutil.copytree(lpips_folder, tmp_path / "lpips"))

    def keys():
        return trace_keys(resolve(config), pong) | {"job": plan_sweep(config).jobs[0].entry.inputs}

    before = keys()
    torch_save({k: 2 * x for k, x in lpips_weights()[1].items()}, folder / perceptual.WEIGHTS_FILE)
    assert changed(before, keys()) == {"blur-offline", "job"}


def test_a_jobs_key_follows_the_weights_that_lie_beside_an_onnx_model(tmp_path):
    def key(sign):
        model = onnx.load(balancing(tmp_path / "model.onnx"))
        weights = sign * onnx.numpy_helper.to_array(model.graph.initializer[0])
        model.graph.initializer[0].raw_data = weights.tobytes()
        (tmp_path / "w.bin").unlink(missing_ok=True)
        outside = {"save_as_external_data": True, "location": "w.bin", "size_threshold": 0}
        onnx.save(model, tmp_path / "model.onnx", **outside)
        (job,) = plan_sweep(quick_config(), {"policy": str(tmp_path / "model.onnx")}).jobs
        return job.entry.inputs

    assert key(1) == key(1) != key(-1)


def test_a_key_follows_what_a_gymnasium_factory_closes_over():
    def identity(prize):
        def make():
            env = gymnasium.make("CartPole-v1")
            env.unwrapped.prize = prize  # No sample of its play could show this.
            return env

        return as_env(make).identity()

    assert identity(1) == identity(1) != identity(100)


def test_a_new_detector_outdates_the_trials(pong, monkeypatch):
    experiment = resolve(load_config("smoke"))
    before = trace_keys(experiment, pong)
    monkeypatch.setitem(DETECTORS, "mine", DETECTORS["entropy"])
    assert changed(before, trace_keys(experiment, pong)) == {"monitor-clean", "monitor-noise"}


@pytest.mark.parametrize(
    ("edited", "outdates"),
    [
        ("attacks/penalty.py", True),
        ("envs/atari.py", True),
        ("geometry/quantities.py", True),
        ("report/page.py", False),
        ("analysis/harm.py", False),
    ],
)
def test_an_edit_to_our_source_outdates_the_traces_that_ran_it(tmp_path, pong, edited, outdates):
    copy = shutil.copytree(
        sources.PACKAGE,
        tmp_path / "copy",
        ignore=shutil.ignore_patterns("*.safetensors", "__pycache__"),
    )
    (copy / edited).write_text((copy / edited).read_text() + "\nEDITED = True\n")
    recipe = plan_evaluation(resolve(quick_config()), pong, None).games[0].recipe
    as_edited = sources.package_digest(type(recipe).__module__, copy)
    assert (as_edited != provenance_of(recipe).recipe["code"]) == outdates
