"""A new attack built from our parts, in an experiment file of its own.

dialac run --game TimePilot --policy TimePilot --config examples/new_attack.py
"""

import optax
from dialac_jax.experiments import smoke

from dialac_jax import attacks
from dialac_jax.stages.conditions import condition


def adam_ascent(epsilon=2 / 255, steps=5):
    """Signed steps along Adam's direction, to shrink the best action's lead over the mean."""

    def objective(target, q):
        return q.mean() - q[target.action]

    ball, aim = attacks.Ball.checked(epsilon, uint8=False), attacks.Aim(objective, score=objective)
    return attacks.signed_ascent(ball, steps, 0.5, direction=optax.scale_by_adam(), aim=aim)


def get_config():
    config = smoke.get_config()  # Or `default`, for the full size.
    config.conditions.adam_ascent = condition(adam_ascent, modes=("offline",))
    return config
