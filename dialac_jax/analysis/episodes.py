"""What a trace says about each of its episodes: the rows of episodes.csv."""

import numpy as np

from dialac_jax.analysis.convexity import gap_cells
from dialac_jax.analysis.correlation import correlations, rank_correlations
from dialac_jax.detection import Series
from dialac_jax.files import Json
from dialac_jax.perturbation import Status
from dialac_jax.results.records import NEVER_PERTURBED, EpisodeRow, Unit
from dialac_jax.results.traces import Change, ClosedLoop, Offline, Pair, Probed
from dialac_jax.statistics.correlation import why_undetermined


def closed_loop_rows(unit: Unit, trace: ClosedLoop, clean: ClosedLoop) -> list[EpisodeRow]:
    """Clean play's ρ is over as many steps as the episode had, and its score by the same limit."""
    assert unit.max_steps
    paired = clean.series()
    as_long = np.arange(paired.mask.shape[1]) < trace.steps[:, None]
    columns = {
        "score": trace.scores,
        "capped": trace.capped,
        "clean_score": clean.scores_by(unit.max_steps),
        "lives_lost": trace.lives_lost_by(unit.max_steps),
        "clean_spearman": rank_correlations(paired._replace(mask=paired.mask & as_long)),
        "replayed_spearman": _control(trace, trace.replayed),
    }
    return _rows(unit, trace, columns)


def offline_rows(unit: Unit, trace: Offline) -> list[EpisodeRow]:
    columns = {
        "clean_spearman": _control(trace, trace.clean),
        "noise_spearman": _control(trace, trace.noise),
    }
    return _rows(unit, trace, columns)


def _control(trace: Probed, control: Pair | None) -> np.ndarray | None:
    return rank_correlations(trace.series(control)) if control else None


def _rows(unit: Unit, trace: Probed, columns: Json) -> list[EpisodeRow]:
    own = trace.series()
    found = correlations(own)
    rows = []
    for i, steps in enumerate(trace.steps.tolist()):
        cells = {name: x[i].item() for name, x in (columns | found).items() if x is not None}
        cells |= gap_cells(trace, i)
        if trace.effect and not trace.effect.applied[i].any():
            # Clean play must not pass for play under this condition.
            cells |= dict.fromkeys(found, np.nan) | {"undetermined": NEVER_PERTURBED}
        else:
            cells |= _effect(trace.effect, i) if trace.effect else {}
            cells["undetermined"] = _reason(own, i) if np.isnan(cells["spearman"]) else ""
        row = EpisodeRow(
            condition=unit.condition,
            mode=unit.mode,
            strength=unit.strength,
            episode=i,
            steps=steps,
            zero_gradient_share=np.mean(own.grad_norm[i, :steps] == 0).item(),
            **cells,
        )
        rows.append(row)
    return rows


def _reason(series: Series, episode: int) -> str:
    return why_undetermined(*(x[episode] for x in series)) or ""


def _effect(effect: Change, episode: int) -> Json:
    """Means over the perturbed steps, and median distances over those that really changed.

    A minimal attack that fails returns the clean state, whose zero is no distance to a boundary.
    """
    applied = effect.applied[episode]
    changed = applied & (effect.linf[episode] > 0)
    # Two passes may round one Q-value apart, which is no regret.
    regret = None if effect.regret is None else np.where(effect.flipped, effect.regret, 0)
    means = {"flipped_share": effect.flipped, "regret": regret}
    if effect.status is not None:
        means["no_gradient_share"] = effect.status == Status.NO_GRADIENT
        means["not_finite_share"] = effect.status == Status.NOT_FINITE
    distances = {"l1": effect.l1, "l2": effect.l2, "linf": effect.linf, "lpips": effect.lpips}
    return {
        name: x[episode][applied].mean().item() for name, x in means.items() if x is not None
    } | {
        name: np.median(x[episode][changed]).item()
        for name, x in distances.items()
        if x is not None and changed.any()
    }
