"""Runs stages in order on one work directory, after every check that could refuse them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from dialac_jax.agent.agent import AgentLike
from dialac_jax.envs.interface import Environment
from dialac_jax.envs.resolve import EnvLike, as_env
from dialac_jax.errors import DialacError, check_choice
from dialac_jax.files import Json, PathLike
from dialac_jax.names import folder_name
from dialac_jax.perceptual import load_lpips
from dialac_jax.play.subject import Subject, subject_of
from dialac_jax.references import as_reference
from dialac_jax.results.manifest import MANIFEST
from dialac_jax.results.workdir import CONFIG, Workdir
from dialac_jax.stages import train
from dialac_jax.stages.conditions import applicable
from dialac_jax.stages.config import Experiment, load_config, resolve
from dialac_jax.stages.diagnose import diagnose
from dialac_jax.stages.evaluate.stage import evaluate

STAGES = ("train", "evaluate", "diagnose")
FROM_PYTHON = "(given from Python)"  # What a config records of an object, which it cannot hold.


def run_stages(
    config: PathLike | ConfigDict | Json | None = None,
    overrides: Mapping[str, Any] = {},
    workdir: PathLike | None = None,
    stages: Sequence[str] = STAGES,
    *,
    agent: AgentLike | None = None,
    env: EnvLike | None = None,
) -> Path:
    """Returns the work directory. Work whose inputs have not changed is skipped.

    Args:
        config: an experiment's name, its file or its config. Without one, a run that names a game
            and may train starts from "default", and any other from the work directory's own.
        overrides: such as {"game": "TimePilot", "train.steps": 1_000_000}.
        workdir: by default runs/<game>-<experiment>, with the policy's name where one is given.
        agent, env: objects to study, in place of those that the config names.
    """
    for stage in stages:
        check_choice("stage", stage, STAGES)
    overrides = _with_objects(overrides, agent, env)
    experiment = _experiment(config, overrides, workdir, may_train="train" in stages)
    folder = None if workdir is None else Workdir(Path(workdir).expanduser())
    environment = _environment(experiment, folder, env)
    subject = None if agent is None else subject_of(agent, environment, experiment.preprocessing)
    folder = folder or _default_folder(config, experiment, environment, subject)
    _check_holds_this_game(folder, environment)
    experiment.config["game"] = environment.name

    if subject is None and tuple(stages) != ("train",):
        subject = _named_subject(experiment, environment, folder)
    if subject is None:
        train.check_training(experiment, environment, folder)
        if "train" not in stages:
            subject = train.trained_subject(experiment, environment, folder)
    else:
        applicable(experiment.conditions, subject.agent)
    if experiment.evaluate.lpips_folder:
        load_lpips(experiment.evaluate.lpips_folder)

    with folder.locked():
        folder.record_config(experiment.config)
        subject = subject or train.train(experiment, environment, folder)
        if "evaluate" in stages:
            evaluate(experiment, subject, folder)
        if "diagnose" in stages:
            diagnose(experiment, subject, folder)
    return folder.path


def _with_objects(overrides: Mapping[str, Any], agent: Any, env: EnvLike | None) -> Json:
    """A game that is named replaces any environment that the config or the folder names."""
    given = dict(overrides)
    if env is not None:
        given["env"] = env if isinstance(env, str) else FROM_PYTHON
    if agent is not None:
        given["policy"] = FROM_PYTHON
    return {"env": ""} | given if "game" in given else given


def _experiment(
    config: PathLike | ConfigDict | Json | None,
    overrides: Json,
    workdir: PathLike | None,
    may_train: bool,
) -> Experiment:
    names_game = "game" in overrides or "env" in overrides
    if not config and workdir is not None and not (names_game and may_train):
        stored = _stored_config(Workdir(Path(workdir).expanduser()))
        config = stored or None
    if not isinstance(config, ConfigDict | dict):
        config = load_config(str(config or "default"))
    return resolve(config, overrides)


def _stored_config(folder: Workdir) -> Json:
    if (folder.path / MANIFEST).exists():
        raise DialacError(
            f"{folder.path} holds a sweep. Choose another work directory for one run."
        )
    return folder.read(CONFIG)["config"] if (folder.path / CONFIG).exists() else {}


def _environment(
    experiment: Experiment, folder: Workdir | None, given: EnvLike | None
) -> Environment:
    name = experiment.config["env"] or experiment.config["game"]
    if not name and folder:
        stored = _stored_config(folder)
        experiment.config["env"] = stored.get("env", "")
        name = experiment.config["env"] or stored.get("game")
    if not name:
        raise DialacError("Name a game: --game TimePilot, or GAME=TimePilot for make.")
    if name == FROM_PYTHON:
        if given is None:
            raise DialacError("This run's environment was given from Python. Name it with --env.")
        return as_env(given)
    if reference := as_reference(name):
        experiment.config["env"] = str(reference.located())
        return reference.guarded(lambda: as_env(reference.load()))
    experiment.config["env"] = ""
    return as_env(name)


def _default_folder(
    config: Any, experiment: Experiment, env: Environment, given: Subject | None
) -> Workdir:
    label = "custom" if isinstance(config, ConfigDict | dict) else Path(config or "default").stem
    source = experiment.config["policy"]
    if given:  # Its name seldom tells it from the last one, whose results must stay.
        policy = f"{folder_name(given.agent.name)}-{given.digest[:6]}"
    else:
        reference = as_reference(source)
        policy = reference.label if reference else Path(source).stem
    return Workdir(Path("runs", "-".join(filter(None, (folder_name(env.name), label, policy)))))


def _check_holds_this_game(folder: Workdir, env: Environment) -> None:
    stored = _stored_config(folder)
    if stored and stored["game"] != env.name:
        raise DialacError(
            f"{folder.path} holds results for {stored['game']}. "
            f"Choose another work directory for {env.name}."
        )


def _named_subject(experiment: Experiment, env: Environment, folder: Workdir) -> Subject | None:
    if experiment.config["policy"] == FROM_PYTHON:
        raise DialacError("This run's agent was given from Python. Name it with --policy.")
    if reference := as_reference(experiment.config["policy"]):
        experiment.config["policy"] = str(reference.located())
    return train.given_subject(experiment, env, folder)
