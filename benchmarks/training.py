"""Steps a second beside Stable-Baselines3's DQN: the same network, batch and replay a step.

Ours does Double DQN's third forward pass, which Stable-Baselines3 does not.
"""

import ale_py
import gymnasium
import jax
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack

import dialac_jax as dx
from benchmarks.common import Way, side_by_side
from benchmarks.figures import record
from dialac_jax.devices import on_cpu
from dialac_jax.envs.resolve import find_game
from dialac_jax.training.learner import new_learner
from dialac_jax.training.loop import training_steps

GAME, STEPS, REPEATS = "RoadRunner", 512, 5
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


def baselines_way(envs, vec_env_cls=None):
    """Each call trains further."""
    agent = baselines_agent(
        GAME,
        envs,
        vec_env_cls,
        train_freq=max(4 // envs, 1),
        gradient_steps=max(envs // 4, 1),
        buffer_size=10_000,
        learning_starts=STEPS // 2,
        exploration_fraction=1e-6,
    )
    return Way(lambda: agent.learn(STEPS, reset_num_timesteps=False), STEPS)


def our_way(envs):
    game, network = find_game(GAME), dx.Architecture(head="plain")
    policy = dx.new_policy(jax.random.key(0), network, actions=game.actions)
    settings = dx.TrainSettings(
        envs=envs,
        batch_size=32,
        samples_per_step=8.0,
        optimizer="adam",
        return_steps=1,
        weight_decay=0.0,
        capacity_steps=10_000,
        warmup_steps=STEPS // 2,
    )
    run = training_steps(game, policy, settings, new_learner(settings, policy.params), seed=0)
    return Way(lambda: [next(run).step for _ in range(STEPS // envs)], STEPS)


def rows():
    ours = [our_way(envs) for envs in ((4, 16) if on_cpu() else (16,))]
    theirs = [baselines_way(*setup) for setup in THEIR_ENVS]
    yield side_by_side("Training steps", ours, "Stable-Baselines3", theirs, REPEATS)


if __name__ == "__main__":
    record("training", rows(), "torch", "stable-baselines3")
