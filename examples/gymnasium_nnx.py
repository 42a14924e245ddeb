"""An experiment file for a Flax NNX actor in a Gymnasium environment of your own.

    dialac run --config examples/gymnasium_nnx.py

Any other experiment takes the same two functions as flags:

    dialac run --config smoke --env examples/gymnasium_nnx.py:make_env \
        --policy examples/gymnasium_nnx.py:make_agent
"""

import gymnasium
import jax
import optax
from flax import nnx

import dialac_jax as dx
from dialac_jax.stages.conditions import condition
from dialac_jax.stages.config import default_config


def make_env():
    env = gymnasium.make("CartPole-v1")
    env.unwrapped.force_mag = 5.0  # A weaker motor than usual.
    return env


def make_agent():
    """You would load a checkpoint here. This actor learns to copy a simple controller."""
    rngs = nnx.Rngs(0)
    actor = nnx.Sequential(nnx.Linear(4, 32, rngs=rngs), nnx.tanh, nnx.Linear(32, 2, rngs=rngs))
    optimizer = nnx.Optimizer(actor, optax.adam(0.02), wrt=nnx.Param)
    states = 0.2 * jax.random.normal(jax.random.key(1), (1024, 4))
    pushes = (states @ jax.numpy.array([0.1, 0.3, 3.0, 1.0]) > 0).astype(int)

    @nnx.jit
    def learn(actor, optimizer):
        def loss(actor):
            return optax.softmax_cross_entropy_with_integer_labels(actor(states), pushes).mean()

        optimizer.update(actor, nnx.grad(loss)(actor))

    for _ in range(100):
        learn(actor, optimizer)
    # A module that gives Q-values could be returned as it is.
    return dx.Agent(lambda actor, obs: actor(obs), actor, outputs="logits")


def get_config():
    config = default_config()
    config.env, config.policy = f"{__file__}:make_env", f"{__file__}:make_agent"
    # A vector has no default budget, and no blur.
    config.conditions = {
        "pgd": condition("pgd", epsilon=(0.01, 0.1)),
        "noise": condition("noise", size=0.1),
        "minimal_l2": condition("minimal_l2", ("offline",)),
    }
    return config
