"""Two runs, variants or conditions side by side, with the summaries of Agarwal et al. (2021)."""

from typing import NamedTuple

import numpy as np

from dialac_jax.analysis.study import Group, Study, range_of
from dialac_jax.errors import DialacError, check_choice, unknown
from dialac_jax.results.records import CLEAN, CLOSED_LOOP, OFFLINE, EpisodeRow, Unit
from dialac_jax.results.run import Run
from dialac_jax.results.tables import Row
from dialac_jax.results.traces import Games
from dialac_jax.statistics.aggregates import interquartile_mean, probability_of_improvement
from dialac_jax.statistics.intervals import known, nested_mean, unpaired

WHOLE_GAMES = "whole games"
_NOT_MEASURES = ("condition", "mode", "strength", "episode", "undetermined", "capped")
_ZERO_IF_CLEAN = ("flipped_share", "l1", "l2", "linf", "lpips", "regret")
MEASURES = tuple(name for name in EpisodeRow.__struct_fields__ if name not in _NOT_MEASURES)
_TOTALS = {"score": Games.scores_by, "lives_lost": Games.lives_lost_by}

Names = tuple[str, str]


class _Arm(NamedTuple):
    """One side of a comparison. Whole games have no unit."""

    group: Group
    unit: Unit | None

    @property
    def name(self) -> str:
        return self.unit.label if self.unit else WHOLE_GAMES

    @property
    def mode(self) -> str:
        return self.unit.mode if self.unit else CLOSED_LOOP

    @property
    def step_limit(self) -> int | None:
        return (
            self.unit.max_steps
            if self.unit
            else self.group.first.evaluation.settings.game_max_steps
        )

    def values(self, measure: str, step: int | None) -> dict[int, np.ndarray]:
        """By seed. A total is cut at `step`, so that neither side has had longer to gather it."""

        def read(run: Run) -> np.ndarray:
            if self.unit and not self.group.was_applied(self.unit):
                return np.zeros(0)
            if self.name == CLEAN and measure in _ZERO_IF_CLEAN:
                return np.zeros(len(run.clean.rows))
            games = run.of(self.unit).games if self.unit else run.games
            if games and step and measure in _TOTALS:
                is_whole = measure == "score" and step == self.step_limit
                return games.scores if is_whole else _TOTALS[measure](games, step)
            return run.of(self.unit).column(measure) if self.unit else np.zeros(0)

        return {run.evaluation.seed: read(run) for run in self.group.runs}


def comparison_rows(
    studies: tuple[Study, Study], conditions: Names | None, variants: Names | None, measure: str
) -> list[Row]:
    """A row for each game, variant and condition that both sides have."""
    check_choice("measure", measure, MEASURES)
    groups = _matched_groups(studies, variants)
    arms = [pair for two in groups for pair in _matched_arms(two, conditions)]
    rows = [row for pair in arms if (row := _compared(*pair, measure))]
    if not rows:
        raise DialacError(f"The two sides share no condition for which both have a {measure}.")
    return rows


def _matched_groups(
    studies: tuple[Study, Study], variants: Names | None
) -> list[tuple[Group, Group]]:
    firsts, seconds = (
        _of_variant(study, variant)
        for study, variant in zip(studies, variants or (None, None), strict=True)
    )
    pairs = []
    for first in firsts:
        rivals = [group for group in seconds if group.game == first.game]
        alike = [group for group in rivals if group.label == first.label and not variants]
        pairs += [(first, second) for second in alike or rivals]
    if not pairs:
        games = (", ".join(dict.fromkeys(g.game for g in side)) for side in (firsts, seconds))
        raise DialacError("The two sides share no game: {} against {}.".format(*games))
    return pairs


def _of_variant(study: Study, variant: str | None) -> list[Group]:
    if variant is not None:
        check_choice("variant", variant, dict.fromkeys(group.label for group in study.groups))
    return [group for group in study.groups if variant in (None, group.label)]


def _matched_arms(groups: tuple[Group, Group], conditions: Names | None) -> list[tuple[_Arm, _Arm]]:
    firsts, seconds = (
        [_Arm(group, None), *(_Arm(group, m.unit) for m in group.first.measured)]
        for group in groups
    )
    if not conditions:
        return [(a, b) for a in firsts for b in seconds if (a.name, a.mode) == (b.name, b.mode)]
    firsts, seconds = _named(firsts, conditions[0]), _named(seconds, conditions[1])
    return [(a, b) for a in firsts for b in seconds if a.mode == b.mode]


def _named(arms: list[_Arm], name: str) -> list[_Arm]:
    """A condition's own name stands for all its strengths."""
    found = [arm for arm in arms if name in (arm.name, arm.unit and arm.unit.condition)]
    if not found and len(arms) > 2:  # A variant that only plays clean is passed over.
        raise unknown("condition", name, (arm.name for arm in arms))
    return found


def _compared(first: _Arm, second: _Arm, measure: str) -> Row | None:
    step = None if first.mode == OFFLINE else min(first.step_limit or 0, second.step_limit or 0)
    ours, theirs = first.values(measure, step), second.values(measure, step)
    if not all(len(known(np.concatenate(list(side.values())))) for side in (ours, theirs)):
        return None
    a, b, within = list(ours.values()), list(theirs.values()), range_of(measure)
    others = _windfalls([first, second], step) if step and measure == "score" else np.zeros(0)
    # Episodes of one seed and index share their luck, whatever the agent and the condition.
    is_paired = {s: len(x) for s, x in ours.items()} == {s: len(x) for s, x in theirs.items()}
    if is_paired:
        differences = [ours[seed] - theirs[seed] for seed in ours]
        difference = nested_mean(differences, others=np.concatenate([others, -others]))
    else:
        difference = unpaired(a, b, others)
    return {
        "game": first.group.game,
        "first": _title(first, second),
        "second": _title(second, first),
        "mode": first.mode,
        "measure": measure,
        "step_limit": step if measure in _TOTALS else None,
        "paired": is_paired,
        "difference": difference.clipped((within[0] - within[1], within[1] - within[0])),
        "improvement": probability_of_improvement(a, b),
        "first_mean": nested_mean(a, within, others),
        "second_mean": nested_mean(b, within, others),
        "first_iqm": interquartile_mean(a).clipped(within),
        "second_iqm": interquartile_mean(b).clipped(within),
    }


def _windfalls(arms: list[_Arm], step: int) -> np.ndarray:
    """How far each side's clean scores lie from their mean by that step."""
    scores = (arm.group.clean_scores_by(step) for arm in arms)
    return np.concatenate([x - x.mean() if len(x) else x for x in scores])


def _title(arm: _Arm, other: _Arm) -> str:
    """The condition, after whatever else tells the two sides apart."""
    policies = [side.group.first.evaluation.policy for side in (arm, other)]
    policy = policies[0] if policies[0] != policies[1] else ""
    return ": ".join(filter(None, (arm.group.label or policy, arm.name)))
