"""Experiment files: the defaults, and how a file and its overrides become a checked config."""

import ast
import dataclasses
import fractions
import functools
import importlib.resources
import runpy
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from flax import traverse_util
from ml_collections import ConfigDict

from dialac_jax import defences
from dialac_jax.agent.preprocessing import Preprocessing
from dialac_jax.detection.detector import Detector
from dialac_jax.detection.monitor import OURS
from dialac_jax.detection.protocol import DiagnoseSettings
from dialac_jax.errors import DialacError, check_choice, check_range, unknown
from dialac_jax.files import Json
from dialac_jax.play.threats import NEWEST_FRAME
from dialac_jax.policy.foreign.options import ImportOptions
from dialac_jax.policy.network import Architecture
from dialac_jax.references import as_reference
from dialac_jax.results.records import CLOSED_LOOP
from dialac_jax.results.settings import AuditSettings, EvaluateSettings, RobustnessSettings
from dialac_jax.stages.conditions import (
    Condition,
    as_recorded,
    at_each_budget,
    completed,
    condition,
    read_conditions,
    tagged,
)
from dialac_jax.training.settings import SMALL_NETWORK, TrainSettings

_SECTIONS: dict[str, Any] = {
    "network": SMALL_NETWORK,
    "imported": ImportOptions(),
    "train": TrainSettings(),
    "evaluate": EvaluateSettings(),
    "diagnose": DiagnoseSettings(),
    "audit": AuditSettings(),
    "robustness": RobustnessSettings(),
}
TRAINING_SECTIONS = ("network", "train")
_CONDITION_SECTIONS = ("conditions", "monitor_conditions")
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_ITERATIVE_STEPS = 256  # In closed loop, where each step takes a whole search.
NATURE_NETWORK = dataclasses.asdict(Architecture())


class DottedConfig(ConfigDict):
    """Its names may hold dots at any depth, as `lr0.1` and `train.discount` do."""

    def __init__(self, initial: Mapping[str, Any] = {}, **options: Any) -> None:
        super().__init__(type_safe=False, allow_dotted_keys=True)
        for name, value in initial.items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        # ml-collections would make a plain ConfigDict of it.
        super().__setitem__(name, DottedConfig(value) if isinstance(value, dict) else value)


def default_config() -> ConfigDict:
    """What every experiment file starts from. It is locked, but for adding to its lists."""
    config = ConfigDict(
        {"game": "", "env": "", "policy": "", "start_from": "", "always_train": False, "seed": 0}
    )
    config.defence = ""
    for name, defaults in _SECTIONS.items():
        config[name] = ConfigDict(dataclasses.asdict(defaults))
    # None keeps the agent's own, so that a value which is given is always applied.
    config.preprocessing = ConfigDict(dict.fromkeys(dataclasses.asdict(Preprocessing())))
    config.lock()
    with config.unlocked():
        config.sweep = DottedConfig({"games": (), "seeds": ()})
        config.sweep.update({"variants": {}, "settings": {}, "slurm": {}})
        config.conditions, config.monitor_conditions = ConfigDict(), ConfigDict()
        config.detectors = ConfigDict()
    config.detectors.unlock()
    config.sweep.unlock()
    config.conditions.unlock()
    config.monitor_conditions.unlock()
    for name in ("fgsm", "pgd", "blur", "brightness_contrast", "dct", "noise"):
        config.conditions[name] = condition(name)
    for name in ("carlini_wagner", "elastic_net", "nesterov"):
        config.conditions[name] = condition(name, max_steps=_ITERATIVE_STEPS)
    # Values off the grid of grey levels would give a perturbation away, as would stacks that do
    # not overlap.
    for name in ("fgsm", "minimal_l2", "universal", "blur", "brightness_contrast", "dct", "noise"):
        config.monitor_conditions[name] = condition(
            name, (CLOSED_LOOP,), uint8=True, threat=NEWEST_FRAME
        )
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
    robustness: RobustnessSettings
    conditions: list[Condition]
    monitor_conditions: list[Condition]
    detectors: dict[str, Detector]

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
    detectors = _checked_detectors(given.pop("detectors", {}))
    given |= {name: completed(given.get(name, {})) for name in _CONDITION_SECTIONS}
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
        is_unset = value is None and fixed[name] is None
        flat[name] = None if is_unset else _typed(name, value, _types()[name])
    check_range("seed", flat["seed"], 0, whole=True)
    nested = {name: {} for name in _CONDITION_SECTIONS} | traverse_util.unflatten_dict(
        flat, sep="."
    )
    nested |= traverse_util.unflatten_dict({path: tagged(x) for path, x in conditions.items()})
    typed: Any = {name: type(usual)(**nested[name]) for name, usual in _SECTIONS.items()}
    entries = {name: nested[name] for name in _CONDITION_SECTIONS}
    if typed["robustness"].enabled:
        entries["conditions"] = at_each_budget(entries["conditions"], typed["robustness"].epsilons)
    typed |= {name: read_conditions(each, name) for name, each in entries.items()}
    if flat["defence"] and not as_reference(flat["defence"]):
        check_choice("defence", flat["defence"], defences.BY_NAME)
    changes = {name: value for name, value in nested["preprocessing"].items() if value is not None}
    Preprocessing(**changes)
    nested |= {"detectors": detectors} if detectors else {}
    return Experiment(as_recorded(nested), preprocessing=changes, detectors=detectors, **typed)


def _checked_detectors(entries: Mapping[str, Any]) -> dict[str, Detector]:
    for name, entry in entries.items():
        if isinstance(entry, list):  # As a work directory records it.
            raise DialacError(
                f"detectors.{name} is your own code, so name its experiment file with --config."
            )
        if not isinstance(entry, Detector):
            raise DialacError(f"detectors.{name} must be a dx.detection.Detector, not {entry!r}.")
        if name == OURS:
            raise DialacError(f"detectors.{name}: that name belongs to the monitor that is saved.")
    return dict(entries)


@functools.cache
def _fixed_settings() -> Json:
    defaults = traverse_util.flatten_dict(default_config().to_dict(), sep=".")
    free = (*_CONDITION_SECTIONS, "sweep")
    return {name: value for name, value in defaults.items() if name.split(".")[0] not in free}


@functools.cache
def _types() -> dict[str, Any]:
    sections = _SECTIONS | {"preprocessing": Preprocessing()}
    declared = {name: typing.get_type_hints(type(each)) for name, each in sections.items()}
    plain = {name: type(value) for name, value in _fixed_settings().items()}
    return plain | traverse_util.flatten_dict(declared, sep=".")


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


def _typed(name: str, value: Any, kind: Any) -> Any:
    """Holds a value to its setting's type. One number stands for a tuple of one."""
    plain = as_recorded({name: value})[name]  # NumPy's numbers become Python's.
    takes_many = any(typing.get_origin(each) is tuple for each in (kind, *typing.get_args(kind)))
    is_one_of_many = takes_many and isinstance(plain, int | float)
    try:
        return msgspec.convert((plain,) if is_one_of_many else plain, kind, strict=False)
    except msgspec.ValidationError as error:
        wanted = f"be {_KINDS[kind]}" if kind in _KINDS else f"have another form ({error})"
        raise DialacError(f"{name} must {wanted}, not {value!r}.") from None
