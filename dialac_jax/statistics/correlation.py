"""Spearman's ρ, Kendall's τ-b and Pearson's r of two series, under `jit` and `vmap`.

A mask selects the steps that count, so episodes of unequal length can share a padded array. An
undefined correlation is NaN, never 0, and `why_undetermined` gives the reason.
"""

from collections import OrderedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from dialac_jax.errors import DialacError

MIN_SAMPLES = 3  # Any two points correlate perfectly.
_PAIRS_AT_ONCE = 1 << 22


@jax.jit
def pearson(x: ArrayLike, y: ArrayLike, mask: ArrayLike | None = None) -> Array:
    """The linear correlation of two series."""
    x, y, mask = _series(x, y, mask)
    return _if_determined(_pearson(x, y, mask), x, y, mask)


@jax.jit
def spearman(x: ArrayLike, y: ArrayLike, mask: ArrayLike | None = None) -> Array:
    """Pearson's r of the ranks, with tied values sharing their average rank."""
    x, y, mask = _series(x, y, mask)
    return _if_determined(_pearson(_ranks(x, mask), _ranks(y, mask), mask), x, y, mask)


@jax.jit
def kendall(x: ArrayLike, y: ArrayLike, mask: ArrayLike | None = None) -> Array:
    """Kendall's τ-b: concordant less discordant pairs, over the pairs that are not tied."""
    x, y, mask = _series(x, y, mask)

    def against_all(point: tuple[Array, Array, Array]) -> Array:
        both = mask & point[2]
        dx, dy = _order(point[0], x, both), _order(point[1], y, both)
        return jnp.stack([jnp.sum(dx * dy), jnp.sum(dx * dx), jnp.sum(dy * dy)])

    counts = lax.map(against_all, (x, y, mask), batch_size=max(1, _PAIRS_AT_ONCE // len(x)))
    agreement, untied_x, untied_y = counts.sum(0)
    return _if_determined(agreement / jnp.sqrt(untied_x) / jnp.sqrt(untied_y), x, y, mask)


def why_undetermined(x: ArrayLike, y: ArrayLike, mask: ArrayLike | None = None) -> str | None:
    """Why the three correlations of these series are NaN, or None where they are defined."""
    for reason, applies in jax.device_get(_obstacles(x, y, mask)).items():
        if applies:
            return f"{reason} (n = {np.size(x) if mask is None else np.count_nonzero(mask)})"
    return None


@jax.jit
def _obstacles(x: ArrayLike, y: ArrayLike, mask: ArrayLike | None) -> OrderedDict[str, Array]:
    """The first that applies is the reason. `jit` would sort a plain dict."""
    x, y, mask = _series(x, y, mask)
    return OrderedDict(
        {
            f"fewer than {MIN_SAMPLES} samples": jnp.sum(mask) < MIN_SAMPLES,
            "a value is not finite": jnp.any(mask & ~(jnp.isfinite(x) & jnp.isfinite(y))),
            "the first series is constant": jnp.all(~mask | (x == x[jnp.argmax(mask)])),
            "the second series is constant": jnp.all(~mask | (y == y[jnp.argmax(mask)])),
        }
    )


def _if_determined(value: Array, x: Array, y: Array, mask: Array) -> Array:
    undetermined = jnp.stack(list(_obstacles(x, y, mask).values())).any()
    return jnp.where(undetermined, jnp.nan, jnp.clip(value, -1, 1))


def _series(x: ArrayLike, y: ArrayLike, mask: ArrayLike | None) -> tuple[Array, Array, Array]:
    x, y = jnp.asarray(x), jnp.asarray(y)
    mask = jnp.ones(x.shape, bool) if mask is None else jnp.asarray(mask, bool)
    if x.ndim != 1 or not x.shape == y.shape == mask.shape:
        raise DialacError(
            f"A correlation takes series of one length, not shapes {x.shape} and {y.shape} with "
            f"mask {mask.shape}. Use jax.vmap for a batch of episodes."
        )
    if len(x) == 0:  # One masked step keeps the reductions defined.
        return jnp.zeros(1), jnp.zeros(1), jnp.zeros(1, bool)
    return x.astype(float), y.astype(float), mask


def _pearson(x: Array, y: Array, mask: Array) -> Array:
    return jnp.sum(_unit_deviations(x, mask) * _unit_deviations(y, mask))


def _unit_deviations(x: Array, mask: Array) -> Array:
    # Shifting and scaling first keeps the digits of a large mean, and tiny squares from vanishing.
    x = jnp.where(mask, x - x[jnp.argmax(mask)], 0)
    x = x / jnp.max(jnp.abs(x))
    x = jnp.where(mask, x - jnp.mean(x, where=mask), 0)
    return x / jnp.linalg.norm(x)


def _ranks(x: Array, mask: Array) -> Array:
    ordered = jnp.sort(jnp.where(mask, x, jnp.inf))
    below, through = jnp.searchsorted(ordered, x, "left"), jnp.searchsorted(ordered, x, "right")
    return (below + through).astype(x.dtype) / 2


def _order(value: Array, series: Array, mask: Array) -> Array:
    return (mask & (value > series)).astype(float) - (mask & (value < series)).astype(float)
