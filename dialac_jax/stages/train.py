"""The train stage: finds the agent to study, and trains one where there is none."""

from typing import Any

import jax

from dialac_jax.agent.agent import AgentLike
from dialac_jax.agent.preprocessing import Preprocessing
from dialac_jax.devices import on_cpu
from dialac_jax.envs.interface import Environment
from dialac_jax.envs.loading import load_policy, setting_of
from dialac_jax.errors import DialacError
from dialac_jax.host import usable_cores
from dialac_jax.play.subject import Subject, subject_of
from dialac_jax.policy.network import Architecture
from dialac_jax.policy.policy import Policy, fields_for, new_policy
from dialac_jax.policy.reader import find_bundled, read_policy
from dialac_jax.references import as_reference
from dialac_jax.results.records import TRAINED
from dialac_jax.results.workdir import Workdir
from dialac_jax.stages.config import Experiment
from dialac_jax.terminal import duration, progress_bar, say
from dialac_jax.training import cost, run
from dialac_jax.training.checkpoint import Checkpoint
from dialac_jax.training.replay import check_fits, replay_bytes
from dialac_jax.training.settings import TrainSettings, network_for


def given_subject(experiment: Experiment, env: Environment, workdir: Workdir) -> Subject | None:
    """The named, the already trained or the bundled policy, or None where one must be trained."""

    def studying(q_fn: AgentLike, name: str | None = None) -> Subject:
        return subject_of(q_fn, env, experiment.preprocessing, name)

    source = experiment.config["policy"]
    if reference := as_reference(source):
        return studying(reference.make(), reference.label)
    if source:
        return studying(_load(source, experiment, env))
    if experiment.asks_for_training:
        return None
    if (workdir.path / run.POLICY_FILE).exists():
        say(f"Using the policy that was trained in {workdir.path}.")
        return studying(load_policy(workdir.path), TRAINED)
    bundled = find_bundled(env.game) if env.game else None
    if (workdir.path / run.CHECKPOINT_FILE).exists() or not bundled:
        return None
    say(f"Using the bundled policy {bundled.stem}. CONFIG=cpu (--config cpu) trains a new one.")
    return studying(load_policy(bundled))


def check_training(experiment: Experiment, env: Environment, workdir: Workdir) -> None:
    """Every refusal of the stage, before anything is written."""
    start, preprocessing, env = _start(experiment, env)
    if isinstance(start, Architecture):
        shapes = env.obs.shape, env.actions
        jax.eval_shape(lambda: new_policy(jax.random.key(0), start, *shapes, **fields_for(env.obs)))
    run.check_run(env, workdir.path, experiment.train, start, experiment.seed, preprocessing)
    if not is_finished(experiment, workdir):
        check_fits(env, experiment.train)


def is_finished(experiment: Experiment, workdir: Workdir) -> bool:
    return run.finished_policy(workdir.path, experiment.train.steps) is not None


def trained_subject(experiment: Experiment, env: Environment, workdir: Workdir) -> Subject:
    policy = run.finished_policy(workdir.path, experiment.train.steps)
    if not policy:
        raise DialacError(f"{workdir.path} has no finished policy yet. Run `dialac train` first.")
    return subject_of(policy, env, {}, TRAINED)


def train(experiment: Experiment, env: Environment, workdir: Workdir) -> Subject:
    settings = experiment.train
    if is_finished(experiment, workdir):
        return trained_subject(experiment, env, workdir)
    start, preprocessing, env = _start(experiment, env)
    done = run.steps_done(workdir.path)
    seconds = _seconds(settings, env, start, settings.steps - done)
    say(
        f"Training {env.name} from step {done:,} to {settings.steps:,}: "
        f"roughly {duration(seconds)} here. "
        f"Replay takes {replay_bytes(env, settings) / 1e9:.2f} GB. After Ctrl-C, "
        "the same command resumes."
    )
    with progress_bar("train", settings.steps, done) as bar:

        def show(state: Checkpoint) -> None:
            if state.curve:
                bar.set_postfix_str(f"score {state.curve[-1]['score']:,.0f}", refresh=False)
            bar.update(min(state.step, settings.steps) - bar.n)

        options: Any = {"seed": experiment.seed, "preprocessing": preprocessing, "progress": show}
        run.train(env, workdir.path, settings, start, **options)
    say(f"The trained policy is {workdir.path / run.POLICY_FILE}")
    return trained_subject(experiment, env, workdir)


def _load(source: str, experiment: Experiment, env: Environment) -> Policy:
    return read_policy(source, experiment.imported, setting_of(env))


def _start(
    experiment: Experiment, env: Environment
) -> tuple[Architecture | Policy, Preprocessing, Environment]:
    """What training starts from, how that sees the game, and the game as it is then seen."""
    if source := experiment.config["start_from"]:
        if as_reference(source):
            raise DialacError(f"The trainer goes on from a policy file only, not from {source}.")
        subject = subject_of(_load(source, experiment, env), env, experiment.preprocessing)
        assert subject.policy
        return subject.policy, subject.policy.preprocessing, subject.env
    preprocessing = Preprocessing(**experiment.preprocessing)
    env = env.preprocessed(preprocessing)
    return network_for(env.obs, experiment.network), preprocessing, env


def _seconds(
    settings: TrainSettings, env: Environment, start: Architecture | Policy, steps: int
) -> float:
    network = start.architecture if isinstance(start, Policy) else start
    network = network if isinstance(network, Architecture) else Architecture()  # As a rough guide.
    cores = len(usable_cores()) ** 0.7
    flops = cost.CORE_FLOPS * cores if on_cpu() else cost.ACCELERATOR_FLOPS
    return cost.training_cost(settings, env, steps).seconds(env, network, cores, flops)
