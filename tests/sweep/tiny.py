"""A sweep of CartPole that takes seconds, and a shift that fails or stalls on demand."""

import os
import time
from pathlib import Path

from ml_collections import ConfigDict

import dialac_jax as dx
from dialac_jax.stages.conditions import condition
from dialac_jax.stages.config import load_config


def fragile(broken="", stalled=""):
    """While the file `broken` exists it fails, and while `stalled` does it waits."""

    def transform(key, obs):
        if broken and Path(broken).exists():
            raise RuntimeError("the sensor is unplugged")
        while stalled and Path(stalled).exists():
            Path(stalled).write_text(str(os.getpid()))
            time.sleep(0.2)
        return obs + 0.01

    return dx.shifts.shift(transform)


def get_config():
    config = load_config("smoke")
    config.network.shared = (8,)
    config.train.update(steps=600, optimizer="adam")
    config.evaluate.update(controls=False, episodes=4)
    config.diagnose.monitor = False
    config.conditions = ConfigDict({"fragile": condition(fragile, ("closed_loop",))})
    config.sweep.games = ("CartPole",)
    return config
