"""What was caught: by Algorithm 1 in whole episodes, and by each detector within a deadline."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from dialac_jax.analysis.published import PERTURBATIONS
from dialac_jax.analysis.study import Group
from dialac_jax.detection.dialac import ABSENT, PRESENT, UNDETERMINED
from dialac_jax.detection.protocol import Scored, ours_among
from dialac_jax.results.records import CLEAN, CLOSED_LOOP, Unit
from dialac_jax.results.run import Measured, Run
from dialac_jax.results.tables import Row
from dialac_jax.statistics.intervals import (
    SHARE,
    Estimate,
    known,
    mean_of,
    median_of,
    nested_share,
    over_seeds,
    share_interval,
)


def flags(m: Measured) -> np.ndarray:
    """Algorithm 1 on each episode: 1, 0, or NaN where it is undetermined, which is no miss."""
    return np.array([{PRESENT: 1, ABSENT: 0}.get(j.verdict, np.nan) for j in m.judgements])


def flagged(group: Group, unit: Unit) -> Estimate:
    return nested_share(group.values(lambda run: flags(run.of(unit))))


def kinds_named(group: Group) -> Estimate:
    """The share of episodes whose ρ is nearest to the mean of a condition of their own kind.

    An episode has one seed under every condition, so its trials count as one cluster.
    """
    by_run = group.values(_is_named_rightly)
    episodes = [trials for run in by_run for trials in run.T]
    return over_seeds(list(map(mean_of, by_run)), nested_share(episodes)).clipped(SHARE)


def _is_named_rightly(run: Run) -> np.ndarray:
    """(conditions, episodes). The means leave the episode out, in every condition."""
    tried = [m for m in run.closed_loop if m.unit.function in PERTURBATIONS]
    rho = np.array([m.column("spearman") for m in tried])
    named = np.full(rho.shape, np.nan)
    for condition, episode in np.argwhere(~np.isnan(rho)):
        means = np.array([mean_of(np.delete(row, episode)) for row in rho])
        if not np.isnan(means).all():
            nearest = tried[np.nanargmin(np.abs(means - rho[condition, episode]))]
            named[condition, episode] = nearest.unit.function == tried[condition].unit.function
    return named


def flagged_rows(group: Group) -> list[Row]:
    def row(unit: Unit) -> Row:
        judged = np.concatenate(group.values(lambda run: flags(run.of(unit))))
        return {
            "game": group.name,
            "condition": unit.label,
            "flagged": flagged(group, unit),
            "episodes": len(judged),
            "undetermined": len(judged) - len(known(judged)),
            "change": group.change(unit) if unit.trace != CLEAN else None,
            "step_limit": unit.max_steps,
            "ended_early": sum(np.sum(~run.of(unit).played.capped) for run in group.runs),
        }

    return [row(unit) for unit in (group.first.clean.unit, *group.units(CLOSED_LOOP))]


def algorithm1_rows(run: Run) -> list[Row]:
    def row(m: Measured) -> Row:
        reasons = [j.reason for j in m.judgements if j.verdict == UNDETERMINED]
        return {
            "condition": m.unit.label,
            "mode": m.unit.mode,
            "flagged": flagged(Group.of(run), m.unit),
            "episodes": len(m.judgements),
            "undetermined": len(reasons),
            "clean_mean": median_of([j.mean for j in m.judgements]),
            "clean_deviation": median_of([j.deviation for j in m.judgements]),
            "states": sum(j.steps for j in m.judgements),
            "reason": reasons[0] if reasons else "",
        }

    return list(map(row, run.measured))


class Catches(NamedTuple):
    """One detector under one perturbation, in the `episodes` that lived to their onset."""

    episodes: int
    caught: int
    early_alarms: int
    delays: list[int]
    auroc: float | None


def alarm_steps(trial: Scored, detector: str) -> np.ndarray:
    """The first step of each episode that is over the threshold, or -1."""
    over = trial.excess[detector] > 0
    return np.where(over.any(1), over.argmax(1), -1)


def false_alarms(clean: Scored, detector: str) -> tuple[int, int]:
    return int(np.sum(alarm_steps(clean, detector) >= 0)), len(clean.steps)


def catches(perturbed: Scored, clean: Scored, detector: str, deadline: int) -> Catches:
    """An alarm before the onset is a false one, and leaves nothing to catch.

    AUROC sets the peak score after the onset against clean episodes' peaks over the same steps.
    """
    onsets, alarms = perturbed.onsets, alarm_steps(perturbed, detector)
    reached = perturbed.steps > onsets
    delays = (alarms - onsets)[reached & (alarms >= onsets) & (alarms < onsets + deadline)]
    wins = []
    for i in np.flatnonzero(reached):
        window = slice(onsets[i], min(onsets[i] + deadline, perturbed.steps[i]))
        rivals = clean.excess[detector][clean.steps >= window.stop, window]
        if rivals.size:
            lead = perturbed.excess[detector][i, window].max() - rivals.max(1)
            wins += list((1 + np.sign(lead)) / 2)
    return Catches(
        episodes=int(reached.sum()),
        caught=len(delays),
        early_alarms=int(np.sum(reached & (alarms >= 0) & (alarms < onsets))),
        delays=delays.tolist(),
        auroc=float(np.mean(wins)) if wins else None,
    )


class UndetectedHarm(NamedTuple):
    """Points from the onset to the alarm or the deadline, summed over episodes.

    Attributes:
        lost: under attack, against `clean`, which clean play earned in those same steps.
        at_stake: what clean play earned up to the deadline.
    """

    lost: float
    clean: float
    at_stake: float
    episodes: int
    alarms: int


def undetected_harm(
    onsets: np.ndarray,
    alarms: np.ndarray,
    attacked_rewards: Sequence[np.ndarray],
    clean_rewards: Sequence[np.ndarray],
    deadline: int,
) -> UndetectedHarm:
    ends = np.where(alarms < 0, onsets + deadline, np.clip(alarms, onsets, onsets + deadline))

    def points(rewards: Sequence[np.ndarray], ends: np.ndarray) -> float:
        return float(sum(x[a:b].sum() for x, a, b in zip(rewards, onsets, ends, strict=True)))

    clean = points(clean_rewards, ends)
    return UndetectedHarm(
        lost=clean - points(attacked_rewards, ends),
        clean=clean,
        at_stake=points(clean_rewards, onsets + deadline),
        episodes=len(onsets),
        alarms=int(np.sum(alarms >= 0)),
    )


def catches_by_condition(run: Run, detector: str) -> dict[str, Catches]:
    deadline = run.diagnosis.settings.deadline_steps
    return {
        label: catches(trial, run.trials[CLEAN], detector, deadline)
        for label, trial in run.trials.items()
        if label != CLEAN
    }


def pooled_catches(outcomes: Iterable[Catches]) -> Row:
    """AUROC is the mean over the perturbations, and all else is over their episodes."""
    listed = list(outcomes)
    return {
        "caught": share_interval(sum(c.caught for c in listed), sum(c.episodes for c in listed)),
        "median_delay": median_of([delay for c in listed for delay in c.delays]),
        "auroc": mean_of([c.auroc for c in listed if c.auroc is not None]),
        "early_alarms": sum(c.early_alarms for c in listed),
    }


def detector_rows(run: Run) -> list[Row]:
    return [
        {"detector": name, **pooled_catches(catches_by_condition(run, name).values())}
        | {"false_alarms": share_interval(*false_alarms(run.trials[CLEAN], name))}
        for name in _detectors(run)
    ]


def detector_condition_rows(run: Run) -> list[Row]:
    return [
        {"detector": name, "condition": label, **pooled_catches([outcome])}
        for name in _detectors(run)
        for label, outcome in catches_by_condition(run, name).items()
    ]


def _detectors(run: Run) -> list[str]:
    names = run.trials[CLEAN].excess if run.trials else ()
    return sorted(names, key=lambda name: (name != ours_among(names), name))
