"""Steps a second beside Stable-Baselines3's DQN: the same network, batch and replay a step.

Ours does Double DQN's third forward pass, which Stable-Baselines3 does not.
"""

import dataclasses
import time

import ale_py
import gymnasium
import jax
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack

import dialac_jax as dx
from benchmarks.common import beside
from benchmarks.figures import record
from dialac_jax.devices import on_cpu
from dialac_jax.envs.resolve import find_game
from dialac_jax.training.learner import new_learner
from dialac_jax.training.loop import training_steps

GAME, WARMUP_STEPS, TIMED_STEPS = "RoadRunner", 1024, 2048
THEIR_ENVS = ((1,), (8,), (8, SubprocVecEnv))

# The RL Baselines3 Zoo's settings for Atari: batches of 32 every 4 steps, so 8 samples a step.
ZOO = {
    "buffer_size": 100_000,
    "learning_rate": 1e-4,
    "batch_size": 32,
    "learning_starts": 100_000,
    "target_update_interval": 1000,
    "train_freq": 4,
    "gradient_steps": 1,
    "exploration_fraction": 0.1,
    "exploration_final_eps": 0.01,
}

gymnasium.register_envs(ale_py)


def baselines_agent(game, envs=1, vec_env_cls=None, **changes):
    env = make_atari_env(f"{game}NoFrameskip-v4", n_envs=envs, seed=0, vec_env_cls=vec_env_cls)
    return DQN("CnnPolicy", VecFrameStack(env, 4), seed=0, **(ZOO | changes))


def baselines_rate(envs, vec_env_cls=None):
    changes = {
        "buffer_size": 10_000,
        "learning_starts": WARMUP_STEPS // 2,
        "exploration_fraction": 1e-6,
    }
    agent = baselines_agent(
        GAME,
        envs,
        vec_env_cls,
        train_freq=max(4 // envs, 1),
        gradient_steps=max(envs // 4, 1),
        **changes,
    )
    agent.learn(WARMUP_STEPS)
    start = time.perf_counter()
    agent.learn(TIMED_STEPS, reset_num_timesteps=False)
    seconds = time.perf_counter() - start
    agent.env.close()
    return TIMED_STEPS / seconds


def our_rate(architecture, settings):
    game = find_game(GAME)
    policy = dx.new_policy(jax.random.key(0), architecture, actions=game.actions)
    warmup, timed = WARMUP_STEPS, TIMED_STEPS
    settings = dataclasses.replace(settings, steps=warmup + timed, warmup_steps=warmup // 2)
    for progress in training_steps(
        game, policy, settings, new_learner(settings, policy.params), seed=0
    ):
        if progress.step == warmup:
            start = time.perf_counter()
    return timed / (time.perf_counter() - start)


def rows():
    same = {
        "batch_size": 32,
        "samples_per_step": 8.0,
        "optimizer": "adam",
        "return_steps": 1,
        "weight_decay": 0.0,
    }
    ours = [
        our_rate(dx.Architecture(head="plain"), dx.TrainSettings(envs=envs, **same))
        for envs in ((4, 16) if on_cpu() else (16,))
    ]
    theirs = [baselines_rate(*setup) for setup in THEIR_ENVS]
    yield beside("Training steps", max(ours), "Stable-Baselines3", max(theirs))


if __name__ == "__main__":
    record("training", rows(), "torch", "stable-baselines3")
