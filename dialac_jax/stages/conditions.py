"""Conditions: the named perturbations that an experiment file lists, and their settings."""

import functools
import hashlib
import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from dialac_jax import attacks, shifts
from dialac_jax.errors import DialacError, check_choice, check_range, unknown
from dialac_jax.files import Json
from dialac_jax.perturbation import Perturbation
from dialac_jax.play.rollout import rollout
from dialac_jax.policy.policy import Policy
from dialac_jax.qfunction import is_image

CLEAN = "clean"
CLOSED_LOOP, OFFLINE = MODES = "closed_loop", "offline"
_FITTING_EPISODES = 4
_PLAY_SETTINGS = {"start_step": 0, "share": 1.0, "max_steps": None}


class Fitted(NamedTuple):
    """A perturbation that must first see the policy and some clean states."""

    fit: Callable[[Policy, np.ndarray], Perturbation]


def mask(path: str = "", scale: float = 1.0, uint8: bool = False) -> Perturbation:
    """Adds the pattern in a .npy file."""
    try:
        pattern = np.load(Path(path).expanduser())
    except (OSError, ValueError, EOFError) as error:
        raise DialacError(f"path must name a whole .npy file, and {path!r} does not.") from error
    return shifts.mask(pattern, scale=scale, uint8=uint8)


def universal(epsilon: float | None = None, steps: int = 200, uint8: bool = False) -> Fitted:
    """Adds a mask that is fitted on calibration episodes."""
    attacks.Ball.checked(epsilon, uint8)
    check_range("steps", steps, 1, whole=True)

    def fit(policy: Policy, states: np.ndarray) -> Perturbation:
        pattern = attacks.universal(
            jax.random.key(0), policy, states, epsilon, steps=steps, uint8=uint8
        )
        return shifts.mask(pattern, uint8=uint8)

    return Fitted(fit)


ATTACKS = (
    attacks.fgsm,
    attacks.iterative_fgsm,
    attacks.pgd,
    attacks.momentum,
    attacks.nesterov,
    attacks.carlini_wagner,
    attacks.elastic_net,
    attacks.minimal_l2,
    universal,
)
SHIFTS = (shifts.blur, shifts.brightness_contrast, shifts.dct, shifts.noise, mask)
BUILT_IN: dict[str, Callable[..., Any]] = {
    factory.__name__: factory for factory in (*ATTACKS, *SHIFTS)
}
NATURAL = tuple(factory.__name__ for factory in SHIFTS)


def condition(
    function: str | Callable[..., Any], modes: tuple[str, ...] = MODES, **settings: Any
) -> ConfigDict:
    """An entry for `config.conditions`.

    Args:
        function: the name of one of our attacks or shifts, or your own factory of one.
        modes: "closed_loop" acts on what it sees, and "offline" perturbs states of clean play.
        **settings: the factory's, and for closed loop `start_step`, `share` and a lower
            `max_steps`. Give one of them a tuple of values to run several strengths.
    """
    entry = {"function": function, "modes": modes, **_PLAY_SETTINGS}
    entry |= default_settings(_factory(function))
    for name in settings.keys() - entry.keys():
        raise unknown(f"setting of {function}", name, entry)
    if callable(function) and function not in BUILT_IN.values():
        # Taken now, since a sweep's job gets this code and its file may have changed by then.
        entry["source_digest"] = _file_digest(inspect.getfile(getattr(function, "func", function)))
    return ConfigDict(entry | settings, type_safe=False)


def default_settings(factory: Callable[..., Any]) -> Json:
    parameters = inspect.signature(factory).parameters.values()
    return {p.name: None if p.default is p.empty else p.default for p in parameters}


class Condition(NamedTuple):
    """One entry at one strength, checked and ready to run."""

    name: str
    function: str
    modes: tuple[str, ...]
    settings: Json
    play: Json
    swept: str | None  # The setting that lists several strengths.
    perturbation: Perturbation | Fitted
    source_digest: str | None  # Of the user's code or mask, so that an edit redoes the work.

    @property
    def strength(self) -> Any:
        return {**self.settings, **self.play}[self.swept] if self.swept else None

    def made_for(self, policy: Policy, clean_states: Callable[[], np.ndarray]) -> Perturbation:
        made = self.perturbation
        return made.fit(policy, clean_states()) if isinstance(made, Fitted) else made


