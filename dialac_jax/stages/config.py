"""Experiment files: the defaults, and how a file and its overrides become a checked config."""

import ast
import dataclasses
import fractions
import functools
import importlib.resources
import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from flax import traverse_util
from ml_collections import ConfigDict

from dialac_jax.agent.preprocessing import Preprocessing
from dialac_jax.detection.protocol import DiagnoseSettings
from dialac_jax.errors import DialacError, check_fields, check_range, ranged, unknown
from dialac_jax.files import Json
from dialac_jax.policy.network import Architecture
from dialac_jax.policy.reader import ImportOptions
from dialac_jax.stages.conditions import (
    CLOSED_LOOP,
    OFFLINE,
    Condition,
    condition,
    describe_function,
    read_conditions,
)
from dialac_jax.training.settings import SMALL_NETWORK, TrainSettings


@dataclasses.dataclass(frozen=True)
class EvaluateSettings:
    games: int = ranged(30, 1, 100_000)  # Whole games, for the score.
    game_max_steps: int = ranged(27_000, 1, 1_000_000)
    episodes: int = ranged(8, 1, 100_000)  # For each condition.
    max_steps: int = ranged(1_000, 1, 1_000_000)
    calibration_episodes: int = ranged(20, 3, 100_000)  # For Algorithm 1's μ and σ.
    offline_states: int = ranged(128, 3, 1_000_000)  # Evenly spaced over each clean episode.
    epsilon: float = ranged(0.01, 0, 1)
    controls: bool = True  # The checks of the theory, and the controls that the paper lacks.
    theory_states: int = ranged(32, 1, 1_000_000)  # Of each episode's offline states.
    film_steps: int = ranged(64, 0, 1_000)
    lpips_folder: str = ""

    def __post_init__(self) -> None:
        check_fields(self, "evaluate.")


@dataclasses.dataclass(frozen=True)
class AuditSettings:
    enabled: bool = False
    epsilons: tuple[float, ...] = tuple(2.0**power / 255 for power in range(-6, 3))  # To certify.
    minimum_score: float | None = None  # By default zero, or the lowest score seen if below it.

    def __post_init__(self) -> None:
        for epsilon in self.epsilons or (None,):
            check_range("audit.epsilons", epsilon, 1e-12)
        if self.minimum_score is not None:
            check_range("audit.minimum_score", self.minimum_score, -np.inf)


_SECTIONS: dict[str, Any] = {
    "network": SMALL_NETWORK,
    "imported": ImportOptions(),
    "train": TrainSettings(),
    "evaluate": EvaluateSettings(),
    "diagnose": DiagnoseSettings(),
    "audit": AuditSettings(),
}
TRAINING_SECTIONS = ("network", "train")
_CONDITION_SECTIONS = ("conditions", "monitor_conditions")
_OPEN_IN_SWEEP = ("variants", "settings", "slurm")
NATURE_NETWORK = dataclasses.asdict(Architecture())


def default_config() -> ConfigDict:
    """What every experiment file starts from. It is locked, but for adding conditions or sweeps."""
    config = ConfigDict(
        {"game": "", "env": "", "policy": "", "start_from": "", "always_train": False, "seed": 0}
    )
    for name, defaults in _SECTIONS.items():
        config[name] = ConfigDict(dataclasses.asdict(defaults))
    # None keeps the agent's own, so that a value which is given is always applied.
    config.preprocessing = ConfigDict(dict.fromkeys(dataclasses.asdict(Preprocessing())))
    config.sweep = ConfigDict({"games": (), "seeds": (), **{name: {} for name in _OPEN_IN_SWEEP}})
    config.lock()
    for name in _OPEN_IN_SWEEP:
        config.sweep[name].unlock()
    with config.unlocked():
        config.conditions, config.monitor_conditions = ConfigDict(), ConfigDict()
    config.conditions.unlock()
    config.monitor_conditions.unlock()
    for name in ("fgsm", "pgd", "blur", "brightness_contrast", "dct", "noise"):
        config.conditions[name] = condition(name)
    for name in ("carlini_wagner", "elastic_net", "nesterov"):
        config.conditions[name] = condition(name, (OFFLINE,))
    # Values off the grid of grey levels would give a perturbation away.
    for name in ("fgsm", "minimal_l2", "universal", "blur", "brightness_contrast", "dct", "noise"):
        config.monitor_conditions[name] = condition(name, (CLOSED_LOOP,), uint8=True)
    return config


class Experiment(NamedTuple):
    """A config, checked and typed. `preprocessing` holds only the fields that it changes."""

    config: Json
    network: Architecture
    preprocessing: Json
    imported: ImportOptions
    train: TrainSettings
    evaluate: EvaluateSettings
    diagnose: DiagnoseSettings
    audit: AuditSettings
    conditions: list[Condition]
    monitor_conditions: list[Condition]

    @property
    def seed(self) -> int:
        return self.config["seed"]

    @property
    def asks_for_training(self) -> bool:
        """A changed training setting would do nothing for a bundled policy."""
        changed = any(getattr(self, name) != _SECTIONS[name] for name in TRAINING_SECTIONS)
        return bool(changed or self.config["always_train"] or self.config["start_from"])


