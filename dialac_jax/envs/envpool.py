"""The adapter to EnvPool, which is imported only when a game is needed."""

import dataclasses
import functools
import importlib.metadata
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from dialac_jax.envs.interface import WHOLE_GAME_STEPS, Environment, Pool, Step, read_spaces
from dialac_jax.errors import DialacError
from dialac_jax.files import Json
from dialac_jax.host import usable_cores

# ViZDoom's actions are otherwise a vector of buttons.
_FAMILY_OPTIONS: dict[str, Json] = {"envpool.vizdoom": {"use_combined_action": True}}


@functools.cache
def library() -> Any:
    import envpool

    # Gymnasium remarks on the float64 bounds that EnvPool gives it, at every new pool.
    warnings.filterwarnings("ignore", ".*precision lowered by casting", module="gymnasium")
    return envpool


def families() -> dict[str, str]:
    """The module of each task, such as "envpool.atari"."""
    return {task: module for task, (module, *_) in library().registration.registry.specs.items()}


@dataclasses.dataclass(frozen=True, kw_only=True)
class EnvPoolTask(Environment):
    task_id: str
    options: Json = dataclasses.field(hash=False)

    def open(self, seeds: Sequence[int], max_steps: int) -> Pool:
        return EnvPoolPool(self, seeds, max_steps)

    def identity(self) -> Json:
        return {"task": self.task_id, "envpool": importlib.metadata.version("envpool")}

    @property
    def game(self) -> str:
        return self.name

    @property
    def runs_in_background(self) -> bool:
        return self.obs.is_pixels


def describe_task(task_id: str, **options: Any) -> Json:
    """The fields of an `EnvPoolTask`."""
    options |= _FAMILY_OPTIONS.get(families()[task_id], {})
    try:
        spec = library().make_spec(task_id, **options)
    except (ImportError, RuntimeError) as error:
        raise DialacError(f"EnvPool cannot set up {task_id}: {error}") from error
    if spec.config.max_num_players > 1:
        raise DialacError(f"{task_id} has several players, and an agent here plays alone.")
    return read_spaces(task_id, spec.observation_space, spec.action_space) | {
        "name": task_id,
        "max_steps": min(spec.config.max_episode_steps, WHOLE_GAME_STEPS),
        "task_id": task_id,
        "options": options,
    }


class EnvPoolPool(Pool):
    def __init__(self, task: EnvPoolTask, seeds: Sequence[int], max_steps: int) -> None:
        self._pool = library().make_gymnasium(
            task.task_id,
            num_envs=len(seeds),
            num_threads=min(len(seeds), len(usable_cores())),
            seed=list(seeds),
            max_episode_steps=max_steps,
            **task.options,
        )
        obs, info = self._pool.reset()
        self._dtype = task.dtype
        self._lives = np.array(info.get("lives", np.zeros(len(seeds))))
        self.first_obs = np.asarray(obs, self._dtype)

    def send(self, actions: np.ndarray, which: np.ndarray | None = None) -> None:
        self._pool.send(actions, which)

    def receive(self) -> Step:
        obs, reward, terminated, truncated, info = self._pool.recv()
        which = info["env_id"]
        game_over = info.get("terminated", terminated).astype(bool)
        lives = info.get("lives", self._lives[which])
        life_lost = lives < self._lives[which]
        self._lives[which] = lives
        obs = np.asarray(obs, self._dtype)
        return Step(obs, np.array(reward), life_lost, game_over, truncated & ~game_over)
