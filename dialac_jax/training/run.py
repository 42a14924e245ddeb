"""A training run in a folder: it validates, checkpoints, resumes and leaves a policy."""

import contextlib
import dataclasses
import json
import signal
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import numpy as np

from dialac_jax import files
from dialac_jax.agent.agent import LOGITS
from dialac_jax.agent.preprocessing import Preprocessing
from dialac_jax.envs.interface import Environment
from dialac_jax.envs.loading import fitted
from dialac_jax.envs.resolve import EnvLike, as_env, pair_up
from dialac_jax.errors import DialacError
from dialac_jax.files import Json, PathLike
from dialac_jax.play import seeds
from dialac_jax.play.rollout import rollout
from dialac_jax.policy.file import read_policy_file, save_policy
from dialac_jax.policy.history import trained_steps, training_curve
from dialac_jax.policy.network import Architecture
from dialac_jax.policy.policy import Policy, fields_for, new_policy
from dialac_jax.provenance import Provenance, digest
from dialac_jax.statistics.correlation import spearman
from dialac_jax.training.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from dialac_jax.training.learner import new_learner
from dialac_jax.training.loop import Diverged, mean_frame, training_steps
from dialac_jax.training.replay import check_fits
from dialac_jax.training.revival import check_revivable
from dialac_jax.training.settings import SMALL_NETWORK, TrainSettings, network_for

POLICY_FILE, CHECKPOINT_FILE, CURVE_FILE = (
    "policy.safetensors",
    "checkpoint.safetensors",
    "curve.csv",
)
CHECKPOINT_SECONDS = 60.0
_ABOUT_THE_RUN = ("event", "seconds", "device", "curve")  # In a history, beside the recipe.


def train(
    game: EnvLike,
    folder: PathLike,
    settings: TrainSettings = TrainSettings(),
    start: Architecture | Policy = SMALL_NETWORK,
    *,
    seed: int = 0,
    preprocessing: Preprocessing = Preprocessing(),
    progress: Callable[[Checkpoint], object] = lambda state: None,
) -> Policy:
    """Trains a policy, or takes up the run that `folder` holds.

    Ctrl-C and SIGTERM save a checkpoint first. Calling again with more `steps` extends the run;
    any other change is refused.

    Args:
        game: any environment that `rollout` takes.
        start: the architecture of a new network, or a policy to go on from.
        preprocessing: for a new network. A policy brings its own.
        progress: sees the run's state after every step.
    """
    env, folder = as_env(game), Path(folder)
    if isinstance(start, Policy):
        _, env = pair_up(start, env)
    else:
        env = env.preprocessed(preprocessing)
        start = network_for(env.obs, start) if start.convolutions else start
    recipe = check_run(env, folder, settings, start, seed, preprocessing)
    if finished := finished_policy(folder, settings.steps):
        return finished
    check_fits(env, settings)
    resuming = (folder / CHECKPOINT_FILE).exists()
    policy = first_policy(env, start, seed, preprocessing)
    state = Checkpoint(recipe, 0, 0.0, [], new_learner(settings, policy.params))
    if resuming:
        state = load_checkpoint(folder / CHECKPOINT_FILE, state.learner)._replace(recipe=recipe)
    try:
        state = _learn(env, folder, policy, settings, seed, state, progress)
    except Diverged as error:
        kept = f"The last good checkpoint is {folder / CHECKPOINT_FILE}."
        raise Diverged(f"{error} {kept} Try a lower train.learning_rate in a new folder.") from None
    entry = {
        "event": "training",
        **recipe,
        "seconds": round(state.seconds),
        "device": jax.devices()[0].device_kind,
        "curve": state.curve,
    }
    history = json.dumps([*policy.history, entry])
    _keep_earlier_policy(folder)
    save_policy(
        policy.replace(params=state.learner.params, history_json=history), folder / POLICY_FILE
    )
    return read_policy_file(folder / POLICY_FILE)


def first_policy(
    env: Environment, start: Architecture | Policy, seed: int, preprocessing: Preprocessing
) -> Policy:
    if isinstance(start, Policy):
        return fitted(start, env)
    key = jax.random.key(seeds.stream(seed, "training").emulator_seed)
    about = {"game": env.game, "preprocessing": preprocessing, **fields_for(env.obs)}
    policy = new_policy(key, start, env.obs.shape, env.actions, **about)
    if start.centred:
        return policy.replace(params={**policy.params, "mean_frame": mean_frame(env, policy, seed)})
    return policy


def check_run(
    env: Environment,
    folder: Path,
    settings: TrainSettings,
    start: Architecture | Policy,
    seed: int,
    preprocessing: Preprocessing,
) -> Json:
    """Returns the run's recipe. Refuses one that would spoil what the folder holds."""
    if isinstance(start, Policy):
        if type(start) is not Policy:
            raise DialacError(f"Training would skip what {type(start).__name__} adds to a Policy.")
        if start.outputs == LOGITS:
            raise DialacError(f"{start.name} is an actor, and Q-learning cannot go on from logits.")
        fitted(start, env)
        origin: Json = {"from_policy": start.digest()}
    else:
        origin = {
            "network": start.stored(),
            "preprocessing": preprocessing.stored(),
        }
    if settings.revival_period_steps:
        check_revivable(start.architecture if isinstance(start, Policy) else start)
    # A game of EnvPool is known by its name, and a user's own by how it plays.
    world = {"game": env.name}
    if not env.game:
        world["environment"] = digest(env.identity() | {"source": None})
    recipe = {**world, "seed": seed, **origin, "train": dataclasses.asdict(settings)}
    recipe = json.loads(json.dumps(recipe))
    wanted, (held, done) = _provenance(recipe), _held(folder)
    if held and (differences := held.differences(wanted)):
        name, (before, now) = next(iter(differences.items()))
        raise DialacError(
            f"{folder} was trained with {name}={before}, not {now}. Only "
            "train.steps may grow there: keep that setting, or choose a new work directory."
        )
    if held and settings.steps < done:
        raise DialacError(
            f"{folder} has trained {done} steps, so train.steps must be at least that."
        )
    if not finished_policy(folder, settings.steps):
        _check_can_go_on(folder)
    return recipe


