"""What each condition costs the agent, beside clean play and random play by the same step."""

import numpy as np

from dialac_jax.analysis.remedies import Remedy, growth_to_settle, larger_sample
from dialac_jax.analysis.study import Group
from dialac_jax.analysis.verdicts import Statement
from dialac_jax.analysis.wording import three_digits
from dialac_jax.results.records import CLOSED_LOOP, Unit
from dialac_jax.results.run import Run
from dialac_jax.results.tables import Row
from dialac_jax.statistics.intervals import UNKNOWN, Estimate, known, median_of, share_lost

HARMS, HARMLESS, UNCLEAR = "harms", "does not harm", "unclear"
NEGLIGIBLE = 0.1  # Of the clean score.
_OPENINGS = {
    HARMS: "It lowers the score beyond noise.",
    HARMLESS: "It does no harm.",
    UNCLEAR: "Whether it lowers the score is unclear.",
}


def score_lost(group: Group, unit: Unit, floor: float = 0.0) -> Estimate:
    """The share of clean play's score by the same step, counted from `floor`."""
    if not group.was_applied(unit):
        return UNKNOWN
    step = unit.max_steps or 0
    clean = group.values(lambda run: run.clean.played.scores_by(step) - floor)
    perturbed = group.values(lambda run: run.of(unit).played.scores - floor)
    return share_lost(clean, perturbed, group.clean_scores_by(step))


def score_kept(group: Group, unit: Unit, floor: float = 0.0) -> Estimate:
    lost = score_lost(group, unit, floor)
    return Estimate(1 - lost.mean, 1 - lost.high, 1 - lost.low, lost.episodes)


def verdict(lost: Estimate, flipped_shares: np.ndarray) -> str:
    """A perturbation that changed no action left every episode as it was."""
    if lost.low > 0:
        return HARMS
    changed_nothing = len(flipped := known(flipped_shares)) and not flipped.any()
    return HARMLESS if lost.high < NEGLIGIBLE or changed_nothing else UNCLEAR


def flipped_shares(group: Group, unit: Unit) -> np.ndarray:
    return np.concatenate(group.values(lambda run: run.of(unit).column("flipped_share")))


def harm_of(group: Group, unit: Unit) -> str:
    return verdict(score_lost(group, unit), flipped_shares(group, unit))


def growth_to_judge(group: Group, unit: Unit) -> int | None:
    lost, flipped = score_lost(group, unit), flipped_shares(group, unit)
    return growth_to_settle(group, lambda narrow: verdict(narrow(lost), flipped) != UNCLEAR)


def harm_statement(group: Group, unit: Unit) -> Statement:
    row, step = harm_row(group, unit), unit.max_steps or 0
    if not group.was_applied(unit):
        remedy = Remedy(f"Lower the start_step of conditions.{unit.condition} to measure it.")
        return Statement("Every episode ended before it began.", "harm", remedy)
    lost, score, clean = row["score_lost"], row["score"].mean, row["clean_score"]
    text = f"{_OPENINGS[row['harm']]} By step {step:,} the mean score is {three_digits(score)},"
    text += f" against {three_digits(clean)} in clean play"
    text += f", so the share lost is {lost:.0%}." if lost.episodes else ", which gives no share."
    text += " It changed no action." if row["flipped_share"] == 0 else ""
    if row["harm"] != UNCLEAR:
        return Statement(text, "harm")
    if not lost.episodes:
        longer = {"evaluate.max_steps": str(4 * group.first.evaluation.settings.max_steps)}
        return Statement(text, "harm", Remedy("Longer episodes give it time to score.", longer))
    return Statement(text, "harm", larger_sample(group, growth_to_judge(group, unit)))


def harm_rows(group: Group) -> list[Row]:
    return [harm_row(group, unit) for unit in group.units(CLOSED_LOOP)]


def harm_row(group: Group, unit: Unit) -> Row:
    step, lost, never_negative = unit.max_steps or 0, score_lost(group, unit), (0, np.inf)
    by_policy = group.values(lambda run: run.games.scores_by(step))
    by_chance = group.values(lambda run: run.random_games.scores_by(step))
    return {
        "game": group.name,
        "condition": unit.label,
        "harm": verdict(lost, flipped_shares(group, unit)),
        "score_lost": lost,
        "lost_by_random_play": share_lost(by_policy, by_chance),
        "step_limit": step,
        "score": group.score_under(unit),
        "clean_score": group.estimate(lambda run: run.clean.played.scores_by(step)).mean,
        "regret": group.column(unit, "regret"),
        "flipped_share": group.column(unit, "flipped_share").mean,
        "lives_lost": group.estimate(
            lambda run: run.of(unit).played.lives_lost_by(step), never_negative
        ),
        "clean_lives_lost": group.estimate(lambda run: run.clean.played.lives_lost_by(step)).mean,
    }


def distance_rows(run: Run) -> list[Row]:
    names = ["l1", "l2", "linf"]
    if any(row.lpips is not None for m in run.measured for row in m.rows):
        names.append("lpips")
    return [
        {
            "condition": m.unit.label,
            "mode": m.unit.mode,
            "flipped_share": Group.of(run).column(m.unit, "flipped_share").mean,
            **{name: median_of(m.column(name)) for name in names},
            "episodes": len(m.rows),
            "states": int(m.column("steps").sum()),
        }
        for m in run.measured[1:]
    ]
