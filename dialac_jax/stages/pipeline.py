"""Runs stages in order on one work directory, after every check that could refuse them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from dialac_jax.errors import DialacError, check_choice
from dialac_jax.files import PathLike
from dialac_jax.perceptual import load_lpips
from dialac_jax.play.environment import Game, find_game
from dialac_jax.stages import train
from dialac_jax.stages.conditions import applicable
from dialac_jax.stages.config import load_config, resolve
from dialac_jax.stages.diagnose import diagnose
from dialac_jax.stages.evaluate import evaluate
from dialac_jax.stages.workdir import CONFIG, Workdir

STAGES = ("train", "evaluate", "diagnose")


def run_stages(
    config: str | ConfigDict | None = None,
    overrides: Mapping[str, Any] = {},
    workdir: PathLike | None = None,
    stages: Sequence[str] = STAGES,
) -> Path:
    """Returns the work directory. Work whose inputs have not changed is skipped.

    Args:
        config: an experiment's name, its file or its config. Without one, a run that names a game
            and may train starts from "default", and any other from the work directory's own.
        overrides: such as {"game": "TimePilot", "train.steps": 1_000_000}.
        workdir: by default runs/<game>-<experiment>, with the policy's name where one is given.
    """
    for stage in stages:
        check_choice("stage", stage, STAGES)
    source = config or "default"
    experiment = (
        resolve(load_config(source) if isinstance(source, str) else source, overrides)
        if config or not workdir
        else None
    )
    folder = Workdir(Path(workdir).expanduser() if workdir else _default_folder(source, experiment))
    stored = folder.read(CONFIG)["config"] if (folder.path / CONFIG).exists() else {}
    if stored and not config and not ("game" in overrides and "train" in stages):
        experiment = resolve(stored, overrides)
    experiment = experiment or resolve(load_config("default"), overrides)
    game = _game(experiment.config["game"] or stored.get("game"))
    experiment.config["game"] = game.name
    if stored and stored["game"] != game.name:
        raise DialacError(
            f"{folder.path} holds results for {stored['game']}. "
            f"Choose another work directory for {game.name}."
        )

    policy = None if tuple(stages) == ("train",) else train.given_policy(experiment, game, folder)
    if policy is None:
        train.check_training(experiment, game, folder)
        policy = None if "train" in stages else train.trained_policy(experiment, folder)
    else:
        applicable(experiment.conditions, policy)
    if experiment.evaluate.lpips_folder:
        load_lpips(experiment.evaluate.lpips_folder)

    with folder.locked():
        folder.record_config(experiment.config)
        policy = policy or train.train(experiment, game, folder)
        if "evaluate" in stages:
            evaluate(experiment, game, policy, folder)
        if "diagnose" in stages:
            diagnose(experiment, game, policy, folder)
    return folder.path


def _game(name: str | None) -> Game:
    if not name:
        raise DialacError("Name a game: --game TimePilot, or GAME=TimePilot for make.")
    return find_game(name)


def _default_folder(source: str | ConfigDict, experiment: Any) -> Path:
    game, policy = _game(experiment.config["game"]).name, Path(experiment.config["policy"]).stem
    parts = game, Path(source).stem if isinstance(source, str) else "custom", policy
    return Path("runs", "-".join(filter(None, parts)))
