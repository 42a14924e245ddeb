"""Turns Atari's whole screens into an agent's frames, as OpenCV would."""

import functools
import math

import numpy as np
import scipy.sparse

from dialac_jax.agent.pixels import GREY_LEVELS
from dialac_jax.agent.preprocessing import Preprocessing

SCREEN = (210, 160)
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def frames_of(screens: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    """From bytes of (games, 1 or 3 colours, 210, 160) to (games, 1, height, width)."""
    if preprocessing.grey == "mean":
        totals = _resized(screens.sum(1, np.uint16, keepdims=True), preprocessing)
        frames = np.minimum(totals / (3 * GREY_LEVELS), 1)
    else:
        planes = _luma(screens) if preprocessing.grey == "luma" else screens
        frames = (_resized(planes, preprocessing) + 0.5).astype(np.uint8)
        frames = _luma(frames) if preprocessing.grey == "luma_after_resizing" else frames
    return frames.swapaxes(2, 3) if preprocessing.transposed else frames


def _luma(colours: np.ndarray) -> np.ndarray:
    return (np.einsum("gchw,c->ghw", colours, _LUMA) + 0.5).astype(np.uint8)[:, None]


def _resized(planes: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    resizing, flat = _resizing(preprocessing), planes.reshape(-1, math.prod(SCREEN))
    resized = np.array([resizing @ plane for plane in flat.astype(np.float32)])
    return resized.reshape(*planes.shape[:2], *preprocessing.size)


@functools.cache
def _resizing(preprocessing: Preprocessing) -> scipy.sparse.csr_matrix:
    """A dense product would start threads, which then fight the emulators for the cores."""
    top, bottom, left, right = preprocessing.crop or (0, SCREEN[0], 0, SCREEN[1])
    weights = _area_weights if preprocessing.interpolation == "area" else _bilinear_weights
    rows = weights(top, bottom, preprocessing.size[0], SCREEN[0])
    columns = weights(left, right, preprocessing.size[1], SCREEN[1])
    return scipy.sparse.kron(rows, scipy.sparse.csr_matrix(columns), "csr")


def _area_weights(start: int, stop: int, size: int, screen_side: int) -> np.ndarray:
    """The share of each of `size` new pixels that each pixel of the screen covers."""
    edges, pixels = np.linspace(start, stop, size + 1)[:, None], np.arange(screen_side)
    overlap = np.minimum(edges[1:], pixels + 1) - np.maximum(edges[:-1], pixels)
    return (np.maximum(overlap, 0) * size / (stop - start)).astype(np.float32)


def _bilinear_weights(start: int, stop: int, size: int, screen_side: int) -> np.ndarray:
    """Each new pixel lies between the two of the screen that are nearest to its centre."""
    centres = start + (np.arange(size) + 0.5) * (stop - start) / size - 0.5
    distances = np.clip(centres, start, stop - 1)[:, None] - np.arange(screen_side)
    return np.maximum(1 - np.abs(distances), 0).astype(np.float32)
