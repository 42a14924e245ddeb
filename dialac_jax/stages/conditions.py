"""Conditions: the named perturbations that an experiment file lists, and their settings."""

import dataclasses
import functools
import inspect
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from dialac_jax import attacks, shifts
from dialac_jax.agent.agent import Agent, AgentLike
from dialac_jax.envs.loading import load_policy
from dialac_jax.errors import DialacError, check_choice, check_range, unknown
from dialac_jax.files import Json
from dialac_jax.keys import key_from_seed
from dialac_jax.perturbation import Perturbation, perturb
from dialac_jax.play.episode import Episode
from dialac_jax.play.loop import play
from dialac_jax.play.subject import Subject
from dialac_jax.play.threats import WHOLE
from dialac_jax.policy.reader import locate_policy
from dialac_jax.references import as_reference
from dialac_jax.results.records import CLEAN, MODES

_FITTING_EPISODES = 4
_PLAY_SETTINGS = {"start_step": 0, "share": 1.0, "max_steps": None, "threat": WHOLE}
_ARRAY = "array"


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


def transfer(
    source: str = "", epsilon: float | None = None, aim: str = "lowest", uint8: bool = False
) -> Perturbation:
    """`worst_case` against another agent: a bundled name, a file or a `module:function`."""
    attack = attacks.worst_case(epsilon, aim=aim, uint8=uint8)
    if not source:
        raise DialacError("source must name the agent that the attacker has.")
    located = as_reference(source) or locate_policy(source)
    return functools.partial(_transferred, attack, str(located))


def _transferred(attack: Perturbation, source: str, key: Any, agent: Agent, obs: Any) -> Any:
    """It loads the source only now, since a sweep's launcher must not touch a device."""
    with jax.ensure_compile_time_eval():
        reference = as_reference(source)
        other: AgentLike = reference.make() if reference else load_policy(source)
    return attacks.transfer(attack, other)(key, agent, obs)


