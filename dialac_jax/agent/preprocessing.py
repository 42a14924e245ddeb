"""How an Atari screen becomes an observation, and an agent's choice a press of the joystick."""

import dataclasses
from typing import Any

from dialac_jax.errors import DialacError, check_fields, check_range, one_of, ranged
from dialac_jax.files import Json

ALWAYS_STORED = ("frame_skip", "noop_max", "fire_reset", "sticky_probability")


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """The default is the usual one: four grey 84 x 84 frames, oldest first.

    Attributes:
        frame_skip: frames for each action.
        pooled_frames: the agent sees the brightest of this many, which are the last of them.
        noop_max: a game starts with a random number of idle frames, up to this.
        fire_reset: whether FIRE is then pressed, in games that have it.
        sticky_probability: of a frame repeating the last action.
        fire_after_life: whether FIRE replaces the action that follows a lost life.
        full_action_space: all 18 actions, in place of the game's own minimal set.
        action_subset: the indices in that set of the agent's actions. None is all of them.
        crop: (top, bottom, left, right) on the 210 x 160 screen. Black lies past its edges.
        size: (height, width) that the screen or its crop is resized to.
        interpolation: of that resizing, as OpenCV does it: "area" or "bilinear".
        grey: "emulator" is its own grey palette. From the colours, "luma" is OpenCV's weighting,
            before resizing or after, and "mean" is their plain mean, left as floats.
        transposed: whether rows and columns are then swapped.
        stack: frames in an observation.
        empty_stack: whether a game starts with black frames behind its first, or with copies.
    """

    frame_skip: int = ranged(4, 2, 60)
    noop_max: int = ranged(30, 1, 1000)
    fire_reset: bool = True
    sticky_probability: float = ranged(0.0, 0, 1)
    fire_after_life: bool = False
    full_action_space: bool = False
    action_subset: tuple[int, ...] | None = None
    crop: tuple[int, int, int, int] | None = None
    size: tuple[int, int] = ranged((84, 84), 1, 512)
    stack: int = ranged(4, 1, 32)
    empty_stack: bool = False
    pooled_frames: int = ranged(2, 1, 60)
    interpolation: str = one_of("area", "bilinear")
    grey: str = one_of("emulator", "luma", "luma_after_resizing", "mean")
    transposed: bool = False

    def __post_init__(self) -> None:
        # JSON gives lists, and jit needs to hash this record.
        for name in ("action_subset", "crop", "size"):
            if isinstance(value := getattr(self, name), list | range):
                object.__setattr__(self, name, tuple(value))
        _check_numbers("size", self.size, "(height, width)", count=2)
        check_fields(self, "preprocessing.")
        if self.action_subset is not None:
            _check_numbers("action_subset", self.action_subset, "two or more indices")
            for action in self.action_subset:
                check_range("preprocessing.action_subset", action, 0, 17, whole=True)
        if self.crop is not None:
            _check_numbers("crop", self.crop, "(top, bottom, left, right)", count=4)
            for edge in self.crop:
                check_range("preprocessing.crop", edge, -512, 512, whole=True)
            top, bottom, left, right = self.crop
            if bottom <= top or right <= left:
                raise DialacError(f"preprocessing.crop {self.crop} leaves nothing of the screen.")

    def stored(self) -> Json:
        """For files and digests. A field that is left out is at its default."""
        return {
            field.name: getattr(self, field.name)
            for field in dataclasses.fields(self)
            if field.name in ALWAYS_STORED or getattr(self, field.name) != field.default
        }


def _check_numbers(name: str, value: Any, form: str, count: int | None = None) -> None:
    if not isinstance(value, tuple) or len(value) < 2 or count not in (None, len(value)):
        raise DialacError(f"preprocessing.{name} must be {form}, not {value!r}.")