def finished_policy(folder: Path, steps: int) -> Policy | None:
    """The folder's policy, once `check_run` has found it to be of the wanted recipe."""
    if not (folder / POLICY_FILE).exists():
        return None
    policy = read_policy_file(folder / POLICY_FILE)
    return policy if trained_steps(policy.history[-1:]) == steps else None


def steps_done(folder: Path) -> int:
    path = folder / CHECKPOINT_FILE
    return files.load_header(path, "checkpoint")["step"] if path.exists() else 0


def _provenance(recipe: Json) -> Provenance:
    """Our code is no part of it: an edit must not cost hours of training."""
    # A setting that is not recorded was at its default.
    settings = dataclasses.asdict(TrainSettings()) | recipe["train"]
    steps = settings.pop("steps")
    return Provenance(recipe | {"train": settings}, steps)


def _held(folder: Path) -> tuple[Provenance | None, int]:
    """The training that the folder holds, if any, and the steps of it that are done."""
    if (folder / CHECKPOINT_FILE).exists():
        try:
            header = files.load_header(folder / CHECKPOINT_FILE, "checkpoint")
            held = _provenance(header["recipe"])
            return held, min(header["step"], held.amount or 0)
        except files.Damaged:
            if not (folder / POLICY_FILE).exists():
                raise
    if not (folder / POLICY_FILE).exists():
        return None, 0
    last, *_ = read_policy_file(folder / POLICY_FILE).history[-1:] or [{}]
    if last.get("event") != "training":
        raise DialacError(f"{folder} holds another policy. Choose a new work directory.")
    held = _provenance({name: x for name, x in last.items() if name not in _ABOUT_THE_RUN})
    return held, held.amount or 0


def _check_can_go_on(folder: Path) -> None:
    if (folder / CHECKPOINT_FILE).exists():
        files.load_arrays(folder / CHECKPOINT_FILE, "checkpoint")
    elif (folder / POLICY_FILE).exists():
        raise DialacError(
            f"{folder} has a policy and no checkpoint. To train it further, give it as "
            "start_from in a new work directory."
        )
    elif (folder / CURVE_FILE).exists():
        raise DialacError(f"{folder / CURVE_FILE} would be overwritten. Choose another folder.")


def _keep_earlier_policy(folder: Path) -> None:
    if (path := folder / POLICY_FILE).exists():
        steps = trained_steps(read_policy_file(path).history[-1:])
        files.write_atomically(path.with_stem(f"policy-{steps}"), path.read_bytes())


def _learn(
    env: Environment,
    folder: Path,
    policy: Policy,
    settings: TrainSettings,
    seed: int,
    state: Checkpoint,
    progress: Callable[[Checkpoint], object],
) -> Checkpoint:
    def save(state: Checkpoint) -> float:
        save_checkpoint(folder / CHECKPOINT_FILE, state)
        if curve := training_curve(policy.history) + state.curve:
            files.write_csv(folder / CURVE_FILE, curve)
        return time.monotonic()

    earlier, scores = trained_steps(policy.history), []
    saved_at = save(state)
    began_at = saved_at - state.seconds
    with _deferred_signals() as received:
        for now in training_steps(env, policy, settings, state.learner, seed, state.step, earlier):
            scores += list(now.scores)
            state = state._replace(
                step=now.step, learner=now.learner, seconds=time.monotonic() - began_at
            )
            validates = settings.is_due(now.step, settings.validation_period_steps)
            validates |= now.step >= settings.steps
            if validates:
                point = _validate(
                    policy.replace(params=now.learner.params), env, settings, seed, scores
                )
                state = state._replace(curve=[*state.curve, {"step": earlier + now.step, **point}])
                scores = []
            if validates or received or time.monotonic() - saved_at > CHECKPOINT_SECONDS:
                saved_at = save(state)
            progress(state)
            if received:
                raise (
                    KeyboardInterrupt
                    if received[0] == signal.SIGINT
                    else SystemExit(128 + received[0])
                )
    return state


def _validate(
    policy: Policy,
    env: Environment,
    settings: TrainSettings,
    seed: int,
    training_scores: list[float],
) -> Json:
    trace = rollout(
        policy,
        env,
        episodes=settings.validation_games,
        max_steps=min(settings.validation_max_steps, env.max_steps),
        seed=seed,
        purpose="validation",
    )
    rho = np.asarray(
        jax.vmap(spearman)(trace.measured.advantage, trace.measured.grad_norm, trace.mask)
    )
    return {
        "score": _mean(trace.scores),
        "spearman": _mean(rho[~np.isnan(rho)]),
        "training_score": _mean(np.array(training_scores)),
    }


def _mean(values: np.ndarray) -> float | None:
    return round(float(values.mean()), 4) if len(values) else None


@contextlib.contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Notes the first Ctrl-C or SIGTERM, so that the caller can save. A second one acts at once."""
    received: list[int] = []
    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if on_main_thread else ()

    def note(number: int, frame: object) -> None:
        received.append(number)
        restore()

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        restore()