def experiment_files() -> dict[str, Path]:
    folder = Path(str(importlib.resources.files("dialac_jax.experiments")))
    return {path.stem: path for path in sorted(folder.glob("[!_]*.py"))}


def load_config(source: str) -> ConfigDict:
    """Runs `get_config()` of a bundled experiment, by name, or of a Python file."""
    path = Path(source).expanduser()
    if not path.is_file():
        name, known = source.strip().lower().removesuffix(".py"), experiment_files()
        if name not in known:
            raise unknown("experiment", source, known)
        path = known[name]
    try:
        return runpy.run_path(str(path))["get_config"]()
    except Exception as error:  # It is the user's own code.
        if isinstance(error, KeyError) and error.args == ("get_config",):
            raise DialacError(f"{path} defines no get_config().") from error
        raise DialacError(
            f"{path}: {type(error).__name__}: {' '.join(str(error).split())}"
        ) from error


def as_dict(config: ConfigDict | Json) -> Json:
    given = config.to_dict() if isinstance(config, ConfigDict) else config
    if not isinstance(given, dict):
        raise DialacError(f"get_config() must return a ConfigDict, not {type(given).__name__}.")
    return given


def resolve(config: ConfigDict | Json, overrides: Mapping[str, Any] = {}) -> Experiment:
    """Applies overrides such as {"train.steps": "1e6"}, and checks every name, type and range."""
    given = {name: value for name, value in as_dict(config).items() if name != "sweep"}
    fixed = _fixed_settings()
    flat, values = dict(fixed), traverse_util.flatten_dict(given)
    conditions = {path: value for path, value in values.items() if path[0] in _CONDITION_SECTIONS}
    settings = {".".join(path): value for path, value in values.items() if path not in conditions}
    condition_paths = {".".join(path): path for path in conditions}
    for name, value in overrides.items():
        if name in condition_paths:
            conditions[condition_paths[name]] = parse_value(
                value, conditions[condition_paths[name]]
            )
        else:
            settings[name] = parse_value(value, fixed.get(name))
    for name, value in settings.items():
        if name not in fixed:
            raise unknown("setting", name, [*fixed, *condition_paths])
        flat[name] = _like(name, _tuples(value), fixed[name])
    check_range("seed", flat["seed"], 0, whole=True)
    nested = {name: {} for name in _CONDITION_SECTIONS} | traverse_util.unflatten_dict(
        flat, sep="."
    )
    nested |= traverse_util.unflatten_dict(conditions)
    typed: Any = {name: _section(name, nested[name]) for name in _SECTIONS}
    typed |= {name: read_conditions(nested[name], name) for name in _CONDITION_SECTIONS}
    return Experiment(
        _plain(nested), preprocessing=_preprocessing(nested["preprocessing"]), **typed
    )


def _preprocessing(values: Json) -> Json:
    usual = Preprocessing()
    changes = {
        name: _like(f"preprocessing.{name}", value, getattr(usual, name))
        for name, value in values.items()
        if value is not None
    }
    Preprocessing(**changes)
    return changes


@functools.cache
def _fixed_settings() -> Json:
    defaults = traverse_util.flatten_dict(default_config().to_dict(), sep=".")
    free = (*_CONDITION_SECTIONS, "sweep")
    return {name: value for name, value in defaults.items() if name.split(".")[0] not in free}


def _section(name: str, values: Json) -> Any:
    try:
        return type(_SECTIONS[name])(**values)
    except TypeError as error:  # A setting whose default is None has no type to be held to.
        raise DialacError(f"{name} has a value of the wrong type ({error}).") from None


def parse_value(text: Any, current: Any) -> Any:
    """A value as typed on a command line: a Python literal, a fraction such as 1/255, or a word."""
    if not isinstance(text, str) or isinstance(current, str):
        return text
    if (word := text.strip().lower()) in ("true", "false", "none"):
        return ast.literal_eval(word.capitalize())
    try:
        return ast.literal_eval(text.strip())
    except (ValueError, SyntaxError):
        if "," in text:
            return tuple(
                parse_value(part, None) for part in text.strip("()[] ").split(",") if part.strip()
            )
    try:
        return float(fractions.Fraction(word))
    except (ValueError, ZeroDivisionError):
        return text.strip()


def _like(name: str, value: Any, default: Any) -> Any:
    """Holds a value to its default's type. Unlike ml-collections, it takes no True for a number."""
    if type(default) is int and type(value) is float and value.is_integer():
        return int(value)
    if type(default) is float and type(value) is int:
        return float(value)
    if isinstance(default, tuple) and type(value) in (int, float):
        return (value,)
    if default is not None and type(value) is not type(default):
        kinds = {
            bool: "true or false",
            int: "a whole number",
            float: "a number",
            str: "text",
            tuple: "a tuple",
        }
        raise DialacError(
            f"{name} must be {kinds[type(default)]}, such as {default!r}, not {value!r}."
        )
    return value


def _tuples(value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    return tuple(map(_tuples, value)) if isinstance(value, list | tuple) else value


def _plain(value: Any) -> Any:
    """As JSON would give it back."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return list(map(_plain, value))
    return describe_function(value) if callable(value) else _tuples(value)
