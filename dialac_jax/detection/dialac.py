"""DIAL-AC's Algorithm 1 as printed: a perturbation is present if |ρ - μ| > k·σ."""

from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

from dialac_jax.errors import check_range
from dialac_jax.statistics.correlation import spearman, why_undetermined

PRESENT, ABSENT, UNDETERMINED = "perturbation present", "no perturbation", "undetermined"
MIN_CLEAN_EPISODES = 3

_spearman_per_episode = jax.jit(jax.vmap(spearman))


class Series(NamedTuple):
    """Ω and G along an episode, or along several padded to one length, and which steps count."""

    advantage: np.ndarray
    grad_norm: np.ndarray
    mask: np.ndarray


class Outcome(NamedTuple):
    """A verdict with its evidence. `reason` says why it is undetermined, and is otherwise empty."""

    verdict: str
    spearman: float
    mean: float
    deviation: float
    steps: int
    reason: str = ""


def decide(rho: float, mean: float, deviation: float, tolerance: float = 3.0) -> str:
    """The algorithm's last line. What cannot be computed is never read as clean."""
    if not np.isfinite([rho, mean, deviation]).all():
        return UNDETERMINED
    return PRESENT if abs(rho - mean) > tolerance * deviation else ABSENT


def algorithm1(
    advantage: ArrayLike, grad_norm: ArrayLike, clean: Series, tolerance: float = 3.0
) -> Outcome:
    """Judges one trajectory, with μ and σ from other, clean trajectories of the same length.

    ρ is noisier on short trajectories, so the clean ones are cut to this one's length. Where it
    outlasts most of them, it is cut instead.
    """
    check_range("tolerance", tolerance, 0)
    lengths, width = clean.mask.sum(1), clean.mask.shape[1]
    steps = min(np.size(advantage), int(np.quantile(lengths, 0.5, method="lower")))
    # Padding every trajectory to one width keeps `spearman` from compiling for each length.
    within = np.arange(width) < steps
    own = [np.pad(np.asarray(x)[:steps], (0, width - steps)) for x in (advantage, grad_norm)]
    rho = float(spearman(own[0], own[1], within))
    reference = np.asarray(
        _spearman_per_episode(clean.advantage, clean.grad_norm, clean.mask & within)
    )
    reference = reference[(lengths >= steps) & ~np.isnan(reference)].astype(np.float64)
    mean, deviation, reason = np.nan, np.nan, why_undetermined(own[0], own[1], within)
    if len(reference) < MIN_CLEAN_EPISODES:
        reason = (
            reason or f"only {len(reference)} clean episodes have a correlation over {steps} steps"
        )
    elif np.ptp(reference) < 1e-6:
        reason = reason or f"all clean episodes have the same correlation over {steps} steps"
    else:
        mean, deviation = reference.mean(), reference.std(ddof=1)
    return Outcome(
        decide(rho, mean, deviation, tolerance),
        rho,
        float(mean),
        float(deviation),
        steps,
        reason or "",
    )
