"""Conditions: the named perturbations that an experiment file lists, and their settings."""

import functools
import hashlib
import inspect
import marshal
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from dialac_jax import attacks, shifts
from dialac_jax.agent.agent import Agent
from dialac_jax.envs.interface import Environment
from dialac_jax.errors import DialacError, check_choice, check_range, unknown
from dialac_jax.files import Json
from dialac_jax.keys import key_from_seed
from dialac_jax.perturbation import Perturbation, perturb
from dialac_jax.play.episode import Episode
from dialac_jax.play.loop import play

CLEAN = "clean"
CLOSED_LOOP, OFFLINE = MODES = "closed_loop", "offline"
_FITTING_EPISODES = 4
_PLAY_SETTINGS = {"start_step": 0, "share": 1.0, "max_steps": None}


class Fitted(NamedTuple):
    """A perturbation that must first see the policy and some clean states."""

    fit: Callable[[Agent, np.ndarray], Perturbation]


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

    def fit(agent: Agent, states: np.ndarray) -> Perturbation:
        pattern = attacks.universal(
            key_from_seed(0), agent, states, epsilon, steps=steps, uint8=uint8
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


def condition(
    function: str | Callable[..., Any], modes: tuple[str, ...] = MODES, **settings: Any
) -> ConfigDict:
    """An entry for `config.conditions`.

    Args:
        function: the name of one of our attacks or shifts, or your own factory of one.
        modes: "closed_loop" acts on what it sees, and "offline" perturbs states of clean play.
        **settings: the factory's, and for closed loop `start_step`, `share` and a lower
            `max_steps`. Where the factory has a parameter of such a name, that is the factory's,
            and ours starts with `play_`. Give one a tuple of values to run several strengths.
    """
    function = next((name for name, ours in BUILT_IN.items() if ours is function), function)
    factory = _factory(function)
    defaults = default_settings(factory)
    for name in defaults.keys() & {"function", "modes", "source_digest"}:
        raise DialacError(f"{describe_function(factory)} must not have a parameter named {name}.")
    entry: Json = {"function": function, "modes": modes}
    entry |= {key: _PLAY_SETTINGS[name] for name, key in _play_keys(defaults).items()} | defaults
    for name in settings.keys() - entry.keys():
        raise unknown(f"setting of {function}", name, entry)
    if callable(function):
        # Taken now, since a sweep's job gets this code and its file may have changed by then.
        entry["source_digest"] = _source_digest(getattr(function, "func", function))
    return ConfigDict(entry | settings, type_safe=False)


def _play_keys(factory_settings: Json) -> dict[str, str]:
    """What each of play's settings is called in an entry."""
    return {name: f"play_{name}" if name in factory_settings else name for name in _PLAY_SETTINGS}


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
        return self.entry[self.swept] if self.swept else None

    @property
    def entry(self) -> Json:
        """The factory's settings and play's, under the names that the config gives them."""
        keys = _play_keys(self.settings)
        return self.settings | {keys[name]: value for name, value in self.play.items()}

    @property
    def is_shift(self) -> bool:
        return isinstance(self.perturbation, shifts.Shift)

    def made_for(self, agent: Agent, clean_states: Callable[[], np.ndarray]) -> Perturbation:
        made = self.perturbation
        return made.fit(agent, clean_states()) if isinstance(made, Fitted) else made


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


def applicable(conditions: list[Condition], agent: Agent) -> tuple[list[Condition], list[str]]:
    """Leaves out those that need an image or a budget, with a note for each. Others must fit."""
    kept, notes = [], {}
    for c in conditions:
        # A mask that is not fitted yet has the needs of FGSM with its budget.
        stand_in = functools.partial(
            attacks.fgsm, c.settings.get("epsilon"), uint8=c.settings.get("uint8", False)
        )
        made = stand_in() if isinstance(c.perturbation, Fitted) else c.perturbation
        is_picture = agent.spec.is_image and agent.spec.is_pixels
        try:
            if c.source_digest or not is_picture:  # Ours all fit a picture.
                obs = jax.ShapeDtypeStruct(agent.spec.shape, agent.dtype)
                jax.eval_shape(functools.partial(perturb, made, agent), obs, key_from_seed(0))
            kept.append(c)
        except DialacError as error:
            if is_picture:
                raise DialacError(f"conditions.{c.name}: {error}") from None
            notes[c.name] = f"{c.name} is left out: {error}"
    return kept, list(notes.values())


def fitting_states(agent: Agent, env: Environment, **fields: Any) -> np.ndarray:
    """Clean states for a `Fitted` perturbation, from episodes that it is never judged on."""
    episodes = [
        Episode(purpose="calibration", index=i, keep_obs=True, **fields)
        for i in range(_FITTING_EPISODES)
    ]
    return np.concatenate([played.obs for played in play(agent, env, episodes, measure=None)])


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
    swept = listed[0] if listed else None
    label = function if isinstance(function, str) else describe_function(function)
    strengths = [{swept: value} for value in dict.fromkeys(entry[swept])] if swept else [{}]
    conditions = []
    for strength in strengths:
        settings, timing = _split_settings(entry | strength, defaults)
        made = factory(**settings)
        digest = _file_digest(settings["path"]) if factory is mask else code_digest
        conditions.append(Condition(name, label, modes, settings, timing, swept, made, digest))
    return conditions if modes else []


def _split_settings(entry: Json, defaults: Json) -> tuple[Json, Json]:
    """The factory's and play's, both checked."""
    keys = _play_keys(defaults)
    timing: Json = {name: entry.get(key, _PLAY_SETTINGS[name]) for name, key in keys.items()}
    Episode(**timing)
    settings = {key: value for key, value in entry.items() if key not in keys.values()}
    for key, value in settings.items():
        if key not in defaults:
            raise unknown("setting", key, defaults)
        if isinstance(defaults[key], bool) and not isinstance(value, bool):
            raise DialacError(f"{key} must be true or false, not {value!r}.")
    return settings, timing


def _source_digest(function: Callable[..., Any]) -> str:
    """Of its file, or of its code where it has none, as in a notebook."""
    path = inspect.getfile(function)
    if Path(path).is_file():
        return _file_digest(path)
    return hashlib.sha256(marshal.dumps(function.__code__)).hexdigest()[:16]


def _file_digest(path: str) -> str:
    return hashlib.sha256(Path(path).expanduser().read_bytes()).hexdigest()[:16]
