"""How strong each perturbation was, with a number in place of each default."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from dialac_jax.agent.pixels import GREY_LEVELS
from dialac_jax.attacks.bounded import ONE_GREY_LEVEL, nesterov_step_size
from dialac_jax.attacks.universal_mask import DEFAULT_EPSILON
from dialac_jax.files import Json
from dialac_jax.play.threats import WHOLE
from dialac_jax.results.records import CLEAN, Unit
from dialac_jax.results.run import Run
from dialac_jax.results.tables import Row

_BOUNDED = ("fgsm", "iterative_fgsm", "pgd", "momentum", "nesterov", "worst_case", "transfer")
_PIXEL_BUDGETS = dict.fromkeys(_BOUNDED, ("epsilon", ONE_GREY_LEVEL)) | {
    "universal": ("epsilon", DEFAULT_EPSILON),
    "noise": ("size", ONE_GREY_LEVEL),
}
_DOSES = {function: (name,) for function, (name, _) in _PIXEL_BUDGETS.items()} | {
    "blur": ("sigma",),
    "brightness_contrast": ("contrast", "brightness"),
    "dct": ("quality",),
    "mask": ("scale",),
    "carlini_wagner": ("confidence",),
    "elastic_net": ("confidence",),
    "minimal_l2": (),
}
_MINIMAL = ("carlini_wagner", "elastic_net", "minimal_l2")
_ON_THE_PIXEL_SCALE = ("epsilon", "size", "brightness", "scale")
_USUAL = {"aim": "any", "norm": "linf", "kind": "gaussian", "share": 1, "threat": WHOLE}
_NOT_SETTINGS = ("name", "function", "modes")
_TIMING = ("start_step", "max_steps")


def unit_settings(run: Run, unit: Unit) -> Json:
    namesakes = (c for c in run.evaluation.conditions if c["name"] == unit.condition)
    fitting = (c for c in namesakes if not unit.swept or c[unit.swept] == unit.strength)
    return with_defaults(run, next(fitting, {}))


def trial_settings(run: Run, label: str) -> Json:
    """Of one of the monitor's trials. Empty for one that no condition describes."""
    listed = (
        with_defaults(run, entry)
        for name, entry in run.diagnosis.config.get("monitor_conditions", {}).items()
        for own_label, entry in _at_each_strength(name, entry)
        if own_label == label
    )
    # Where one has no budget, the experiment's condition of that name is tried in its place.
    budgeted = (entry for entry in listed if None not in _doses(entry).values())
    own = (unit_settings(run, m.unit) for m in run.measured if m.unit.label == label)
    return next(budgeted, None) or next(own, {})


def with_defaults(run: Run, entry: Json) -> Json:
    description, entry = run.evaluation.description, dict(entry)
    name, default = _PIXEL_BUDGETS.get(entry.get("function", ""), ("", None))
    if name and entry.get(name) is None and description["is_pixels"]:
        entry[name] = default
    if entry.get("function") == "nesterov" and entry["epsilon"] and not entry.get("step_size"):
        radius = np.broadcast_to(_untagged(entry["epsilon"]), description["obs_shape"])
        entry["step_size"] = float(nesterov_step_size(np.linalg.norm(radius), entry["steps"]))
    return entry


def strength_text(run: Run, settings: Json) -> str:
    """Such as "ε = 1/255". It leaves out rounding and timing."""
    is_pixels = run.evaluation.description["is_pixels"]
    unusual = {k: settings[k] for k, usual in _USUAL.items() if settings.get(k, usual) != usual}
    parts = ["the least that flips"] if settings.get("function") in _MINIMAL else []
    for name, value in (_doses(settings) | unusual).items():
        shown = _value_text(_untagged(value), is_pixels and name in _ON_THE_PIXEL_SCALE)
        parts.append(f"{'ε' if name == 'epsilon' else name} = {shown}")
    return ", ".join(parts)


def are_as_strong(run: Run, first: Json, second: Json) -> bool:
    """Their threats may differ, since a trial's is chosen so as not to give it away."""
    texts = {strength_text(run, each | {"threat": WHOLE}) for each in (first, second)}
    return first.get("function") == second.get("function") and len(texts) == 1


def setting_rows(run: Run) -> list[Row]:
    """Every setting of every perturbation that ran."""
    played = {m.unit.label: unit_settings(run, m.unit) for m in run.measured[1:]}
    tried = {label: trial_settings(run, label) for label in run.trials if label != CLEAN}
    return [
        {"condition": label, "used_in": use, "settings": text}
        for use, listed in (("the experiment", played), ("the monitor's trial", tried))
        for label, settings in listed.items()
        if (text := _all_settings(settings))
    ]


def _all_settings(settings: Json) -> str:
    given = {k: x for k, x in settings.items() if k not in _NOT_SETTINGS and x is not None}
    return ", ".join(f"{name} = {_value_text(_untagged(x))}" for name, x in given.items())


def _doses(settings: Json) -> Json:
    function = settings.get("function", "")
    if function == "blur" and settings["kind"] == "median":
        return {"width": settings["size"]}
    if function in _DOSES:
        return {name: settings[name] for name in _DOSES[function] if name in settings}
    others = (name for name in settings if name not in (*_USUAL, *_TIMING))
    return {name: settings[name] for name in others if type(settings[name]) in (int, float)}


def _at_each_strength(name: str, entry: Json) -> Iterator[tuple[str, Json]]:
    yield name, entry
    for swept, values in entry.items():
        for value in values if isinstance(values, list) else ():
            yield Unit("", name, "", "", swept, value).label, entry | {swept: value}


def _untagged(value: Any) -> Any:
    """A stored config holds an array inside a dict."""
    return next(iter(value.values())) if isinstance(value, dict) and len(value) == 1 else value


def _value_text(value: Any, in_levels: bool = False) -> str:
    if isinstance(value, list) and np.asarray(value, object).size > 1:
        entries = np.asarray(value, object).ravel()
        if all(type(x) in (int, float) for x in entries):
            return f"{min(entries):.3g} to {max(entries):.3g} by entry"
    if not isinstance(value, float):
        return str(value)
    levels = value * GREY_LEVELS
    # 0.01 is 2.55 levels by chance, and a budget in levels is a whole number of eighths.
    is_levels = in_levels and 0 < abs(value) < 1 and abs(8 * levels - round(8 * levels)) < 1e-6
    return f"{levels:.4g}/{GREY_LEVELS}" if is_levels else f"{value:.4g}"
