"""An agent at each budget: its worst score over the attacks, and what is flipped and certified."""

from typing import NamedTuple

import numpy as np

from dialac_jax.agent.pixels import GREY_LEVELS
from dialac_jax.analysis.harm import (
    HARMS,
    UNCLEAR,
    growth_to_judge,
    harm_of,
    score_kept,
)
from dialac_jax.analysis.remedies import larger_sample
from dialac_jax.analysis.study import Group, Study
from dialac_jax.analysis.verdicts import Statement
from dialac_jax.results.records import (
    CERTIFIED_BY_BUDGET,
    CLOSED_LOOP,
    OFFLINE,
    RobustnessFacts,
    Unit,
    worst_case_trace,
)
from dialac_jax.results.run import Run
from dialac_jax.results.tables import Row
from dialac_jax.results.traces import Certified, Games, Offline
from dialac_jax.statistics.intervals import SHARE, UNKNOWN, Estimate


class BudgetUnit(NamedTuple):
    """The column that ε is shown in, and what it is multiplied by there."""

    column: str
    scale: float

    @classmethod
    def of(cls, group: Group) -> "BudgetUnit":
        is_pixels = group.first.evaluation.description["is_pixels"]
        return cls("grey_levels", GREY_LEVELS) if is_pixels else cls("epsilon", 1)

    @property
    def title(self) -> str:
        return "ε" if self.scale == 1 else "ε, in grey levels"

    def text(self, epsilon: float) -> str:
        return f"ε = {epsilon * self.scale:.3g}" + ("" if self.scale == 1 else f"/{self.scale}")


def is_robustness(study: Study) -> bool:
    return all(run.evaluation.robustness for run in study.runs)


def budgets(group: Group) -> list[float]:
    return sorted({epsilon for epsilon, _ in _attacks(group, CLOSED_LOOP)})


def worst_attack(group: Group, epsilon: float) -> Unit | None:
    """The one that leaves the least of the score. An attacker need not use all of a budget."""
    kept = {unit: score_kept(group, unit).mean for unit in _within(group, CLOSED_LOOP, epsilon)}
    if not all(np.isfinite(share) for share in kept.values()):  # Clean play scored nothing.
        kept = {unit: group.score_under(unit).mean for unit in kept}
    return min(kept, key=kept.__getitem__, default=None)


def flipped(group: Group, epsilon: float) -> Estimate:
    """The share of clean play's states that any attack flips within this budget."""
    if not (units := _within(group, OFFLINE, epsilon)):
        return UNKNOWN

    def shares(run: Run) -> np.ndarray:
        traces = [run.trace(unit.trace, Offline) for unit in units]
        flips = np.any([trace.effect.flipped for trace in traces if trace.effect], axis=0)
        return flips.sum(1) / traces[0].steps

    return group.estimate(shares, SHARE)


def robustness_rows(group: Group) -> list[Row]:
    column, scale = BudgetUnit.of(group)
    rows = [{"agent": agent_name(group), column: 0.0, "score": group.clean("score")}]
    for epsilon in _facts(group).epsilons:
        worst = worst_attack(group, epsilon)
        rows.append(
            {
                "agent": agent_name(group),
                column: epsilon * scale,
                "score": group.score_under(worst) if worst else None,
                "kept": score_kept(group, worst) if worst else None,
                "attack": worst.condition if worst else None,
                "flipped_share": flipped(group, epsilon),
                **_guarantees(group, epsilon),
            }
        )
    return [dict.fromkeys(rows[-1]) | row for row in rows]


def breaking_point(group: Group) -> Statement:
    """The smallest budget at which the worst attack clearly lowers the score."""
    name, scale = agent_name(group), BudgetUnit.of(group)
    worst = {epsilon: unit for epsilon in budgets(group) if (unit := worst_attack(group, epsilon))}
    if not worst:
        return Statement(f"{name} played under no attack that has a budget.", "robustness")
    for epsilon, unit in worst.items():
        if harm_of(group, unit) == HARMS:
            text = f"{name} first loses score beyond noise at {scale.text(epsilon)}, where it keeps"
            return Statement(f"{text} {score_kept(group, unit):.0%} of its mean.", "robustness")
    epsilon, unit = max(worst), worst[max(worst)]
    text = f"No attack clearly lowers the score of {name} up to {scale.text(epsilon)}, where the"
    text += f" share of its mean that it keeps is {score_kept(group, unit):.0%}."
    is_open = harm_of(group, unit) == UNCLEAR
    remedy = larger_sample(group, growth_to_judge(group, unit)) if is_open else None
    return Statement(text, "robustness", remedy)


def agent_name(group: Group) -> str:
    return group.label or group.first.evaluation.policy


def uncertifiable(study: Study) -> list[str]:
    reasons = {agent_name(group): _facts(group).uncertifiable for group in study.groups}
    return [f"{name} has no certificates. {reason}" for name, reason in reasons.items() if reason]


def _guarantees(group: Group, epsilon: float) -> Row:
    facts = _facts(group)
    if facts.uncertifiable:
        return {"certified_share": UNKNOWN, "greedy_worst_case": UNKNOWN}
    place = facts.epsilons.index(epsilon)
    return {
        "certified_share": group.estimate(
            lambda run: run.trace(CERTIFIED_BY_BUDGET, Certified).shares[:, place], SHARE
        ),
        "greedy_worst_case": group.estimate(
            lambda run: run.trace(worst_case_trace(epsilon), Games).scores
        ),
    }


def _facts(group: Group) -> RobustnessFacts:
    assert group.first.evaluation.robustness
    return group.first.evaluation.robustness


def _within(group: Group, mode: str, epsilon: float) -> list[Unit]:
    return [unit for own, unit in _attacks(group, mode) if own <= epsilon]


def _attacks(group: Group, mode: str) -> list[tuple[float, Unit]]:
    """Those that list their budgets."""
    units = (unit for unit in group.units(mode) if unit.swept == "epsilon")
    return [(unit.strength, unit) for unit in units if isinstance(unit.strength, int | float)]