ATTACKS = (
    attacks.fgsm,
    attacks.iterative_fgsm,
    attacks.pgd,
    attacks.momentum,
    attacks.nesterov,
    attacks.carlini_wagner,
    attacks.elastic_net,
    attacks.minimal_l2,
    attacks.worst_case,
    universal,
    transfer,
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
        **settings: the factory's, and for closed loop `start_step`, `share`, `threat` and a
            lower `max_steps`. Where the factory has a parameter of such a name, that is the
            factory's, and ours starts with `play_`. A tuple of values runs several strengths.
    """
    function = next((name for name, ours in BUILT_IN.items() if ours is function), function)
    factory = _factory(function)
    defaults = default_settings(factory)
    for name in defaults.keys() & {"function", "modes"}:
        raise DialacError(f"{describe_function(factory)} must not have a parameter named {name}.")
    entry: Json = {"function": function, "modes": modes}
    entry |= {key: _PLAY_SETTINGS[name] for name, key in _play_keys(defaults).items()} | defaults
    for name in settings.keys() - entry.keys():
        raise unknown(f"setting of {function}", name, entry)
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

    @property
    def is_users(self) -> bool:
        """Whether it holds more than its name and its settings tell: their code, mask or agent."""
        return self.function not in BUILT_IN or self.function in (mask.__name__, transfer.__name__)

    @property
    def strength(self) -> Any:
        return self.entry[self.swept] if self.swept else None

    @property
    def entry(self) -> Json:
        """The factory's settings and play's, under the names that the config gives them."""
        keys = _play_keys(self.settings)
        return self.settings | {keys[name]: value for name, value in self.play.items()}

    @property
    def recorded(self) -> Json:
        return as_recorded(self.entry)

    @property
    def is_shift(self) -> bool:
        return isinstance(self.perturbation, shifts.Shift)

    def step_limit(self, usual: int) -> int:
        return min(self.play["max_steps"] or usual, usual)

    def made_for(self, agent: Agent, clean_states: Callable[[], np.ndarray] | None) -> Perturbation:
        if not isinstance(self.perturbation, Fitted):
            return self.perturbation
        assert clean_states
        return self.perturbation.fit(agent, clean_states())


def read_conditions(entries: Mapping[str, Any], prefix: str = "conditions") -> list[Condition]:
    conditions = []
    for name, entry in entries.items():
        try:
            conditions += _expand(name, {key: _untagged(x) for key, x in entry.items()})
        except DialacError as error:
            raise DialacError(f"{prefix}.{name}: {error}") from None
        except TypeError as error:
            raise DialacError(f"{prefix}.{name} has a value of the wrong type ({error}).") from None
    return conditions


def completed(entries: Mapping[str, Any]) -> Json:
    """A stored entry of ours lacks any setting that is newer than it, which is at its default."""

    def defaults(function: Any) -> Json:
        is_ours = isinstance(function, str) and function in BUILT_IN
        return condition(function).to_dict() if is_ours else {}

    return {
        name: defaults(entry.get("function")) | entry if isinstance(entry, dict) else entry
        for name, entry in entries.items()
    }


def at_each_budget(entries: Mapping[str, Any], epsilons: tuple[float, ...]) -> Json:
    """Gives these strengths to each entry that has an `epsilon` and leaves it open."""
    return {
        name: entry | {"epsilon": epsilons} if entry.get("epsilon", 0) is None else entry
        for name, entry in entries.items()
    }


def tagged(value: Any) -> Any:
    """An array, such as a budget for each entry, must not come back from JSON as strengths."""
    return {_ARRAY: value} if isinstance(value, np.ndarray) and value.ndim else value


def _untagged(value: Any) -> Any:
    return np.asarray(value[_ARRAY]) if isinstance(value, dict) and [*value] == [_ARRAY] else value


def off_the_grid(conditions: list[Condition]) -> list[Condition]:
    """Ours without their rounding to grey levels, for an observation that has none."""

    def unrounded(c: Condition) -> Condition:
        settings = c.settings | {"uint8": False}
        return c._replace(settings=settings, perturbation=BUILT_IN[c.function](**settings))

    return [unrounded(c) if c.function in BUILT_IN else c for c in conditions]


def applicable(conditions: list[Condition], agent: Agent) -> tuple[list[Condition], list[str]]:
    """Leaves out those that need an image or a budget, with a note for each. Others must fit."""
    kept, notes, is_picture = [], {}, agent.spec.is_image and agent.spec.is_pixels
    for c in conditions:
        made = c.perturbation
        if c.function == universal.__name__:  # Until it is fitted, it has the needs of FGSM.
            made = attacks.fgsm(c.settings["epsilon"], uint8=c.settings["uint8"])
        try:
            # Ours all fit a picture.
            if (c.is_users or not is_picture) and not isinstance(made, Fitted):
                obs = jax.ShapeDtypeStruct(agent.spec.shape, agent.dtype)
                jax.eval_shape(functools.partial(perturb, made, agent), obs, key_from_seed(0))
            kept.append(c)
        except DialacError as error:
            if is_picture:
                raise DialacError(f"conditions.{c.name}: {error}") from None
            notes[c.name] = f"{c.name} is left out: {error}"
    return kept, list(notes.values())


def fitting_states(subject: Subject, usual: Episode) -> np.ndarray:
    """Clean states for a `Fitted` perturbation, from episodes that it is never judged on."""
    episodes = [
        dataclasses.replace(usual, purpose="calibration", index=i, keep_obs=True)
        for i in range(_FITTING_EPISODES)
    ]
    played = play(subject.agent, subject.env, episodes, measure=None)
    return np.concatenate([each.obs for each in played])


def describe_function(function: Callable[..., Any]) -> str:
    name = getattr(function, "__qualname__", type(function).__name__)
    return f"{getattr(function, '__module__', '')}:{name}"


def as_recorded(settings: Json) -> Json:
    """As JSON gives them back. A function becomes its name, and an array its values."""

    def plain(value: Any) -> Any:
        if callable(value):
            return describe_function(value)
        return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)

    return json.loads(json.dumps(settings, default=plain))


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
        conditions.append(Condition(name, label, modes, settings, timing, swept, made))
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
