"""Runs stages in order on one work directory, after every check that could refuse them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from dialac_jax.errors import DialacError, check_choice
from dialac_jax.files import PathLike
from dialac_jax.names import game_key
from dialac_jax.perceptual import load_lpips
from dialac_jax.play.environment import find_game
from dialac_jax.policy.reader import find_bundled
from dialac_jax.stages import train
from dialac_jax.stages.conditions import applicable
from dialac_jax.stages.config import load_config, resolve
from dialac_jax.stages.diagnose import diagnose
from dialac_jax.stages.evaluate import evaluate
from dialac_jax.stages.terminal import say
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
        config: an experiment's name, its file or its config. None is the config that `workdir`
            already holds, or else the default one.
        overrides: such as {"game": "TimePilot", "train.steps": 1_000_000}.
        workdir: by default runs/<game>-<experiment>, with the policy's name where one is given.
    """
    for stage in stages:
        check_choice("stage", stage, STAGES)
    stored = (
        Workdir(Path(workdir).expanduser()).read(CONFIG)["config"]
        if workdir and (Path(workdir).expanduser() / CONFIG).exists()
        else None
    )
    source = config or stored or "default"
    experiment = resolve(load_config(source) if isinstance(source, str) else source, overrides)
    if not (name := experiment.config["game"] or (stored or {}).get("game")):
        raise DialacError("Name a game, such as --game TimePilot.")
    game = find_game(name)
    experiment.config["game"] = game.name
    parts = (
        game.name,
        Path(source).stem if isinstance(source, str) else "custom",
        Path(experiment.config["policy"]).stem,
    )
    folder = Workdir(
        Path(workdir).expanduser() if workdir else Path("runs", "-".join(filter(None, parts)))
    )
    if (folder.path / CONFIG).exists() and game_key(
        held := folder.read(CONFIG)["config"]["game"]
    ) != game_key(game.name):
        raise DialacError(
            f"{folder.path} holds results for {held}. "
            f"Choose another work directory for {game.name}."
        )

    policy = None if tuple(stages) == ("train",) else train.given_policy(experiment, game, folder)
    if policy is None:
        train.check_training(experiment, game, folder)
        policy = None if "train" in stages else train.trained_policy(experiment, folder)
    else:
        applicable(experiment.conditions, policy)
        if not Path(experiment.config["policy"]).is_file() and find_bundled(policy.name):
            say(
                f"Using the bundled policy {policy.name}. "
                "CONFIG=cpu (--config cpu) trains a new one."
            )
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
