"""Runs stages in order on one work directory, after every check that could refuse them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from dialac_jax.errors import DialacError, check_choice
from dialac_jax.files import Json, PathLike
from dialac_jax.perceptual import load_lpips
from dialac_jax.play.environment import Game, find_game
from dialac_jax.stages import train
from dialac_jax.stages.conditions import applicable
from dialac_jax.stages.config import Experiment, load_config, resolve
from dialac_jax.stages.diagnose import diagnose
from dialac_jax.stages.evaluate import evaluate
from dialac_jax.stages.roster import ROSTER
from dialac_jax.stages.workdir import CONFIG, Workdir

STAGES = ("train", "evaluate", "diagnose")


def run_stages(
    config: str | ConfigDict | Json | None = None,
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
    experiment, game, folder = _locate(config, overrides, workdir, "train" in stages)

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


def _locate(
    config: str | ConfigDict | Json | None,
    overrides: Mapping[str, Any],
    workdir: PathLike | None,
    may_train: bool,
) -> tuple[Experiment, Game, Workdir]:
    source = config or "default"
    chosen = load_config(source) if isinstance(source, str) else source
    if workdir is None:
        named = resolve(chosen, overrides).config
        label = Path(source).stem if isinstance(source, str) else "custom"
        parts = _game(named["game"]).name, label, Path(named["policy"]).stem
        workdir = Path("runs", "-".join(filter(None, parts)))
    folder = Workdir(Path(workdir).expanduser())
    if (folder.path / ROSTER).exists():
        raise DialacError(
            f"{folder.path} holds a sweep. Choose another work directory for one run."
        )
    stored = folder.read(CONFIG)["config"] if (folder.path / CONFIG).exists() else {}
    goes_on = stored and not config and not ("game" in overrides and may_train)
    experiment = resolve(stored if goes_on else chosen, overrides)
    game = _game(experiment.config["game"] or stored.get("game"))
    if stored and stored["game"] != game.name:
        raise DialacError(
            f"{folder.path} holds results for {stored['game']}. "
            f"Choose another work directory for {game.name}."
        )
    experiment.config["game"] = game.name
    return experiment, game, folder


def _game(name: str | None) -> Game:
    if not name:
        raise DialacError("Name a game: --game TimePilot, or GAME=TimePilot for make.")
    return find_game(name)
