"""EnvPool's Atari games, with the parts of a `Preprocessing` that EnvPool lacks."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from dialac_jax.agent.preprocessing import Preprocessing
from dialac_jax.agent.spec import ObsSpec
from dialac_jax.envs.envpool import EnvPoolPool, EnvPoolTask, describe_task
from dialac_jax.envs.interface import Pool, Step
from dialac_jax.errors import DialacError
from dialac_jax.files import Json

SCREEN = (210, 160)

# FIRE is action 1, but in these minimal sets. EnvPool does not name a game's actions.
_FIRE_COMES_FIRST = {"Backgammon", "VideoCheckers"}
_WITHOUT_FIRE = {
    "Asterix", "CrazyClimber", "Freeway", "Frogger", "JourneyEscape", "Koolaid", "KungFuMaster",
    "LostLuggage", "MsPacman", "Pacman", "Skiing", "Surround", "Tutankham",
}  # fmt: skip


@dataclasses.dataclass(frozen=True, kw_only=True)
class Atari(EnvPoolTask):
    preprocessing: Preprocessing

    def open(self, seeds: Sequence[int], max_steps: int) -> Pool:
        return _AtariPool(self, seeds, max_steps)

    def identity(self) -> Json:
        return super().identity() | self.preprocessing.stored()

    def preprocessed(self, preprocessing: Preprocessing) -> "Atari":
        return atari(self.task_id, preprocessing)

    @property
    def fire(self) -> int | None:
        """The emulator's index of FIRE."""
        if self.preprocessing.full_action_space:
            return 1
        return None if self.name in _WITHOUT_FIRE else int(self.name not in _FIRE_COMES_FIRST)


@functools.cache
def atari(task_id: str, preprocessing: Preprocessing = Preprocessing()) -> Atari:
    height, width = SCREEN if preprocessing.crop else preprocessing.size
    fields = describe_task(
        task_id,
        frame_skip=preprocessing.frame_skip,
        noop_max=preprocessing.noop_max,
        use_fire_reset=preprocessing.fire_reset,
        repeat_action_probability=preprocessing.sticky_probability,
        full_action_space=preprocessing.full_action_space,
        img_height=height,
        img_width=width,
        stack_num=1 if preprocessing.crop else preprocessing.stack,
        # The learner clips rewards and cuts returns itself, so that a game is always a game.
        reward_clip=False,
        episodic_life=False,
    )
    name, subset = task_id.removesuffix("-v5"), preprocessing.action_subset
    if subset and max(subset) >= fields["actions"]:
        raise DialacError(
            f"preprocessing.action_subset names action {max(subset)}, but {name} has only "
            f"{fields['actions']}, counted from 0."
        )
    fields |= {
        "name": name,
        "obs": ObsSpec((preprocessing.stack, *preprocessing.size), "chw"),
        "actions": len(subset) if subset else fields["actions"],
        "stack": preprocessing.stack,
    }
    return Atari(**fields, preprocessing=preprocessing)


class _AtariPool(EnvPoolPool):
    def __init__(self, game: Atari, seeds: Sequence[int], max_steps: int) -> None:
        super().__init__(game, seeds, max_steps)
        self._preprocessing = game.preprocessing
        self._buttons = np.array(game.preprocessing.action_subset or range(game.actions), np.int32)
        self._fire = game.fire if game.preprocessing.fire_after_life else None
        self._everyone = self._stepping = np.arange(len(seeds))
        self._has_lost_life = np.zeros(len(seeds), bool)
        self._has_ended = np.zeros(len(seeds), bool)
        if game.preprocessing.crop:
            self.first_obs = np.repeat(self._cropped(self.first_obs), game.stack, axis=1)
            self._stacks = self.first_obs.copy()

    def send(self, actions: np.ndarray, which: np.ndarray | None = None) -> None:
        self._stepping = self._everyone if which is None else which
        pressed = self._buttons[actions]
        if self._fire is not None:
            pressed[self._has_lost_life[self._stepping]] = self._fire
        super().send(pressed, which)

    def receive(self) -> Step:
        step, which = super().receive(), self._stepping
        if self._preprocessing.crop:
            newest, is_new_game = self._cropped(step.obs), self._has_ended[which]
            stacks = np.concatenate([self._stacks[which, 1:], newest], axis=1)
            stacks[is_new_game] = newest[is_new_game]  # As EnvPool fills a new stack.
            self._stacks[which] = stacks
            step = step._replace(obs=stacks)
        self._has_lost_life[which], self._has_ended[which] = step.life_lost, step.ended
        return step

    def _cropped(self, screens: np.ndarray) -> np.ndarray:
        assert self._preprocessing.crop
        top, bottom, left, right = self._preprocessing.crop
        height, width = self._preprocessing.size
        rows = _area_weights(top, bottom, height, SCREEN[0])
        columns = _area_weights(left, right, width, SCREEN[1])
        return np.rint(rows @ screens.astype(np.float32) @ columns.T).astype(np.uint8)


@functools.cache
def _area_weights(start: int, stop: int, size: int, screen_side: int) -> np.ndarray:
    """The share of each of `size` new pixels that each pixel of the screen covers."""
    edges, pixels = np.linspace(start, stop, size + 1)[:, None], np.arange(screen_side)
    overlap = np.minimum(edges[1:], pixels + 1) - np.maximum(edges[:-1], pixels)
    return (np.maximum(overlap, 0) * size / (stop - start)).astype(np.float32)
