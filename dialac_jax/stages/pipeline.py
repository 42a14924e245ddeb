"""Runs stages in order on one work directory, after every check that could refuse them."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from dialac_jax import defences
from dialac_jax.agent.agent import Agent, AgentLike, call
from dialac_jax.batch_sizes import batch_sizes
from dialac_jax.detection import DETECTORS
from dialac_jax.envs.interface import Environment
from dialac_jax.envs.resolve import EnvLike, as_env
from dialac_jax.errors import DialacError, check_choice
from dialac_jax.files import Json, PathLike
from dialac_jax.names import folder_name
from dialac_jax.perceptual import load_lpips
from dialac_jax.play.subject import Subject, subject_of
from dialac_jax.provenance import digest
from dialac_jax.references import as_reference
from dialac_jax.results.manifest import MANIFEST
from dialac_jax.results.records import CLOSED_LOOP, FROM_PYTHON, LastCommand
from dialac_jax.results.request import Request, request_for
from dialac_jax.results.settings import EvaluateSettings
from dialac_jax.results.workdir import Workdir
from dialac_jax.stages import train
from dialac_jax.stages.config import Experiment, load_config, resolve
from dialac_jax.stages.diagnose import TrialOrder, diagnose, plan_trials
from dialac_jax.stages.evaluate.plan import Agenda, plan_evaluation
from dialac_jax.stages.evaluate.stage import evaluate
from dialac_jax.terminal import say
from dialac_jax.training.run import POLICY_FILE

STAGES = ("train", "evaluate", "diagnose")


@dataclasses.dataclass(frozen=True)
class JobRecipe:
    """All that `run_stages` reads, as far as a sweep's launcher can tell without a device."""

    settings: Json
    weights: list[str]
    users_code: list[Any]
    other_files: list[str]
    detectors: Json = dataclasses.field(default_factory=DETECTORS.copy)


def run_stages(
    config: PathLike | ConfigDict | Json | None = None,
    overrides: Mapping[str, Any] = {},
    workdir: PathLike | None = None,
    stages: Sequence[str] = STAGES,
    *,
    agent: AgentLike | None = None,
    env: EnvLike | None = None,
    replace: bool = False,
) -> Path:
    """Returns the work directory. Work whose inputs have not changed is skipped.

    "diagnose" brings the evaluation up to date first, so that no setting stands over old numbers.

    Args:
        config: an experiment's name, its file or its config. Without one, a run that names a game
            and may train starts from "default", and any other from the work directory's own.
        overrides: such as {"game": "TimePilot", "train.steps": 1_000_000}.
        workdir: by default runs/<game>-<experiment>, with the policy's name where one is given.
        agent, env: objects to study, in place of those that the config names.
        replace: whether to set another policy's results aside, rather than refuse their folder.
    """
    for stage in stages:
        check_choice("stage", stage, STAGES)
    overrides = _with_objects(overrides, agent, env)
    folder = None if workdir is None else Workdir(Path(workdir).expanduser())
    last = _last_command(folder)
    experiment, request = _experiment(config, overrides, last, may_train="train" in stages)
    environment = _environment(experiment, last, env)
    experiment.config["game"] = environment.name
    experiment.config["imported"]["vecnormalize"] = experiment.imported.vecnormalize
    subject = None if agent is None else subject_of(agent, environment, experiment.preprocessing)
    if folder is None:
        folder = _default_folder(config, experiment, environment, subject)
        last = _last_command(folder)
    _check_holds_this_game(folder, last, environment)

    only_trains = set(stages) <= {"train"}
    if subject is None and not only_trains:
        subject = _named_subject(experiment, environment, folder)
    if subject is None:
        train.check_training(experiment, environment, folder)
        if "train" not in stages:
            subject = train.trained_subject(experiment, environment, folder)
    subject = subject and _defended(subject, experiment)
    if not replace:
        _check_holds_this_policy(folder, last, experiment, subject)
    _check_conditions(experiment, environment)
    plans = _plans(experiment, subject, folder) if subject else None

    with folder.locked():
        held = last.policy_digest
        if subject is None:
            # A command that has nothing to train must not change what the next goes on with.
            if not (only_trains and last.config and train.is_finished(experiment, folder)):
                folder.note_command(LastCommand(experiment.config, held, request))
            subject = _defended(train.train(experiment, environment, folder), experiment)
        if only_trains:
            return folder.path
        agenda, trials = plans or _plans(experiment, subject, folder)
        if held and held != subject.digest and (kept := folder.set_aside(held)):
            say(f"The results of other weights were here. They are now in {kept}.")
        folder.note_command(LastCommand(experiment.config, subject.digest, request))
        evaluate(experiment, subject, agenda, folder)
        if "diagnose" in stages:
            diagnose(experiment, trials, folder)
    return folder.path


def _defended(subject: Subject, experiment: Experiment) -> Subject:
    if not (name := experiment.config["defence"]):
        return subject
    if reference := as_reference(name):
        experiment.config["defence"], name = str(reference.located()), reference.label
        defended = reference.guarded(lambda: reference.load()(subject.agent))
    else:
        defended = defences.BY_NAME[name](subject.agent)
    if not isinstance(defended, Agent):  # A bare function still sees what its agent does.
        defended = subject.agent.replace(apply=call, params=defended, stochastic=False, key=None)
    return subject_of(defended, subject.env, {}, f"{subject.agent.name}+{name}")


