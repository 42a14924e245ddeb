"""The train stage: finds the policy to study, and trains one where there is none."""

import dataclasses
from typing import Any

import jax

from dialac_jax.devices import on_cpu
from dialac_jax.errors import DialacError
from dialac_jax.host import usable_cores
from dialac_jax.play.environment import Game
from dialac_jax.play.loading import load_policy
from dialac_jax.policy.network import Architecture
from dialac_jax.policy.policy import Policy, new_policy
from dialac_jax.policy.reader import find_bundled
from dialac_jax.stages import cost
from dialac_jax.stages.config import Experiment
from dialac_jax.stages.terminal import duration, progress_bar, say
from dialac_jax.stages.workdir import Workdir
from dialac_jax.training import run
from dialac_jax.training.checkpoint import Checkpoint
from dialac_jax.training.replay import check_fits, replay_bytes
from dialac_jax.training.settings import TrainSettings

TRAINED = "trained"


def given_policy(experiment: Experiment, game: Game, workdir: Workdir) -> Policy | None:
    """The named, the already trained or the bundled policy, or None where one must be trained."""
    if source := experiment.config["policy"]:
        return _load(source, experiment, game)
    if experiment.asks_for_training:
        return None
    if (workdir.path / run.POLICY_FILE).exists():
        say(f"Using the policy that was trained in {workdir.path}.")
        return load_policy(workdir.path, game.task_id).replace(name=TRAINED)
    if (workdir.path / run.CHECKPOINT_FILE).exists() or not (bundled := find_bundled(game.name)):
        return None
    say(f"Using the bundled policy {bundled.stem}. CONFIG=cpu (--config cpu) trains a new one.")
    return load_policy(bundled, game.task_id)


def check_training(experiment: Experiment, game: Game, workdir: Workdir) -> None:
    """Every refusal of the stage, before anything is written."""
    start = _start(experiment, game)
    if isinstance(start, Architecture):
        _outline(start, game)
    run.check_run(
        game, workdir.path, experiment.train, start, experiment.seed, experiment.preprocessing
    )
    if not run.finished_policy(workdir.path, experiment.train.steps):
        check_fits(game, experiment.train)


def trained_policy(experiment: Experiment, workdir: Workdir) -> Policy:
    if not (policy := run.finished_policy(workdir.path, experiment.train.steps)):
        raise DialacError(f"{workdir.path} has no finished policy yet. Run `dialac train` first.")
    return policy.replace(name=TRAINED)


def train(experiment: Experiment, game: Game, workdir: Workdir) -> Policy:
    settings, start = experiment.train, _start(experiment, game)
    if run.finished_policy(workdir.path, settings.steps):
        return trained_policy(experiment, workdir)
    done = run.steps_done(workdir.path)
    seconds = _seconds(settings, game, start, settings.steps - done)
    say(
        f"Training {game.name} from step {done:,} to {settings.steps:,}: "
        f"roughly {duration(seconds)} here. "
        f"Replay takes {replay_bytes(game, settings) / 1e9:.2f} GB. After Ctrl-C, "
        "the same command resumes."
    )
    with progress_bar("train", settings.steps, done) as bar:

        def show(state: Checkpoint) -> None:
            if state.curve:
                bar.set_postfix_str(f"score {state.curve[-1]['score']:,.0f}", refresh=False)
            bar.update(min(state.step, settings.steps) - bar.n)

        options: Any = {
            "seed": experiment.seed,
            "preprocessing": experiment.preprocessing,
            "progress": show,
        }
        run.train(game.task_id, workdir.path, settings, start, **options)
    say(f"The trained policy is {workdir.path / run.POLICY_FILE}")
    return trained_policy(experiment, workdir)


def _load(source: str, experiment: Experiment, game: Game) -> Policy:
    return load_policy(source, game.task_id, **dataclasses.asdict(experiment.imported))


def _start(experiment: Experiment, game: Game) -> Architecture | Policy:
    if source := experiment.config["start_from"]:
        return _load(source, experiment, game)
    if game.is_atari:
        return experiment.network
    return dataclasses.replace(experiment.network, convolutions=(), centred=False, gain=1.0)


def _outline(architecture: Architecture, game: Game) -> Policy:
    """A policy with the shapes of its weights only."""
    return jax.eval_shape(
        lambda: new_policy(jax.random.key(0), architecture, game.obs_shape, game.actions)
    )


def _seconds(
    settings: TrainSettings, game: Game, start: Architecture | Policy, steps: int
) -> float:
    network = start.architecture if isinstance(start, Policy) else start
    cores = len(usable_cores()) ** 0.7
    flops = cost.CORE_FLOPS * cores if on_cpu() else cost.ACCELERATOR_FLOPS
    return cost.training_cost(settings, game, steps).seconds(game, network, cores, flops)
