import collections
import math
import warnings

import jax
import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from onnx import TensorProto, helper, numpy_helper

import dialac_jax as dx
from dialac_jax.cli.main import main
from dialac_jax.policy.foreign import onnx_file
from dialac_jax.policy.graph import INPUT, Node
from dialac_jax.policy.history import provenance
from dialac_jax.policy.operators import OPERATORS
from dialac_jax.stages.conditions import condition
from tests.support import extracted, quick_config

NETWORKS = ("impala", "rainbow", "norms", "pooling", "activations")
EXPORTS = [f"{name}-{way}" for name in NETWORKS for way in ("dynamo", "script", "opset12")]
EXPORTS += ["keras-tensorflow", "keras-torch"]
MIX = np.float32([1, -2, 3, -0.5])
node = helper.make_node


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    return extracted("onnx", tmp_path_factory)


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_has_onnxruntimes_values_and_its_frameworks_gradient(exports, name, tmp_path):
    expected = np.load(exports / f"{name}.npz")
    policy = dx.load_policy(exports / f"{name}.onnx", input_scale=1)
    dx.save_policy(policy, tmp_path / "saved")
    saved = dx.load_policy(tmp_path / "saved")
    assert (saved.architecture, saved.digest()) == (policy.architecture, policy.digest())

    def both(policy, obs):
        values, pull_back = jax.vjp(policy, obs)
        return values, pull_back(MIX)[0]

    values, gradient = jax.jit(both)(saved, expected["obs"])
    assert_allclose(values, expected["values"], atol=1e-4)
    assert_allclose(gradient, expected["gradient"], atol=1e-4 * np.abs(expected["gradient"]).max())


def node_cases():
    """Those that the `onnx` package ships for one operator, on floats, integers or truth values."""
    with warnings.catch_warnings(action="ignore"):
        from onnx.backend.test.case.node import collect_testcases

        cases = collect_testcases(None)
    for case in cases:
        nodes, (inputs, outputs) = case.model.graph.node, case.data_sets[0]
        arrays = [
            numpy_helper.to_array(x) if isinstance(x, TensorProto) else x for x in inputs + outputs
        ]
        is_plain = all(
            getattr(x, "dtype", None) in ("float32", "float64", "int32", "int64", "bool")
            for x in arrays
        )
        if (
            len(nodes) == 1
            and nodes[0].op_type in OPERATORS
            and is_plain
            and all(map(np.size, arrays))
        ):
            yield case, arrays[: len(inputs)], arrays[len(inputs) :]


