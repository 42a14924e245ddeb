"""A toy game and a toy process, with policies for them."""

import functools

import numpy as np
import scipy.signal

import dialac_jax as dx
from tests.support import KEY, linear, tiny_policy

STEPS, SHAPE = 64, (2, 24, 24)
POLICY = tiny_policy(None, 4, 0, dx.Architecture(((8, 4, 4), (8, 3, 1)), stream=(16,)), SHAPE)
VECTOR_Q = linear(np.random.default_rng(0).normal(size=(3, 4)))
BACKGROUND = np.kron(np.random.default_rng(0).integers(20, 120, (8, 8)), np.ones((3, 3))).astype(
    np.uint8
)


def game(seed, steps=STEPS):
    """A bright sprite that wanders over the middle of a still background."""
    frames = np.tile(BACKGROUND, (steps + 1, 1, 1))
    for frame, (y, x) in zip(
        frames, np.random.default_rng(seed).integers(4, 17, (steps + 1, 2)), strict=True
    ):
        frame[y : y + 3, x : x + 3] = 250
    return np.stack([frames[:-1], frames[1:]], axis=1)


def perturbed(perturbation, episode, onset=0):
    return np.concatenate(
        [episode[:onset] / 255, dx.attacks.run(perturbation, KEY, POLICY, episode).obs[onset:]],
        dtype=np.float32,
    )


def drifting(count, seed):
    return np.float32(
        scipy.signal.lfilter(
            [1], [1, -0.9], np.random.default_rng(seed).normal(size=(count, STEPS, 4)), axis=1
        )
    )


@functools.cache
def toy_monitor():
    return dx.calibrate(POLICY, [game(seed) for seed in range(30)])


def steered(seed, steps=200, lag=0, stop_paying=None):
    """A sprite that goes where it is told, and a score that changes with each reward."""
    rng = np.random.default_rng(seed)
    actions, rewards = rng.integers(4, size=steps + 1), np.float32(rng.random(steps + 1) < 0.1)
    rewards[stop_paying or steps + 1 :] = 0
    frames, place = np.tile(BACKGROUND, (steps + 1, 1, 1)), np.array([10, 10])
    for t, frame in enumerate(frames):
        frame[tuple(place)] = 250
        frame[:2, :4] = 140 + 20 * (rewards[:t].sum() % 5)
        frame[23, rng.integers(24)] = frame[22, rng.integers(24)] = 200
        place = (place - 2 + [(0, 1), (0, -1), (1, 0), (-1, 0)][actions[t]]) % 20 + 2
    frames = np.roll(frames, lag, axis=0)
    return dx.Recording(np.stack([frames[:-1], frames[1:]], 1), actions[1:], rewards[1:])
