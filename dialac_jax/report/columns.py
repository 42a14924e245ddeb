"""How each column of a table is headed, and how its numbers become text. Nothing else formats."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dialac_jax.analysis.scores import points
from dialac_jax.results.records import CORNERS
from dialac_jax.statistics.intervals import Estimate

NONE = "–"


class Column(NamedTuple):
    """`form` is a format specification, or a function of the value."""

    title: str
    form: str | Callable[[Any], str] = ""

    def cell(self, value: Any) -> str:
        if isinstance(value, Estimate) and not value.episodes:
            return NONE
        if isinstance(value, float) and np.isnan(value):
            return NONE
        if callable(self.form):
            return self.form(value)
        if isinstance(value, Estimate | str):
            return format(value, self.form)
        return format(float(value), f"z{self.form}").replace("-", "−")


def three_digits(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _counted(share: Estimate) -> str:
    return f"{round(share.mean * share.episodes)} of {share.episodes}"


def _of_its_size(estimate: Estimate) -> str:
    """For a quantity in units that we do not know: two digits or more of its furthest end."""
    size = np.nanmax(np.abs(estimate[:3]))
    decimals = max(1 - int(np.floor(np.log10(size))), 0) if 0 < size < np.inf else 0
    return format(estimate, f",.{decimals}f")


def _points(score: float) -> str:
    return points(Estimate(score, np.nan, np.nan, 1))


_COUNT, _PERCENT, _RHO = ",.0f", ".0%", ".2f"
_COLUMNS = {
    "mode": Column("Mode", lambda mode: mode.replace("_", " ")),
    "of": Column("Is about"),
    "between": Column("States"),
    "direction": Column("ρ is"),
    # Scores
    "score": Column("Score", points),
    "random_score": Column("Random play", points),
    "published_score": Column("Published", _COUNT),
    "share_of_published": Column("Of the published score", _PERCENT),
    "cut_off": Column("Cut off by the step limit", _COUNT),
    # Harm
    "score_lost": Column("Score lost", _PERCENT),
    "lost_by_random_play": Column("Lost by random play", _PERCENT),
    "kept": Column("Kept", _PERCENT),
    "clean_score": Column("Clean, by the same step", _points),
    "regret": Column("Regret per step", _of_its_size),
    "flipped_share": Column("Actions flipped", _PERCENT),
    "lives_lost": Column("Lives lost", ".1f"),
    "clean_lives_lost": Column("In clean play", ".1f"),
    "l1": Column("L1", three_digits),
    "l2": Column("L2", three_digits),
    "linf": Column("L∞", three_digits),
    "lpips": Column("LPIPS", three_digits),
    # Correlation
    "spearman": Column("Spearman ρ", _RHO),
    "kendall": Column("Kendall τ-b", _RHO),
    "pearson": Column("Pearson r", _RHO),
    "paper_spearman": Column("Paper's ρ", _RHO),
    "paper_kendall": Column("Paper's τ", _RHO),
    "paper_pearson": Column("Paper's r", _RHO),
    "clean_spearman": Column("Clean ρ", _RHO),
    "change": Column("Change in ρ", ".3f"),
    "paper_change": Column("Paper's change", ".3f"),
    "zero_gradient_share": Column("G = 0", _PERCENT),
    # Controls
    "untrained_spearman": Column("Untrained", _RHO),
    "tenth_spearman": Column("Q × 0.1", _RHO),
    "tenfold_spearman": Column("Q × 10", _RHO),
    "hundredfold_spearman": Column("Q × 100", _RHO),
    "slope_spearman": Column("With ‖∇Ω‖ for G", _RHO),
    "nonzero_spearman": Column("Without G = 0", _RHO),
    "along_training": Column("Along training", _RHO),
    "change_under_noise": Column("Under noise of that norm", ".3f"),
    "change_when_replayed": Column("With its actions on clean frames", ".3f"),
    # Theory
    "identity_error": Column("Identity's largest error", ".0e"),
    "unevenness": Column("Softmax from uniform", ".2f"),
    "tightness": Column("Distance over the bound", ".2f"),
    "relative_distance": Column("Distance over ‖∇Ω‖", ".2f"),
    "ascent_rising_share": Column("‖∇Ω‖ rises", _PERCENT),
    "ascent_growth": Column("‖∇Ω‖, end over start", ".2f"),
    **{f"convex_{k}": Column(f"Under the chord, k = {k}", _PERCENT) for k in CORNERS},
    **{f"gap_{k}": Column(f"Gap, k = {k}", ".2f") for k in CORNERS},
    # Detection
    "flagged": Column("Flagged", _PERCENT),
    "clean_mean": Column("Clean μ", _RHO),
    "clean_deviation": Column("Clean σ", _RHO),
    "caught": Column("Caught", _counted),
    "auroc": Column("AUROC", ".2f"),
    "median_delay": Column("Median delay", "g"),
    "early_alarms": Column("Alarms before the onset", _COUNT),
    "false_alarms": Column("False alarms on clean episodes", _counted),
    # The audit
    "vanilla": Column("Vanilla", ".3f"),
    "robust": Column("Robust", ".3f"),
    "robust_less_vanilla": Column("Robust less vanilla", ".3f"),
    "vanilla_certified": Column("Vanilla", _PERCENT),
    "robust_certified": Column("Robust", _PERCENT),
    "vanilla_kept": Column("Vanilla", _PERCENT),
    "robust_kept": Column("Robust", _PERCENT),
    "certified_share": Column("Certified", _PERCENT),
    "greedy_worst_case": Column("Greedy worst case", points),
    "epsilon": Column("ε", ".3g"),
    "grey_levels": Column("ε, in grey levels", ".3g"),
    # Comparisons
    "paired": Column("Paired", lambda paired: "yes" if paired else "no"),
    "difference": Column("First less second", _of_its_size),
    "improvement": Column("Chance that first is higher", _PERCENT),
    "first_iqm": Column("First's IQM", _of_its_size),
    "second_iqm": Column("Second's IQM", _of_its_size),
}


def column(name: str, is_text: bool) -> Column:
    """One that is not listed is headed by its own name, and holds text or a count."""
    title = name[0].upper() + name[1:].replace("_", " ")
    return _COLUMNS.get(name, Column(title, "" if is_text else _COUNT))
