"""What each pixel has shown in clean play. A game draws few grey levels at any one place.

faint change    Pixels at a level that they never showed, right beside one that they often show.
unfamiliar      The same up to 24 levels from a usual one, for attackers with a larger budget.
whole screen    For how many steps nearly all the pixels that usually hold still have moved. A new
                level of a game leaves its border and its score in place.
roughness       The share of neighbours that differ. It tells a strong attack from a new level.
"""

import jax.numpy as jnp
import numpy as np
import scipy.ndimage
from jax import Array, lax

from dialac_jax.agent.agent import Agent
from dialac_jax.agent.pixels import GREY_LEVELS
from dialac_jax.agent.spec import ObsSpec
from dialac_jax.batching import map_states
from dialac_jax.detection.detector import Readings, Reference

_LEVELS = GREY_LEVELS + 1
_OFTEN, _USUAL, _STILL = 0.005, 0.1, 0.9  # Shares of the clean frames.
_FAINT_LEVELS, _UNFAMILIAR_LEVELS = 2, 24
_OFF_GRID = 1e-3  # Of a grey level.

# What a level means at a pixel. It is novel if it is too far from the usual ones to be unfamiliar.
_FAINT, _UNFAMILIAR, _NOVEL, _MOVED = _KINDS = 1, 2, 4, 8
_NEW_SCREEN = 0.03  # The share of novel pixels from which a screen counts as new,
_FAINT_BY_CHANCE = 0.5  # and how many faint ones each may then bring with it.
_FAINT_BY_SHADING = 0.1  # The same for each pixel of a new shade, further off than a faint one.
_NEARLY_ALL = 0.93
_STEPS = 0.5, 2.5  # Between neighbours, in grey levels. The second clears a sensor's noise.


def fit(agent: Agent, states: np.ndarray) -> Reference:
    frames = _frames(agent.spec, states)
    exact = frames if frames.dtype == np.uint8 else frames * np.float32(GREY_LEVELS)
    levels = exact if frames.dtype == np.uint8 else np.rint(exact).astype(np.uint8)
    pixels = np.ascontiguousarray(levels.T)
    shares = np.stack([np.bincount(pixel, minlength=_LEVELS) for pixel in pixels], 1) / len(levels)

    def near(marked: np.ndarray, reach: int) -> np.ndarray:
        return scipy.ndimage.maximum_filter1d(marked, 2 * reach + 1, axis=0)

    shown = shares > 0
    faint = ~shown & near(shares > _OFTEN, _FAINT_LEVELS)
    unfamiliar = ~shown & near(shares > _USUAL, _UNFAMILIAR_LEVELS)
    novel = ~(faint | unfamiliar | near(shown, 1))
    # Three levels wide, so that a pixel still holds still under a sensor's noise.
    at_rest = near(3 * scipy.ndimage.uniform_filter1d(shares, 3, 0, mode="constant") > _STILL, 1)
    is_still = at_rest.any(0)
    meaning = np.dot(np.stack([faint, unfamiliar, novel, is_still & ~at_rest], -1), _KINDS)
    return {
        "screen/meaning": meaning.astype(np.uint8),
        "screen/roughness": map_states(_roughness, agent, states).mean(0),
        "screen/still": np.float32(max(is_still.mean(), 0.01)),
        "screen/on grid": np.float32(exact is levels or np.abs(exact - levels).max() < _OFF_GRID),
    }


def read(reference: Reference, agent: Agent, obs: Array) -> Readings:
    meaning = _meaning(reference, agent, obs)
    faint, unfamiliar, novel, moved = counts = [_count(meaning & kind) for kind in _KINDS]
    is_new = novel > _NEW_SCREEN * meaning.size
    moved_share = moved / meaning.size / reference["screen/still"]
    shaded = jnp.maximum(unfamiliar - faint, 0)
    by_chance = is_new * _FAINT_BY_CHANCE * novel + _FAINT_BY_SHADING * shaded
    return {
        "faint change": jnp.maximum(faint - by_chance, 0) / meaning.size,
        "unfamiliar": unfamiliar / meaning.size,
        "whole screen": moved_share > _NEARLY_ALL,
        "roughness": jnp.max(_roughness(agent, obs) - reference["screen/roughness"]),
        "new screen": is_new,
        "histogram": jnp.log1p(jnp.stack(counts)),
    }


def blind_spots(reference: Reference, agent: Agent, obs: Array) -> Array:
    if not agent.spec.is_pixels:
        return jnp.ones(obs.shape, bool)
    return (_meaning(reference, agent, obs) & (_FAINT | _UNFAMILIAR) == 0).reshape(obs.shape)


def _frames[T: (np.ndarray, Array)](spec: ObsSpec, obs: T) -> T:
    """Rows of pixels. The frames of a stack all show one screen."""
    return obs.reshape(-1, int(np.prod(spec.sides if spec.layout == "chw" else spec.shape)))


def _meaning(reference: Reference, agent: Agent, obs: Array) -> Array:
    exact = _frames(agent.spec, obs) * GREY_LEVELS
    levels = jnp.clip((exact + 0.5).astype(jnp.int32), 0, GREY_LEVELS)
    places = levels * levels.shape[1] + jnp.arange(levels.shape[1])[None]
    meaning = reference["screen/meaning"].ravel().at[places].get(mode="promise_in_bounds")
    is_off_grid = jnp.abs(exact - levels) * reference["screen/on grid"] > _OFF_GRID
    # XLA would otherwise look each pixel up again for each count.
    return lax.optimization_barrier(jnp.where(is_off_grid, meaning & _MOVED | _FAINT, meaning))


def _roughness(agent: Agent, obs: Array) -> Array:
    """Along the rows of the last channel, which in a stack is the newest frame."""
    frame = agent.floats(agent.spec.planes(obs)[-1] if agent.spec.is_image else obs)
    steps = jnp.abs(jnp.diff(frame)) * GREY_LEVELS
    return jnp.stack([_count(steps > least) for least in _STEPS]) / steps.size


def _count(marked: Array) -> Array:
    return jnp.sum((marked != 0).ravel(), dtype=jnp.int32).astype(jnp.float32)
