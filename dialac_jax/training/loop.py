"""The one training loop: act, store, learn."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dialac_jax.agent.pixels import GREY_LEVELS
from dialac_jax.devices import replicated
from dialac_jax.envs.interface import Environment, Pool
from dialac_jax.errors import DialacError
from dialac_jax.play import seeds
from dialac_jax.policy.network import Architecture, QNetwork
from dialac_jax.policy.policy import Policy
from dialac_jax.training.learner import (
    Learner,
    copied,
    exploration_rate,
    greedy_actions,
    learning_rate,
    shape_reward,
    update,
)
from dialac_jax.training.replay import Replay, gather
from dialac_jax.training.revival import revived
from dialac_jax.training.robustness import ramp
from dialac_jax.training.settings import TrainSettings

_MEAN_FRAME_STEPS = 300
_REVIVAL_STATES = 1024


class TrainingStep(NamedTuple):
    step: int
    learner: Learner
    scores: np.ndarray  # Of the training games that have just ended.


class Diverged(DialacError):
    """The loss is no longer finite."""


def mean_frame(env: Environment, policy: Policy, seed: int) -> np.ndarray:
    """The average frame of a little random play, for a centred network."""
    streams = [seeds.stream(seed, "training", index) for index in range(8)]
    actions = streams[0].rng.integers(env.actions, size=(_MEAN_FRAME_STEPS, len(streams)))
    with env.open([s.emulator_seed for s in streams], env.max_steps) as pool:
        mean = np.mean([pool.step(row).obs.mean(0) for row in actions], axis=0)
    if isinstance(policy.architecture, Architecture) and policy.architecture.convolutions:
        mean = env.obs.planes(mean).mean(0)
    return np.array(mean / GREY_LEVELS if env.dtype == np.uint8 else mean, np.float32)


def training_steps(
    env: Environment,
    policy: Policy,
    settings: TrainSettings,
    learner: Learner,
    seed: int,
    step: int = 0,
    earlier_steps: int = 0,
) -> Iterator[TrainingStep]:
    """Trains from `step` to `settings.steps`, and yields after each step of all environments.

    It takes over `learner`, and each one that it yields is valid until the next.
    Replay starts empty, also on resuming, so the first `warmup_steps` only fill it.

    Args:
        policy: gives the network. The weights are the learner's.
        earlier_steps: what the weights had been trained for before step 0. It moves the
            exploration schedule on, and keeps the games of earlier runs from being played again.
    """
    streams = [
        seeds.stream(seed, "training", index, earlier_steps + step)
        for index in range(settings.envs)
    ]
    with env.open([s.emulator_seed for s in streams], env.max_steps) as pool:
        yield from _steps(
            env, pool, streams[0].rng, policy.network, settings, learner, step, earlier_steps
        )


def _steps(
    env: Environment,
    pool: Pool,
    rng: np.random.Generator,
    network: QNetwork,
    settings: TrainSettings,
    learner: Learner,
    step: int,
    earlier_steps: int,
) -> Iterator[TrainingStep]:
    replay = Replay(env, settings)
    learner = replicated(learner)
    obs, is_final, points = pool.first_obs, np.zeros(settings.envs, bool), np.zeros(settings.envs)
    first_learning_step, samples_owed, updates = step + settings.warmup_steps, 0.0, 0

    while step < settings.steps:
        explores = rng.random(settings.envs) < exploration_rate(settings, earlier_steps + step)
        greedy = np.asarray(greedy_actions(network, learner.params, obs))
        actions = np.where(explores, rng.integers(env.actions, size=settings.envs), greedy)
        pool.send(actions)  # The emulators run while the updates below do.

        if step >= first_learning_step and replay.can_sample:
            samples_owed += settings.samples_per_step * settings.envs
        importance = np.interp(step, (0, settings.steps), (settings.importance_exponent, 1))
        learned = []
        while samples_owed >= settings.batch_size:
            batch = replay.sample(rng, float(importance))
            schedules = learning_rate(settings, step, updates), ramp(settings, step)
            learner, td_errors = update(
                network, settings, learner, replay.frames, batch, *schedules
            )
            learned.append((batch, td_errors))
            samples_owed, updates = samples_owed - settings.batch_size, updates + 1

        result = pool.receive()
        for batch, td_errors in learned:
            errors = np.asarray(td_errors)
            if not np.isfinite(errors).all():
                raise Diverged(f"The loss is not finite at step {step:,}.")
            replay.reprioritize(batch, errors)
        reward = shape_reward(result.reward, settings.rewards)
        replay.add(obs, is_final, actions, reward, result.game_over)
        if settings.life_ends_return and result.life_lost.any():
            replay.end_lives(np.flatnonzero(result.life_lost))
        obs, is_final, points = result.obs, result.ended, points + result.reward
        step += settings.envs
        if _revives(settings, step) and replay.can_sample:
            learner = _revive(network, learner, replay, settings.batch_size, rng)
        if settings.is_due(step, settings.target_period_steps):
            learner = learner._replace(target_params=copied(learner.params))
        yield TrainingStep(step, learner, points[is_final])
        points[is_final] = 0


def _revives(settings: TrainSettings, step: int) -> bool:
    """Never in the last period, so that the final policy has had time to make up for it."""
    period = settings.revival_period_steps
    return 0 < period <= settings.steps - step and settings.is_due(step, period)


def _revive(
    network: QNetwork, learner: Learner, replay: Replay, batch_size: int, rng: np.random.Generator
) -> Learner:
    batches = -(-_REVIVAL_STATES // batch_size)
    slots = np.concatenate([replay.sample(rng, 0).slots for _ in range(batches)])
    states = gather(replay.frames, jnp.asarray(slots), network.obs.shape)
    key = jax.random.key(rng.integers(2**31))
    return learner._replace(params=revived(network, learner.params, states, key))
