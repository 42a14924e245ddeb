"""The arrays of a stored trace, and what they say about each episode."""

from typing import NamedTuple

import numpy as np

from dialac_jax.detection import Series
from dialac_jax.files import Arrays, Json
from dialac_jax.play.trace import Trace
from dialac_jax.statistics.correlation import kendall, pearson, spearman, why_undetermined

CORRELATIONS = {"spearman": spearman, "kendall": kendall, "pearson": pearson}
DISTANCES = ("l1", "l2", "linf", "lpips")


class Unit(NamedTuple):
    """A trace of one condition, at one strength, in one mode."""

    trace: str
    condition: str
    mode: str
    function: str = ""
    swept: str | None = None
    strength: float | str | None = None
    max_steps: int | None = None  # Of a closed-loop episode.
    is_shift: bool = False

    @property
    def label(self) -> str:
        if not self.swept:
            return self.condition
        strength = f"{self.strength:.3g}" if isinstance(self.strength, float) else self.strength
        return f"{self.condition} ({self.swept} {strength})"


def as_arrays(trace: Trace) -> Arrays:
    arrays = {"scores": trace.scores, "steps": trace.steps, "capped": trace.capped}
    if trace.measured is not None:
        arrays |= {n: getattr(trace, n) for n in ("actions", "rewards", "life_lost", "greedy")}
        arrays |= trace.measured._asdict()
    return arrays | (trace.effect._asdict() if trace.effect else {})


def series(arrays: Arrays, prefix: str = "") -> Series:
    advantage = arrays[f"{prefix}advantage"]
    return Series(
        advantage,
        arrays[f"{prefix}grad_norm"],
        np.arange(advantage.shape[1]) < arrays["steps"][:, None],
    )


def evenly_spaced(steps: np.ndarray, count: int, width: int) -> np.ndarray:
    """A mask of (episodes, width) that picks `count` steps of each episode, or all that it has."""
    mask = np.zeros((len(steps), width), bool)
    for row, length in zip(mask, steps, strict=True):
        row[np.arange(min(count, length)) * length // min(count, length)] = True
    return mask


def correlations(
    pairs: Series, names: tuple[str, ...] = tuple(CORRELATIONS)
) -> dict[str, np.ndarray]:
    # Rounding the width up lets traces of similar length share one compiled function.
    padded = [np.pad(x, ((0, 0), (0, -x.shape[1] % 256))) for x in pairs]
    return {
        name: np.array([CORRELATIONS[name](*row) for row in zip(*padded, strict=True)])
        for name in names
    }


def rank_correlations(pairs: Series) -> np.ndarray:
    return correlations(pairs, ("spearman",))["spearman"]


def episode_rows(unit: Unit, arrays: Arrays, clean: Arrays) -> list[Json]:
    """`clean_spearman` is clean play's ρ on the same states, or over as many steps."""
    own = series(arrays)
    if "clean_advantage" in arrays:
        paired = series(arrays, "clean_")
    else:
        paired = series(clean)
        paired = paired._replace(
            mask=paired.mask & (np.arange(paired.mask.shape[1]) < arrays["steps"][:, None])
        )
    values = correlations(own) | {"clean_spearman": rank_correlations(paired)}
    rows = []
    for i, steps in enumerate(arrays["steps"].tolist()):
        row = {
            "condition": unit.condition,
            "mode": unit.mode,
            "strength": unit.strength,
            "episode": i,
            "steps": steps,
        }
        row |= {"score": arrays["scores"][i].item() if "scores" in arrays else None}
        row |= {"capped": arrays["capped"][i].item() if "capped" in arrays else None}
        row |= {name: per_episode[i].item() for name, per_episode in values.items()}
        undetermined = np.isnan(values["spearman"][i]) and why_undetermined(*(x[i] for x in own))
        row |= {
            "undetermined": undetermined or "",
            "zero_gradient_share": np.mean(own.grad_norm[i, :steps] == 0).item(),
        }
        rows.append(row | _effect(arrays, i))
    return rows


def _effect(arrays: Arrays, episode: int) -> Json:
    """The share flipped, and median distances over the steps that were really changed.

    A minimal attack that fails returns the clean state, whose zero is no distance to a boundary.
    """
    effect: Json = dict.fromkeys(("flipped_share", *DISTANCES))
    if "applied" in arrays and arrays["applied"][episode].any():
        applied = arrays["applied"][episode]
        effect["flipped_share"] = arrays["flipped"][episode][applied].mean().item()
        changed = applied & (arrays["linf"][episode] > 0)
        if changed.any():
            effect |= {
                name: np.median(arrays[name][episode][changed]).item()
                for name in DISTANCES
                if name in arrays
            }
    return effect
