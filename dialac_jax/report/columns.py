"""How each column of a table is headed and explained, and how its numbers become text."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from dialac_jax.analysis.correlation import SMALLEST_DROP
from dialac_jax.analysis.harm import NEGLIGIBLE
from dialac_jax.analysis.wording import number, points, three_digits
from dialac_jax.results.records import CORNERS
from dialac_jax.statistics.intervals import Estimate

NONE = "–"


class Column(NamedTuple):
    """`form` is a format specification, or a function of the value."""

    title: str
    form: str | Callable[[Any], str] = ""
    meaning: str = ""

    def cell(self, value: Any) -> str:
        if isinstance(value, Estimate) and not value.episodes:
            return NONE
        if value == "" or (isinstance(value, float) and math.isnan(value)):
            return NONE
        if callable(self.form):
            return self.form(value)
        if isinstance(value, Estimate | str):
            return format(value, self.form)
        return number(float(value), self.form)


def _counted(share: Estimate) -> str:
    return f"{round(share.mean * share.episodes)} of {share.episodes}"


def _of_its_size(estimate: Estimate) -> str:
    """For a quantity in units that we do not know: two digits or more of its furthest end."""
    size = max((abs(x) for x in estimate[:3] if math.isfinite(x)), default=0)
    decimals = max(1 - math.floor(math.log10(size)), 0) if size else 0
    return format(estimate, f",.{decimals}f")


def _points(score: float) -> str:
    return points(Estimate(score, math.nan, math.nan, 1))


_COUNT, _PERCENT, _RHO = ",.0f", ".0%", ".2f"
_DISTANCE = "The size of the change in that norm, over the states that were changed."
_COLUMNS = {
    "condition": Column("Perturbation"),
    "mode": Column(
        "Mode",
        lambda mode: mode.replace("_", " "),
        "In closed loop the agent acts on what it sees. Offline, states of clean play are "
        "perturbed afterwards, so that both sides have the same states.",
    ),
    "of": Column("Is about"),
    "between": Column("States"),
    "direction": Column(
        "ρ is",
        meaning="“Lower” and “higher” mean that the whole interval of the change is on that side "
        f"of 0. “Not lower” means that it rules out a drop of {SMALLEST_DROP}.",
    ),
    "undetermined": Column("Undetermined", _COUNT, "Episodes that have no ρ, or were not judged."),
    "step_limit": Column("Step limit", _COUNT, "The step at which these episodes were cut."),
    "ended_early": Column("Ended early", _COUNT, "Episodes whose game ended before that limit."),
    # Scores
    "score": Column("Mean score", points),
    "random_score": Column("Mean score of random play", points),
    "published_score": Column(
        "Published score",
        _COUNT,
        "That of the paper's kind of agent after 50,000,000 steps (Wang et al., 2016).",
    ),
    "share_of_published": Column("Of the published score", _PERCENT),
    "cut_off": Column("Cut off by the step limit", _COUNT),
    # Harm
    "harm": Column(
        "Harm beyond noise",
        meaning="“Harms” means that the whole interval of the score lost is above 0. “Does not "
        f"harm” means that it is below {NEGLIGIBLE:.0%}, or that no action changed.",
    ),
    "score_lost": Column(
        "Mean score lost",
        _PERCENT,
        "A share of clean play's mean score, in the same games and by the same step. A negative "
        "loss is a gain.",
    ),
    "lost_by_random_play": Column(
        "Mean lost by random play", _PERCENT, "The same share for random play, as a yardstick."
    ),
    "kept": Column("Mean score kept", _PERCENT, "A share of clean play's, by the same step."),
    "clean_score": Column("Mean clean score by that step", _points),
    "regret": Column(
        "Mean regret per step",
        _of_its_size,
        "The value that the chosen action gives up, by the agent's own Q-values in the clean "
        "state. It is much steadier than the score.",
    ),
    "flipped_share": Column(
        "Actions flipped", _PERCENT, "The share of perturbed states whose best action changed."
    ),
    "lives_lost": Column("Mean lives lost", ".1f"),
    "clean_lives_lost": Column("Mean lives lost in clean play", ".1f"),
    "l1": Column("Median L1", three_digits, _DISTANCE),
    "l2": Column("Median L2", three_digits),
    "mean_l2": Column("Mean L2", three_digits, "The mean over episodes of each one's median."),
    "linf": Column("Median L∞", three_digits, "The largest change of any one entry."),
    "lpips": Column("Median LPIPS", three_digits, "A learned measure of how different it looks."),
    # Correlation
    "spearman": Column("Mean ρ", _RHO, "Spearman's rank correlation of Ω and G in an episode."),
    "kendall": Column("Mean Kendall τ-b", _RHO, "Another rank correlation of the same two."),
    "pearson": Column("Mean Pearson r", _RHO, "Their linear correlation."),
    "paper_spearman": Column("Paper's ρ", _RHO),
    "paper_kendall": Column("Paper's τ", _RHO),
    "paper_pearson": Column("Paper's r", _RHO),
    "clean_spearman": Column("Mean clean ρ, same states", _RHO),
    "baseline_spearman": Column(
        "Mean clean ρ, same states",
        ".3f",
        "These are sampled states, so it differs a little from ρ over whole episodes.",
    ),
    "perturbed_spearman": Column("Mean perturbed ρ", ".3f"),
    "change": Column(
        "Mean change in ρ",
        ".3f",
        "Perturbed less clean: on the same states offline, or over as many steps in closed loop.",
    ),
    "paper_change": Column("Paper's change", ".3f"),
    "as_far": Column(
        "Falls as far as published",
        meaning="It holds if at some strength the whole interval of the change is beyond the "
        "paper's, and fails if every strength rules that out.",
    ),
    "at_strength": Column(
        "At the strength",
        meaning="The weakest that reaches the paper's drop, or else the one that comes nearest.",
    ),
    "zero_gradient_share": Column(
        "States with G = 0", _PERCENT, "They tie in rank, which can inflate ρ."
    ),
    # Controls
    "untrained_spearman": Column("Untrained", _RHO, "A fresh network on the same states."),
    "tenth_spearman": Column("Q × 0.1", _RHO, "Rescaling Q changes G, and not the policy."),
    "tenfold_spearman": Column("Q × 10", _RHO),
    "hundredfold_spearman": Column("Q × 100", _RHO),
    "slope_spearman": Column("With ‖∇Ω‖ for G", _RHO),
    "nonzero_spearman": Column("Without G = 0", _RHO),
    "along_training": Column(
        "Along training", _RHO, "The rank correlation of ρ and the score over the validations."
    ),
    "favoured": Column("The data favour"),
    "by_convexity": Column("By convexity", meaning="The verdict on claim 6."),
    "by_active_units": Column(
        "By active units",
        meaning="It holds if Ω and G both rise with their number, and holding that fixed lowers ρ.",
    ),
    "fixed_units_spearman": Column(
        "With active units fixed", _RHO, "The partial rank correlation of Ω and G."
    ),
    "units_advantage_spearman": Column("Active units with Ω", _RHO, "A rank correlation."),
    "units_grad_norm_spearman": Column("Active units with G", _RHO),
    "change_under_noise": Column("Mean change under noise of that norm", ".3f"),
    "change_when_replayed": Column("Mean change with its actions on clean frames", ".3f"),
    # Theory
    "identity_error": Column(
        "Identity's largest error", ".0e", "Of Proposition 3.3. It should be mere rounding."
    ),
    "unevenness": Column(
        "Softmax from uniform", ".2f", "The L1 distance of softmax(Q) from uniform, from 0 to 2."
    ),
    "tightness": Column(
        "Distance over the bound",
        ".2f",
        "The distance from the loss's negative gradient to ∇Ω, over Lemma 3.4's bound on it.",
    ),
    "relative_distance": Column("Distance over ‖∇Ω‖", ".2f"),
    "ascent_rising_share": Column(
        "‖∇Ω‖ rises", _PERCENT, "The share of paths along which it does."
    ),
    "ascent_growth": Column("‖∇Ω‖, end over start", ".2f"),
    **{f"convex_{k}": Column(f"Under the chord, k = {k}", _PERCENT) for k in CORNERS},
    **{f"gap_{k}": Column(f"Mean gap, k = {k}", ".2f") for k in CORNERS},
    # Detection
    "flagged": Column(
        "Flagged by Algorithm 1", _PERCENT, "A share of the episodes that it judged."
    ),
    "caught_by": Column(
        "Online detectors that caught it",
        meaning="Those that raised an alarm in time in over half of the episodes of the monitor's "
        "trial. A trial has the same strength, but may round images to whole grey levels or change "
        "only the newest frame. The table of settings says which.",
    ),
    "clean_mean": Column("Median clean μ", _RHO),
    "clean_deviation": Column("Median clean σ", _RHO),
    "caught": Column("Caught", _counted, "Episodes with an alarm after the onset, and in time."),
    "auroc": Column(
        "Mean AUROC",
        ".2f",
        "The chance that a perturbed episode scores above a clean one. Guessing gives 0.5.",
    ),
    "median_delay": Column("Median delay, in steps", "g"),
    "early_alarms": Column("Alarms before the onset", _COUNT),
    "false_alarms": Column("False alarms on clean episodes", _counted),
    # The audit
    "vanilla": Column("Vanilla's mean", ".3f"),
    "robust": Column("Robust's mean", ".3f"),
    "robust_less_vanilla": Column("Robust less vanilla", ".3f"),
    "vanilla_certified": Column("Vanilla", _PERCENT),
    "robust_certified": Column("Robust", _PERCENT),
    "vanilla_kept": Column("Vanilla", _PERCENT),
    "robust_kept": Column("Robust", _PERCENT),
    "certified_share": Column(
        "States certified", _PERCENT, "Bounds prove that no change within ε flips their action."
    ),
    "greedy_worst_case": Column(
        "Mean greedy worst case",
        points,
        "The score when each step takes the lowest-valued action that interval bounds cannot rule "
        "out (Oikarinen et al., 2021). Where bounds are loose, that is simply the worst action.",
    ),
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
