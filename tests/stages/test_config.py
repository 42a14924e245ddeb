import pytest
from hypothesis import given
from hypothesis import strategies as st

import dialac_jax as dx
from dialac_jax.results.records import LastCommand
from dialac_jax.stages import pipeline
from dialac_jax.stages.conditions import condition
from dialac_jax.stages.config import default_config, experiment_files, load_config, resolve
from dialac_jax.stages.pipeline import run_stages


@pytest.mark.parametrize("name", experiment_files())
def test_each_experiment_file_resolves_and_its_record_resolves_the_same(name):
    experiment = resolve(load_config(name))
    assert resolve(experiment.config)[:7] == experiment[:7]
    takes_bundled = name in ("default", "study", "pilot", "audit", "robustness")
    assert experiment.asks_for_training != takes_bundled


@pytest.mark.parametrize(
    ("sizes", "config", "given", "episodes"),
    [
        ("cpu", None, {}, 8),
        ("accelerator", None, {}, 24),
        ("accelerator", "default", {"evaluate.episodes": 5}, 5),
        ("accelerator", "smoke", {}, 8),
    ],
)
def test_the_default_sample_grows_on_an_accelerator(monkeypatch, sizes, config, given, episodes):
    monkeypatch.setenv("DIALAC_BATCH_SIZES", sizes)
    overrides = {"game": "Pong"} | given
    experiment, request = pipeline._experiment(config, overrides, LastCommand({}), may_train=True)
    assert experiment.evaluate.episodes == episodes
    assert request.overrides.get("evaluate.episodes", "8") == str(episodes)


def test_a_nested_typo_fails_in_python_too(tmp_path):
    config = default_config()
    with pytest.raises(AttributeError, match="steps"):
        config.train.stepz = 5
    config.unlock()
    config.train.stepz = 5
    with pytest.raises(dx.DialacError, match=r"Did you mean 'train.steps'"):
        run_stages(config, {"game": "Pong"}, tmp_path)
    config = default_config()
    config.conditions.blur.sigmaa = 1.0
    with pytest.raises(dx.DialacError, match=r"conditions.blur.*Did you mean 'sigma'"):
        resolve(config)
    with pytest.raises(dx.DialacError, match="epsilon"):
        condition("fgsm", epsilom=0.1)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "typed", "value"),
    [
        ("train.steps", "1e6", 1_000_000),
        ("train.steps", "1_000_000", 1_000_000),
        ("train.life_penalty", "0.01", 0.01),
        ("train.discount", "1", 1.0),
        ("train.life_ends_return", "false", False),
        ("network.shared", "64,64", [64, 64]),
        ("network.shared", "[64]", [64]),
        ("network.convolutions", "((8,8,4),)", [[8, 8, 4]]),
        ("conditions.fgsm.epsilon", "2/255", 2 / 255),
        ("conditions.fgsm.epsilon", "(1/255, 0.5)", [1 / 255, 0.5]),
        ("conditions.fgsm.modes", "offline", "offline"),
    ],
)
def test_values_as_people_type_them(name, typed, value):
    found = resolve(default_config(), {name: typed}).config
    for key in name.split("."):
        found = found[key]
    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize(
    ("name", "typed", "message"),
    [
        ("train.steps", "True", "whole number"),
        ("train.discount", "True", "a number"),
        ("train.steps", "1,000,000", "whole number"),
        ("train.steps", "1.5", "whole number"),
        ("train.discount", "1.5", "nearest valid is 1"),
        ("train.discount", "nan", "a finite number"),
        ("train.optimizer", "adamm", "Did you mean 'adam'"),
        ("train.envs", "4096", None),
        ("train.capacity_steps", "10", "at least 576 for 32 environments"),
        ("conditions.pgd.steps", "0", "conditions.pgd: steps must be at least 1"),
        ("conditions.pgd.uint8", "maybe", "true or false"),
        ("conditions.pgd.modes", "ofline", "offline"),
        ("diagnose.calibration_episodes", "10", "at least 23"),
    ],
)
def test_values_are_checked_after_the_overrides(name, typed, message):
    if message is None:
        assert resolve(default_config(), {name: typed}).train.envs == int(typed)
        return
    with pytest.raises(dx.DialacError, match=message):
        resolve(default_config(), {name: typed})


SETTINGS = [
    "seed",
    "train.steps",
    "network.convolutions",
    "network.support",
    "imported.strides",
    "imported.support",
]
SETTINGS += [
    f"conditions.{name}"
    for name in (
        "blur.size",
        "dct.quality",
        "fgsm.epsilon",
        "fgsm.modes",
        "fgsm.aim",
        "fgsm.function",
    )
]


@given(
    st.sampled_from(SETTINGS),
    st.sampled_from(
        ["", "()", "-1", "3", "x", "{}", "{1}", "[[]]", "1/0", "1e999", "None", "'a',", "((1,),)"]
    ),
)
def test_any_override_is_taken_or_refused_in_words(name, typed):
    try:
        assert resolve(default_config(), {name: typed}).config
    except dx.DialacError as error:
        assert "\n" not in str(error)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def get_config(:", "SyntaxError"),
        ("x = 1", "no get_config"),
        ("get_config = lambda: None", "must return"),
    ],
)
def test_a_broken_experiment_file_names_its_fault(tmp_path, source, message):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(dx.DialacError, match=message):
        resolve(load_config(str(tmp_path / "mine.py")))