def run_case(model, inputs, output):
    """The first input stands for the observation, and the others are the model's constants."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for declared, array in list(zip(model.graph.input, inputs, strict=True))[1:]:
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), declared.name))
    obs = np.asarray(inputs[0], jax.dtypes.canonicalize_dtype(inputs[0].dtype))
    first = [Node("Identity", (INPUT,), (onnx_file.model_input(model),))]
    example = jax.ShapeDtypeStruct(obs.shape, obs.dtype)
    graph, weights, result = onnx_file.read_graph(model, output, example, first)
    return jax.jit(graph.__call__)(weights, obs).reshape(result.shape)


@pytest.mark.slow
def test_each_operator_passes_the_node_tests_of_the_onnx_package():
    passed, refusals = collections.Counter(), set()
    for case, inputs, outputs in node_cases():
        (only,) = case.model.graph.node
        # These three give constants, which no policy ends in.
        if only.op_type in ("Shape", "Size", "ConstantOfShape"):
            attributes = {each.name: onnx_file._attribute(each) for each in only.attribute}
            found = [OPERATORS[only.op_type](*inputs, **attributes)]
        else:
            try:
                names = only.output if only.op_type == "Split" else only.output[:1]
                found = [run_case(case.model, inputs, name) for name in names]
            except dx.DialacError as error:
                refusals.add(str(error).partition("fails: ")[2].partition(".")[0])
                continue
        for value, expected in zip(found, outputs, strict=False):
            assert value.shape == expected.shape, case.name
            assert_allclose(value, expected, rtol=1e-3, atol=1e-5, err_msg=case.name)
        passed[only.op_type] += 1
    # The package tries most casts between types that we widen or refuse. The exports have some.
    assert OPERATORS.keys() - passed.keys() == {"CastLike", "Erfc"}
    assert OPERATORS["Erfc"](np.float32(1)) == pytest.approx(math.erfc(1))
    assert refusals == {"it drops units at random", "we have no dilated pooling"}


def write(
    path, nodes, shape=(1, 4), outputs=("y",), dtype=TensorProto.FLOAT, opset=20, **constants
):
    declared = [
        helper.make_tensor_value_info(y, TensorProto.FLOAT, (1, 1 + (y != "v"))) for y in outputs
    ]
    tensors = [numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items()]
    source = helper.make_tensor_value_info("x", dtype, shape)
    graph = helper.make_graph(nodes, "made", [source], declared, tensors)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)]), path)
    return path


def balancing(path, *more, **options):
    """A CartPole agent with a hidden layer, which pushes the way that the pole falls."""
    nodes = [
        node("Gemm", ["x", "a"], ["h"]),
        node("Relu", ["h"], ["r"]),
        node("MatMul", ["r", "b"], ["y"]),
    ]
    first = np.float32([[0, 0], [0, 0], [-1, 1], [-1, 1]])
    return write(path, [*nodes, *more], a=first, b=np.float32(np.eye(2)), **options)


@pytest.mark.slow
def test_a_model_gets_all_that_a_policy_gets(tmp_path, capsys):
    path, out = balancing(tmp_path / "model.onnx"), tmp_path / "imported.safetensors"
    assert main(["import", str(path), "--game=CartPole", f"--out={out}"]) == 0
    assert "Its outputs are taken to be Q-values" in capsys.readouterr().out
    policy, state = dx.load_policy(out), np.float32([0, 0, 0.1, 0.1])
    assert [bool(dx.certified(policy, state, epsilon)) for epsilon in (0.09, 0.11)] == [True, False]

    config = quick_config()
    config.evaluate.controls = config.diagnose.monitor = True
    config.monitor_conditions = {"noise": condition("noise", size=1.0)}
    results = dx.evaluate(policy, config=config, workdir=tmp_path / "run")
    assert results.tables["agents"].score[0] > 400
    assert {"controls", "detectors"} <= results.tables.keys()

    settings = dx.TrainSettings(
        steps=256, envs=8, warmup_steps=96, batch_size=8, validation_games=1
    )
    assert dx.train("CartPole", tmp_path / "more", settings, policy).digest() != policy.digest()


def test_an_actor_is_read_by_its_logits_and_its_other_outputs_may_hold_anything(tmp_path):
    more = node("Softmax", ["y"], ["s"]), node("Identity", ["s"], ["p"])
    more += (node("Multinomial", ["p"], ["v"]),)
    policy = dx.load_policy(balancing(tmp_path / "f", *more, outputs=("p", "v")))
    assert (policy.outputs, list(policy(np.float32([0, 0, 1, 2])))) == ("logits", [0, 3])
    with pytest.raises(dx.DialacError, match=r"\['p', 'y'\]. Give the one"):
        dx.load_policy(balancing(tmp_path / "f", *more, outputs=("p", "y")))
    assert dx.load_policy(tmp_path / "f", output="y").outputs == "q"


def test_pixels_are_given_in_the_models_own_layout_and_scale(tmp_path):
    nodes = [node("Cast", ["x"], ["f"], to=1), node("ReduceMean", ["f", "axes"], ["y"], keepdims=0)]
    layout = {"shape": ("batch", 40, 40, 6), "axes": [1, 2]}
    with pytest.raises(dx.DialacError, match="Give input_scale"):
        dx.load_policy(write(tmp_path / "floats", nodes, **layout), "Pong")
    policy = dx.load_policy(
        write(tmp_path / "bytes", nodes, dtype=TensorProto.UINT8, **layout), "Pong"
    )
    (obs,) = dx.rollout(policy, episodes=1, max_steps=3, keep_obs=True, measure=None).obs
    assert obs.shape == (3, 6, 40, 40)
    assert_allclose(policy(obs[-1]), obs[-1].mean((1, 2)), rtol=1e-4)
    assert "EnvPool's usual frames" in " ".join(provenance(policy.history))


@pytest.mark.parametrize(("opset", "total"), [(12, 1), (13, 2)])
def test_the_opset_decides_what_an_operator_means(tmp_path, opset, total):
    nodes = [node("Softmax", ["x"], ["p"], axis=1), node("Flatten", ["p"], ["y"])]
    policy = dx.load_policy(write(tmp_path / "f", nodes, (1, 3, 2), opset=opset))
    assert policy(np.ones((3, 2), np.float32)).sum() == pytest.approx(total)


def doubling(count):
    return [node("Concat", [f"x{i or ''}"] * 2, [f"x{i + 1}"], axis=1) for i in range(count)]


HUGE = {"sides": [10**6, 10**6]}
WIDE = node("Expand", ["x", "sides"], ["wide"])


@pytest.mark.parametrize(
    ("nodes", "options", "message"),
    [
        ([node("LSTM", ["x"], ["y"])], {}, "operator LSTM"),
        ([node("Loop", ["x"], ["y"])], {}, "operator Loop"),
        ([node("Relu", ["x"], ["y"], domain="com.mine")], {}, "operator com.mine.Relu"),
        ([node("Relu", ["x"], ["y"], slope=1)], {}, "slope"),
        ([node("Relu", ["x"], ["y"])], {"opset": 6}, "opset 6"),
        ([node("Relu", ["x"], ["y"])], {"shape": (8, 4)}, "a batch of one"),
        ([node("Cast", ["x"], ["y"], to=7)], {}, "a logit for each action"),
        ([node("Relu", ["y"], ["y"])], {}, "Relu node"),
        ([node("Cast", ["x"], ["s"], to=7), node("Reshape", ["x", "s"], ["y"])], {}, "depends on"),
        (
            [node("ConstantOfShape", ["sides"], ["c"]), node("Add", ["x", "c"], ["y"])],
            HUGE,
            "limit is",
        ),
        ([node("Tile", ["x", "sides"], ["y"])], HUGE, "limit is"),
        (
            [node("Pad", ["x", "pads"], ["y"], mode="reflect")],
            {"pads": [0, 10**9, 0, 0]},
            "padding",
        ),
        ([*doubling(60), node("Relu", ["x60"], ["y"])], {}, "limit is"),
        (
            [WIDE, node("MatMul", ["wide", "wide"], ["y"])],
            {"shape": (1, 1), "sides": [5000] * 2},
            "limit is",
        ),
        (
            [WIDE, node("MaxPool", ["wide"], ["y"], kernel_shape=[10**6])],
            {"shape": (1, 1), "sides": [1, 1, 2 * 10**6]},
            "limit is",
        ),
        ([*doubling(5000), node("Relu", ["x5000"], ["y"])], {}, "1,000 nodes"),
    ],
)
def test_a_graph_that_we_cannot_or_must_not_run_is_refused(tmp_path, nodes, options, message):
    with pytest.raises(dx.DialacError, match=message):
        dx.load_policy(write(tmp_path / "f", nodes, **options))


@pytest.mark.parametrize("location", ["../weights", "{tmp}/weights", "link", "absent"])
def test_weights_are_read_only_from_the_models_own_folder(tmp_path, location):
    (tmp_path / "own").mkdir()
    model = onnx.load(balancing(path := tmp_path / "own" / "model.onnx"))
    (tmp_path / "weights").write_bytes(model.graph.initializer[0].raw_data)
    (tmp_path / "own" / "link").symlink_to(tmp_path / "weights")
    onnx.external_data_helper.set_external_data(
        model.graph.initializer[0], location.format(tmp=tmp_path)
    )
    model.graph.initializer[0].ClearField("raw_data")
    path.write_bytes(model.SerializeToString())
    with pytest.raises(dx.DialacError, match="no file in its folder"):
        dx.load_policy(path)


def test_an_oversized_file_or_tensor_is_refused_before_it_is_read(tmp_path):
    model = onnx.load(balancing(tmp_path / "f"))
    model.graph.initializer[0].dims[0] = 10**12
    (tmp_path / "f").write_bytes(model.SerializeToString())
    with (tmp_path / "large").open("wb") as file:
        file.write(b"\x08\x0a")
        file.truncate(1 << 31)
    for name in ("f", "large"):
        with pytest.raises(dx.DialacError, match="the limit is"):
            dx.load_policy(tmp_path / name)


@settings(max_examples=60)
@given(st.floats(0, 0.999), st.none() | st.binary(min_size=1, max_size=4))
def test_a_damaged_model_ends_in_one_clear_line(tmp_path_factory, share, junk):
    content = balancing(path := tmp_path_factory.getbasetemp() / "damaged.onnx").read_bytes()
    cut = int(share * len(content))
    path.write_bytes(content[:cut] + junk + content[cut + len(junk) :] if junk else content[:cut])
    try:
        policy = dx.load_policy(path)
    except dx.DialacError as error:
        assert str(path) in str(error)
        assert "\n" not in str(error)
    else:  # Some bytes carry no meaning, and the format cannot tell a changed weight.
        assert junk
        assert policy(np.zeros(policy.obs_shape, np.float32)).shape == (2,)