def read_conditions(entries: Mapping[str, Any], prefix: str = "conditions") -> list[Condition]:
    conditions = []
    for name, entry in entries.items():
        try:
            conditions += _expand(name, dict(entry))
        except DialacError as error:
            raise DialacError(f"{prefix}.{name}: {error}") from None
        except TypeError as error:
            raise DialacError(f"{prefix}.{name} has a value of the wrong type ({error}).") from None
    return conditions


def applicable(conditions: list[Condition], policy: Policy) -> tuple[list[Condition], list[str]]:
    """Leaves out those that need an image or a budget, with a note for each. Others must fit."""
    kept, notes = [], {}
    for c in conditions:
        # A mask that is not fitted yet has the needs of FGSM with its budget.
        stand_in = functools.partial(
            attacks.fgsm, c.settings.get("epsilon"), uint8=c.settings.get("uint8", False)
        )
        made = stand_in() if isinstance(c.perturbation, Fitted) else c.perturbation
        try:
            if c.source_digest or not is_image(policy.obs_shape):  # Ours all fit an image.
                jax.eval_shape(made, jax.random.key(0), policy, jnp.zeros(policy.obs_shape))
            kept.append(c)
        except DialacError as error:
            if is_image(policy.obs_shape):
                raise DialacError(f"conditions.{c.name}: {error}") from None
            notes[c.name] = f"{c.name} is left out: {error}"
    return kept, list(notes.values())


def fitting_states(policy: Policy, **play: Any) -> np.ndarray:
    """Clean states for a `Fitted` perturbation, from episodes that it is never judged on."""
    play |= {
        "episodes": _FITTING_EPISODES,
        "purpose": "calibration",
        "keep_obs": True,
        "measure": None,
    }
    return np.concatenate(rollout(policy, **play).obs or [])


def describe_function(function: Callable[..., Any]) -> str:
    name = getattr(function, "__qualname__", type(function).__name__)
    return f"{getattr(function, '__module__', '')}:{name}"


def _factory(function: str | Callable[..., Any]) -> Callable[..., Any]:
    if callable(function):
        return function
    if ":" in function:
        raise DialacError(
            f"{function} is your own code, so name its experiment file with --config."
        )
    check_choice("attack or shift", function, BUILT_IN)
    return BUILT_IN[function]


def _expand(name: str, entry: Json) -> list[Condition]:
    if name == CLEAN:
        raise DialacError("that name belongs to unperturbed play.")
    function, modes = entry.pop("function"), entry.pop("modes")
    code_digest = entry.pop("source_digest", None)
    factory, modes = _factory(function), (modes,) if isinstance(modes, str) else tuple(modes)
    for mode in modes:
        check_choice("mode", mode, MODES)
    defaults = default_settings(factory)
    listed = [
        k
        for k, v in entry.items()
        if isinstance(v, tuple | list) and not isinstance(defaults.get(k), tuple)
    ]
    if len(listed) > 1:
        raise DialacError(f"only one setting may list strengths, not {' and '.join(listed)}.")
    swept, conditions = listed[0] if listed else None, []
    for values in (
        [entry | {swept: value} for value in dict.fromkeys(entry[swept])]
        if swept
        else [dict(entry)]
    ):
        play = {key: values.pop(key, default) for key, default in _PLAY_SETTINGS.items()}
        if play["max_steps"] is not None:
            check_range("max_steps", play["max_steps"], 1, whole=True)
        check_range("start_step", play["start_step"], 0, whole=True)
        check_range("share", play["share"], 0, 1)
        for key in values.keys() - defaults.keys():
            raise unknown("setting", key, defaults)
        for key in (
            k
            for k, default in defaults.items()
            if isinstance(default, bool) and not isinstance(values.get(k, default), bool)
        ):
            raise DialacError(f"{key} must be true or false, not {values[key]!r}.")
        made, label = (
            factory(**values),
            function if isinstance(function, str) else describe_function(function),
        )
        digest = _file_digest(values["path"]) if factory is mask else code_digest
        conditions.append(Condition(name, label, modes, values, play, swept, made, digest))
    return conditions if modes else []


def _file_digest(path: str) -> str:
    return hashlib.sha256(Path(path).expanduser().read_bytes()).hexdigest()[:16]