def _plans(
    experiment: Experiment, subject: Subject, folder: Workdir
) -> tuple[Agenda, list[TrialOrder]]:
    return plan_evaluation(experiment, subject, folder.store), plan_trials(experiment, subject)


def _check_conditions(experiment: Experiment, env: Environment) -> None:
    """What can be refused before there is an agent, which may take hours to train."""
    if experiment.evaluate.lpips_folder:
        load_lpips(experiment.evaluate.lpips_folder)
    for c in experiment.conditions:
        limit = c.step_limit(min(experiment.evaluate.max_steps, env.max_steps))
        if CLOSED_LOOP in c.modes and c.play["start_step"] >= limit:
            raise DialacError(
                f"conditions.{c.name} starts at step {c.play['start_step']}, and its episodes end "
                f"after {limit} steps, so nothing would be perturbed."
            )


def _with_objects(overrides: Mapping[str, Any], agent: Any, env: EnvLike | None) -> Json:
    """A game that is named replaces any environment that the config or the folder names."""
    given = dict(overrides)
    if env is not None:
        given["env"] = env if isinstance(env, str) else FROM_PYTHON
    if agent is not None:
        given["policy"] = FROM_PYTHON
    return {"env": ""} | given if "game" in given else given


def _last_command(folder: Workdir | None) -> LastCommand:
    """Its config is empty for a new folder. Refuses one that a run would spoil."""
    if folder and (folder.path / MANIFEST).exists():
        raise DialacError(
            f"{folder.path} holds a sweep. Choose another work directory for one run."
        )
    if folder:
        folder.refuse_users_files()
    return (folder and folder.last_command()) or LastCommand({})


def _experiment(
    config: PathLike | ConfigDict | Json | None, overrides: Json, last: LastCommand, may_train: bool
) -> tuple[Experiment, Request | None]:
    names_game = "game" in overrides or "env" in overrides
    goes_on = not config and not (names_game and may_train) and last.config
    if not goes_on and config in (None, "default"):
        overrides = _sample_for_this_device() | overrides
    request = request_for("run", config or "default", overrides)
    if goes_on:
        config, asked = last.config, last.request
        request = asked and request_for("run", asked.experiment, asked.overrides | overrides)
    if not isinstance(config, ConfigDict | dict):
        config = load_config(str(config or "default"))
    return resolve(config, overrides), request


def _sample_for_this_device() -> Json:
    """As an override, so that the report's command gives the same sample on any device."""
    episodes = batch_sizes().default_episodes
    return {} if episodes == EvaluateSettings.episodes else {"evaluate.episodes": episodes}


def _environment(experiment: Experiment, last: LastCommand, given: EnvLike | None) -> Environment:
    name = experiment.config["env"] or experiment.config["game"]
    if not name:
        experiment.config["env"] = last.config.get("env", "")
        name = experiment.config["env"] or last.config.get("game")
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
    source: str = experiment.config["policy"]
    if given:  # Its name seldom tells it from the last one, whose results must stay.
        policy = f"{folder_name(given.agent.name)}-{given.digest[:6]}"
    else:
        reference = as_reference(source)
        policy = reference.label if reference else Path(source).stem
    defence = experiment.config["defence"] and folder_name(experiment.config["defence"])
    usual = Path("runs", "-".join(filter(None, (folder_name(env.name), label, policy, defence))))
    held = _last_command(Workdir(usual)).config.get("policy", source)
    if _origin(held) == _origin(source):
        return Workdir(usual)
    return Workdir(Path(f"{usual}-{digest(_origin(source))[:6]}"))


def _origin(source: str) -> str:
    """Where a policy comes from, however that was spelled."""
    if reference := as_reference(source):
        return str(Path(reference.module).expanduser().resolve()) + reference.function
    path = Path(source).expanduser()
    is_a_file = path.is_file() or (path / POLICY_FILE).is_file()
    return str(path.resolve()) if source and is_a_file else source


def _check_holds_this_game(folder: Workdir, last: LastCommand, env: Environment) -> None:
    if (game := last.config.get("game", env.name)) != env.name:
        raise DialacError(
            f"{folder.path} holds results for {game}. Choose another work directory for {env.name}."
        )


def _check_holds_this_policy(
    folder: Workdir, last: LastCommand, experiment: Experiment, subject: Subject | None
) -> None:
    """New weights from the same place are taken for a later version, and others for a slip."""
    held = last.config.get("policy", "")
    is_other = last.policy_digest not in (None, subject and subject.digest)
    if is_other and _origin(held) != _origin(experiment.config["policy"]):
        raise DialacError(
            f"{folder.path} holds results for {held or 'its own or the bundled policy'}. "
            "Choose another work directory for this one."
        )


def _named_subject(experiment: Experiment, env: Environment, folder: Workdir) -> Subject | None:
    if experiment.config["policy"] == FROM_PYTHON:
        raise DialacError("This run's agent was given from Python. Name it with --policy.")
    if reference := as_reference(experiment.config["policy"]):
        experiment.config["policy"] = str(reference.located())
    else:  # A later command may be given in another folder.
        experiment.config["policy"] = _origin(experiment.config["policy"])
    return train.given_subject(experiment, env, folder)
