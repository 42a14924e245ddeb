"""The one adapter to EnvPool, which is imported only when a game is needed."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dialac_jax.errors import DialacError, unknown
from dialac_jax.host import usable_cores
from dialac_jax.names import game_key
from dialac_jax.policy.policy import Limits, Policy, Preprocessing

WHOLE_GAME_STEPS = 27_000  # Thirty minutes of Atari, the usual cap.


class Game(NamedTuple):
    """What a network needs to know of an environment."""

    name: str
    task_id: str
    obs_shape: tuple[int, ...]
    actions: int
    is_atari: bool
    limits: Limits | None
    max_steps: int


class Step(NamedTuple):
    """What followed one action in each environment.

    When a game has `ended`, `obs` is its final frame. The next call only starts a new game: it
    drops the action and pays nothing, so it is not a transition.
    """

    obs: np.ndarray
    reward: np.ndarray  # In game points, never clipped.
    life_lost: np.ndarray
    game_over: np.ndarray
    out_of_time: np.ndarray

    @property
    def ended(self) -> np.ndarray:
        return self.game_over | self.out_of_time


@functools.cache
def find_game(name: str) -> Game:
    """Looks a game up by any usual spelling. Version suffixes never change the preprocessing."""
    envpool = _envpool()
    specs = envpool.registration.registry.specs
    atari = {task for task, (module, *_) in specs.items() if module == "envpool.atari"}
    # Later entries win: the newest version of a task, and Atari over a namesake.
    ordered = sorted(specs, key=lambda task: (task in atari, task))
    by_key = {game_key(task): task for task in ordered}
    task_id = name if name in specs else by_key.get(game_key(name))
    if task_id is None:
        raise unknown("game", name, (task.removesuffix("-v5") for task in atari))
    spec = envpool.make_spec(task_id)
    space, action_space, is_atari = spec.observation_space, spec.action_space, task_id in atari
    if not hasattr(action_space, "n"):
        raise DialacError(f"{task_id} has no discrete set of actions, which Q-learning needs.")
    if not is_atari and len(space.shape or ()) != 1:
        raise DialacError(f"{task_id} is neither an Atari game nor observed as one vector.")
    return Game(
        task_id.removesuffix("-v5") if is_atari else task_id,
        task_id,
        tuple(space.shape),
        int(action_space.n),
        is_atari,
        None if is_atari else (tuple(space.low.tolist()), tuple(space.high.tolist())),
        min(spec.config.max_episode_steps, WHOLE_GAME_STEPS),
    )


def check_plays(policy: Policy, game: Game) -> None:
    """Refuses a policy that was made for another game, even one with as many actions."""
    if policy.game and game_key(policy.game) != game_key(game.name):
        raise DialacError(f"The policy {policy.name} plays {policy.game}, not {game.name}.")
    if (policy.obs_shape, policy.actions) != (game.obs_shape, game.actions):
        raise DialacError(
            f"The policy {policy.name} maps {policy.obs_shape} to {policy.actions} actions, but "
            f"{game.name} has observations of shape {game.obs_shape} and {game.actions} actions."
        )


class Pool:
    """Environments that step together, one for each seed. A new pool always starts new games."""

    def __init__(
        self,
        game: Game,
        seeds: Sequence[int],
        max_steps: int,
        preprocessing: Preprocessing = Preprocessing(),
    ) -> None:
        atari = {
            "frame_skip": preprocessing.frame_skip,
            "noop_max": preprocessing.noop_max,
            "use_fire_reset": preprocessing.fire_reset,
            "repeat_action_probability": preprocessing.sticky_probability,
            # The learner clips rewards and cuts returns itself, so that a game is always a game.
            "reward_clip": False,
            "episodic_life": False,
        }
        self._pool = _envpool().make_gymnasium(
            game.task_id,
            num_envs=len(seeds),
            num_threads=min(len(seeds), len(usable_cores())),
            seed=list(seeds),
            max_episode_steps=max_steps,
            **(atari if game.is_atari else {}),
        )
        self.first_obs, info = self._pool.reset()
        self._lives = np.array(info.get("lives", np.zeros(len(seeds))))

    def send(self, actions: np.ndarray, which: np.ndarray | None = None) -> None:
        """Starts a step in the environments `which`, or in all, and returns at once."""
        self._pool.send(actions, which)

    def receive(self) -> Step:
        """Waits for the step that `send` started."""
        obs, reward, terminated, truncated, info = self._pool.recv()
        which = info["env_id"]
        game_over = info.get("terminated", terminated).astype(bool)
        lives = info.get("lives", self._lives[which])
        life_lost = lives < self._lives[which]
        self._lives[which] = lives
        return Step(obs, reward, life_lost, game_over, truncated & ~game_over)

    def step(self, actions: np.ndarray, which: np.ndarray | None = None) -> Step:
        self.send(actions, which)
        return self.receive()


@functools.cache
def _envpool() -> Any:
    import envpool

    # Gymnasium remarks on the float64 bounds that EnvPool gives it, at every new pool.
    warnings.filterwarnings("ignore", ".*precision lowered by casting", module="gymnasium")
    return envpool
