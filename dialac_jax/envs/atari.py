"""EnvPool's Atari games, with the parts of a `Preprocessing` that EnvPool lacks."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from dialac_jax.agent.preprocessing import Preprocessing
from dialac_jax.agent.spec import ObsSpec
from dialac_jax.envs.envpool import EnvPoolPool, EnvPoolTask, describe_task
from dialac_jax.envs.frames import SCREEN, frames_of
from dialac_jax.envs.interface import Pool, Step
from dialac_jax.errors import DialacError
from dialac_jax.files import Json

_ENVPOOL_POOLS = 2
_NOT_ENVPOOLS = ("crop", "empty_stack", "grey", "interpolation", "pooled_frames", "transposed")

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
    makes_frames = _makes_own_frames(preprocessing)
    height, width = SCREEN if makes_frames else preprocessing.size
    fields = describe_task(
        task_id,
        frame_skip=preprocessing.frame_skip if preprocessing.pooled_frames == _ENVPOOL_POOLS else 1,
        noop_max=preprocessing.noop_max,
        use_fire_reset=preprocessing.fire_reset,
        repeat_action_probability=preprocessing.sticky_probability,
        full_action_space=preprocessing.full_action_space,
        img_height=height,
        img_width=width,
        stack_num=1 if makes_frames else preprocessing.stack,
        gray_scale=preprocessing.grey == "emulator",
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
    size = preprocessing.size[::-1] if preprocessing.transposed else preprocessing.size
    fields |= {
        "dtype": np.float32 if preprocessing.grey == "mean" else np.uint8,
        "name": name,
        "obs": ObsSpec((preprocessing.stack, *size), "chw"),
        "actions": len(subset) if subset else fields["actions"],
        "stack": preprocessing.stack,
    }
    return Atari(**fields, preprocessing=preprocessing)


class _AtariPool(Pool):
    def __init__(self, game: Atari, seeds: Sequence[int], max_steps: int) -> None:
        self._preprocessing = preprocessing = game.preprocessing
        game = dataclasses.replace(game, dtype=np.uint8)  # The screens', whatever the frames' is.
        self._emulators: Pool = (
            EnvPoolPool(game, seeds, max_steps)
            if preprocessing.pooled_frames == _ENVPOOL_POOLS
            else _FrameByFrame(game, seeds, max_steps)
        )
        self._buttons = np.array(preprocessing.action_subset or range(game.actions), np.int32)
        self._fire = game.fire if preprocessing.fire_after_life else None
        self._everyone = self._stepping = np.arange(len(seeds))
        self._has_lost_life = np.zeros(len(seeds), bool)
        self._has_ended = np.zeros(len(seeds), bool)
        self._makes_frames = _makes_own_frames(preprocessing)
        self.first_obs = self._emulators.first_obs
        if self._makes_frames:
            self.first_obs = self._new_stacks(frames_of(self.first_obs, preprocessing))
            self._stacks = self.first_obs.copy()

    def send(self, actions: np.ndarray, which: np.ndarray | None = None) -> None:
        self._stepping = self._everyone if which is None else which
        pressed = self._buttons[actions]
        if self._fire is not None:
            pressed[self._has_lost_life[self._stepping]] = self._fire
        self._emulators.send(pressed, which)

    def receive(self) -> Step:
        step, which = self._emulators.receive(), self._stepping
        if self._makes_frames:
            newest, is_new_game = frames_of(step.obs, self._preprocessing), self._has_ended[which]
            stacks = np.concatenate([self._stacks[which, 1:], newest], axis=1)
            stacks[is_new_game] = self._new_stacks(newest[is_new_game])
            self._stacks[which] = stacks
            step = step._replace(obs=stacks)
        self._has_lost_life[which], self._has_ended[which] = step.life_lost, step.ended
        return step

    def _new_stacks(self, first: np.ndarray) -> np.ndarray:
        older = np.zeros_like(first) if self._preprocessing.empty_stack else first
        return np.concatenate([*[older] * (self._preprocessing.stack - 1), first], axis=1)


class _FrameByFrame(EnvPoolPool):
    """Repeats each action itself, for a maximum over another number of frames than EnvPool's."""

    def __init__(self, game: Atari, seeds: Sequence[int], max_steps: int) -> None:
        self._skip, self._pooled = game.preprocessing.frame_skip, game.preprocessing.pooled_frames
        super().__init__(game, seeds, max_steps * self._skip)
        self._has_ended = np.zeros(len(seeds), bool)

    def send(self, actions: np.ndarray, which: np.ndarray | None = None) -> None:
        self._actions, self._which = actions, np.arange(len(actions)) if which is None else which
        super().send(actions, which)

    def receive(self) -> Step:
        step = Step(*map(np.array, super().receive()))
        is_new_game = self._has_ended[self._which]
        for frame in range(1, self._skip):
            if len(rows := np.flatnonzero(~step.ended & ~is_new_game)):
                super().send(self._actions[rows], self._which[rows])
                more = super().receive()
                is_pooled = frame > self._skip - self._pooled
                step.obs[rows] = np.maximum(step.obs[rows], more.obs) if is_pooled else more.obs
                for total, part in zip(step[1:], more[1:], strict=True):
                    total[rows] += part
        self._has_ended[self._which] = step.ended
        return step


def _makes_own_frames(preprocessing: Preprocessing) -> bool:
    """EnvPool then gives only the whole screen."""
    return any(
        getattr(preprocessing, name) != getattr(Preprocessing, name) for name in _NOT_ENVPOOLS
    )
