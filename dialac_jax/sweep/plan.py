"""Turns an experiment file's `sweep` into checked jobs, without touching a device."""

import collections
import contextlib
import hashlib
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from flax import traverse_util
from ml_collections import ConfigDict

from dialac_jax import files, perceptual
from dialac_jax.agent.preprocessing import Preprocessing
from dialac_jax.envs.interface import Environment
from dialac_jax.envs.resolve import find_game
from dialac_jax.errors import DialacError, unknown
from dialac_jax.files import Json
from dialac_jax.names import folder_name
from dialac_jax.policy.network import Architecture
from dialac_jax.policy.reader import files_of, find_bundled, locate_policy, read_policy
from dialac_jax.provenance import provenance_of
from dialac_jax.references import as_reference
from dialac_jax.results.manifest import Entry
from dialac_jax.results.request import Request
from dialac_jax.stages.config import (
    TRAINING_SECTIONS,
    Experiment,
    as_dict,
    default_config,
    parse_value,
    resolve,
)
from dialac_jax.stages.pipeline import JobRecipe
from dialac_jax.sweep.cost import evaluation_cost
from dialac_jax.training import cost
from dialac_jax.training.replay import replay_bytes

MOST_JOBS = 10_000
_START_SECONDS = 45  # Importing, compiling and the report.
_PREFIX, _SOURCES = "sweep.", ("policy", "start_from")


class _Game(NamedTuple):
    """A user's own environment is known only by its reference: making one may take a device."""

    name: str
    reference: str = ""


class Job(NamedTuple):
    """One combination. `config` and `overrides` are what `run_stages` takes.

    Attributes:
        policy: a file or a `module:function`, or empty where the job trains one.
    """

    entry: Entry
    config: Json
    overrides: Json
    experiment: Experiment
    policy: str

    @property
    def runs_users_code(self) -> bool:
        """Only the job itself can then tell whether its agent and environment are as they were."""
        named = self.policy, self.experiment.config["defence"]
        return bool(self.overrides["env"] or any(map(as_reference, named)))

    @property
    def policy_label(self) -> str:
        return source_label(self.policy)

    @property
    def core_seconds(self) -> float | None:
        """None for a user's own code."""
        if self.runs_users_code:
            return None
        env, network = self._env, self.experiment.network
        costs = [evaluation_cost(self.experiment, env)]
        if self.policy:
            # Another library's checkpoint is taken to hold the Nature network.
            network = Architecture(**_description(Path(self.policy)).get("architecture", {}))
        else:
            costs += [cost.training_cost(self.experiment.train, env, self.experiment.train.steps)]
        return _START_SECONDS + sum(c.seconds(env, network, 1, cost.CORE_FLOPS) for c in costs)

    @property
    def replay_bytes(self) -> int:
        is_known = not (self.policy or self.runs_users_code)
        return replay_bytes(self._env, self.experiment.train) if is_known else 0

    @property
    def _env(self) -> Environment:
        return find_game(self.entry.game).preprocessed(
            Preprocessing(**self.experiment.preprocessing)
        )


class Plan(NamedTuple):
    jobs: list[Job]
    slurm: Json
    default_folder: Path = Path("runs", "sweep")
    request: Request | None = None


def source_label(source: str) -> str:
    reference = as_reference(source)
    return reference.label if reference else Path(source).stem


