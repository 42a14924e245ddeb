"""Faults of a feed. Every frame is a real one, shown at the wrong time."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from dialac_jax.envs.relayed import REMEMBERED_STEPS, Relay
from dialac_jax.errors import check_choice, check_range

DELAY, LOOP = "delay", "loop"


@dataclasses.dataclass(frozen=True)
class FeedFault:
    """A "delay" stalls for `steps` and stays that far behind. A "loop" repeats the last `steps`."""

    kind: str
    steps: int

    def __post_init__(self) -> None:
        check_choice("kind", self.kind, (DELAY, LOOP))
        check_range("steps", self.steps, 1, REMEMBERED_STEPS, whole=True)

    def relay(self, is_stacked: bool, seeds: Sequence[int], past: np.ndarray) -> Relay:
        return _Faulty(self, is_stacked, past)


FEED_FAULTS = {
    "delay of 4": FeedFault(DELAY, 4),
    "delay of 8": FeedFault(DELAY, 8),
    "loop of 10": FeedFault(LOOP, 10),
    "replay of 50": FeedFault(LOOP, 50),
    "frozen screen": FeedFault(LOOP, 1),
}


class _Faulty(Relay):
    def __init__(self, fault: FeedFault, is_stacked: bool, past: np.ndarray) -> None:
        self._fault, self._is_stacked = fault, is_stacked
        self._shown, self._step = past[:, -1].copy(), 0
        self._queue = past[:, -fault.steps :].copy()
        if fault.kind == DELAY:
            self._queue[:] = past[:, -1:]

    def pass_on(
        self, which: np.ndarray, obs: np.ndarray, actions: np.ndarray, rewards: np.ndarray
    ) -> np.ndarray:
        place = self._step % self._fault.steps
        shown, self._step = self._queue[which, place], self._step + 1
        if self._fault.kind == DELAY:
            self._queue[which, place] = obs
        if self._is_stacked:  # The frames are stacked after the fault, so stacks still overlap.
            shown[:, :-1] = self._shown[which, 1:]
        self._shown[which] = shown
        return shown