def plan_sweep(
    config: ConfigDict | Json, overrides: Mapping[str, Any] = {}, games: tuple[str, ...] = ()
) -> Plan:
    """Every game × variant × value of each setting × seed. Any fault in any job is refused now.

    Args:
        games: those to run where neither the file nor the overrides name any.
    """
    base = dict(as_dict(config))
    sweep = _with_overrides(base.pop("sweep", {}), overrides)
    common = {name: value for name, value in overrides.items() if not name.startswith(_PREFIX)}
    plain = resolve(base, common)
    games = _listed(sweep["games"] or plain.config["env"] or plain.config["game"] or games)
    if not games:
        raise DialacError("Name the games: --game Pong,Breakout, or sweep.games in the file.")
    found = {game.name: game for game in map(_find, games)}
    seeds = _listed(sweep["seeds"]) or (plain.seed,)
    variants, grid = _variants(sweep), _grid(sweep)
    seeded = [
        (variant, seed)
        for variant, changes in variants.items()
        for seed in _listed(changes.pop("seeds", seeds))
    ]
    axes: list[Any] = [found.values(), seeded, *grid.values()]
    if (count := math.prod(map(len, axes))) > MOST_JOBS:
        raise DialacError(f"This sweep has {count:,} jobs, and the limit is {MOST_JOBS:,}.")

    varied = {name for changes in variants.values() for name in changes}
    _check_set_once(varied, grid, ("game", "seed"))
    # A variant's value stands over a flag's, so a flag is only of no use if they all have one.
    in_every_variant = varied.intersection(*variants.values())
    _check_set_once(in_every_variant, grid, common)
    _check_set_once(common, [name for name in ("game", "seed") if _listed(sweep[f"{name}s"])])
    if any(name.split(".")[0] in TRAINING_SECTIONS for name in (*varied, *grid)):
        common["always_train"] = True  # Or the job at the defaults would take a bundled policy.

    jobs = {}
    for game, (variant, seed), *values in itertools.product(*axes):
        changes, point = dict(variants[variant]), dict(zip(grid, values, strict=True))
        if game in map(_find, _listed(changes.pop("games", game.reference or game.name))):
            label = ", ".join(filter(None, (variant, *(f"{k}={v}" for k, v in point.items()))))
            job = _job(base, common | changes | point | {"seed": seed}, game, label)
            jobs[job.entry.name] = job
    if not jobs:
        raise DialacError("No variant of this sweep applies to its games.")
    return Plan(list(jobs.values()), sweep["slurm"])


def _variants(sweep: Json) -> dict[str, Json]:
    for name, changes in sweep["variants"].items():
        if not isinstance(changes, dict):
            raise DialacError(f"sweep.variants.{name} must hold settings, not {changes!r}.")
    return {name: _dotted(changes) for name, changes in sweep["variants"].items()} or {"": {}}


def _grid(sweep: Json) -> dict[str, tuple[Any, ...]]:
    grid = {name: _listed(values) for name, values in _dotted(sweep["settings"]).items()}
    if empty := [name for name, values in grid.items() if not values]:
        raise DialacError(f"sweep.settings.{empty[0]} lists no values.")
    return grid


def _check_set_once(*places: Iterable[str]) -> None:
    counts = collections.Counter(name for place in places for name in place)
    if twice := [name for name, count in counts.items() if count > 1]:
        raise DialacError(f"{twice[0]} is set twice. Give it in one place of the sweep only.")


def _find(name: Any) -> _Game:
    reference = as_reference(str(name))
    if reference:
        return _Game(reference.label, str(reference.located()))
    return _Game(find_game(str(name)).name)


def _job(base: Json, overrides: Json, game: _Game, label: str) -> Job:
    name = folder_name("-".join(filter(None, (game.name, label, f"seed{overrides['seed']}"))))
    with _blaming(name):
        named = {key: str(overrides.get(key, base.get(key, ""))) for key in _SOURCES}
        for key, text in named.items():
            filled = text.replace("{game}", game.name).replace("{seed}", str(overrides["seed"]))
            overrides[key] = _located(filled, game)
        if defence := as_reference(str(overrides.get("defence", base.get("defence", "")))):
            overrides["defence"] = str(defence.located())
        overrides |= {"game": game.name, "env": game.reference}
        experiment = resolve(base, overrides)
    policy = overrides["policy"]
    if not (policy or experiment.asks_for_training or game.reference):
        policy = str(find_bundled(game.name) or "")
    settings = {key: value for key, value in experiment.config.items() if key not in _SOURCES}
    conditions = experiment.conditions + experiment.monitor_conditions
    recipe = JobRecipe(
        settings,
        weights=[_content(source) for source in (policy, overrides["start_from"]) if source],
        users_code=[c.perturbation for c in conditions if c.is_users]
        + list(experiment.detectors.values()),
        other_files=[_content(str(path)) for path in _other_files(experiment)],
    )
    entry = Entry(name, game.name, label, experiment.seed, provenance_of(recipe).key)
    return Job(entry, base, overrides, experiment, policy)


def _located(source: str, game: _Game) -> str:
    """A job may start in another folder, or on another node."""
    if reference := as_reference(source):
        return str(reference.located())
    if not source:
        return ""
    if (path := locate_policy(source)).is_dir():
        read_policy(path)  # It says whose folder this is.
    recorded = _description(path).get("game")
    if recorded and not game.reference and _find(recorded) != game:
        raise DialacError(f"{path} plays {recorded}, not {game.name}.")
    return str(path.resolve())


def _other_files(experiment: Experiment) -> list[Path]:
    folder, statistics = experiment.evaluate.lpips_folder, experiment.imported.vecnormalize
    paths = perceptual.weight_files(folder) if folder else []
    return [*paths, Path(statistics)] if statistics else paths


def _content(source: str) -> str:
    if as_reference(source):
        return source
    return hashlib.sha256(
        b"".join(path.read_bytes() for path in files_of(Path(source)))
    ).hexdigest()


def _with_overrides(given: Json, overrides: Mapping[str, Any]) -> Json:
    known = default_config().sweep.to_dict()
    flat = traverse_util.flatten_dict(given, keep_empty_nodes=True)
    for name, value in overrides.items():
        if name.startswith(_PREFIX):
            path = _path_of(name.removeprefix(_PREFIX), flat)
            flat = {key: old for key, old in flat.items() if not _is_replaced(key, path)}
            flat[path] = (
                value if path[-1] in _SOURCES and "variants" in path else parse_value(value, None)
            )
    sweep = known | traverse_util.unflatten_dict(flat)
    for name, value in sweep.items():
        if name not in known:
            raise unknown("setting", _PREFIX + name, (_PREFIX + key for key in known))
        if isinstance(known[name], dict) != isinstance(value, dict):
            kind = "hold named settings" if isinstance(known[name], dict) else "list values"
            raise DialacError(f"{_PREFIX}{name} must {kind}, not {value!r}.")
    return sweep


def _path_of(name: str, flat: dict[tuple[str, ...], Any]) -> tuple[str, ...]:
    """The dots in a variant's name, such as `lr0.1`, do not nest. The first setting ends it."""
    section, *rest = name.split(".")
    if section != "variants" or not rest:
        return section, *rest
    settings = {*default_config(), "games", "seeds"}
    named = {path[1] for path in flat if path[0] == section and path[1:]}
    ends = range(1, len(rest))
    ends_a_name = (end for end in reversed(ends) if ".".join(rest[:end]) in named)
    end = next(itertools.chain(ends_a_name, (end for end in ends if rest[end] in settings)), 1)
    return section, ".".join(rest[:end]), *rest[end:]


def _is_replaced(key: tuple[str, ...], path: tuple[str, ...]) -> bool:
    return key == path[: len(key)] or ".".join(key) == ".".join(path)


def _dotted(nested: Json) -> Json:
    return traverse_util.flatten_dict(nested, sep=".")


def _listed(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list | range) else (value,)


def _description(policy_file: Path) -> Json:
    """Empty for another library's checkpoint, which only its job reads."""
    with contextlib.suppress(DialacError):
        return files.load_header(policy_file, "policy")
    return {}


@contextlib.contextmanager
def _blaming(job: str) -> Iterator[None]:
    try:
        yield
    except DialacError as error:
        raise DialacError(f"{job}: {error}") from None
