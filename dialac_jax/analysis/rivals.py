"""Claim 2: whether Duel correlates more than Prior, and a better agent more than a worse one."""

import numpy as np

from dialac_jax.analysis.published import DUEL, PRIOR
from dialac_jax.analysis.remedies import HALVING, Narrow, Remedy
from dialac_jax.analysis.study import Group, Reader, Study
from dialac_jax.analysis.verdicts import (
    FAILS,
    HOLDS,
    INCONCLUSIVE,
    NOT_TESTED,
    Finding,
    above,
    finding,
)
from dialac_jax.analysis.wording import counted
from dialac_jax.files import Json
from dialac_jax.policy.history import is_robust, trained_steps, training_curve
from dialac_jax.results.records import TRAINED
from dialac_jax.results.request import Request
from dialac_jax.results.tables import frame
from dialac_jax.statistics.correlation import MIN_SAMPLES
from dialac_jax.statistics.intervals import CORRELATION, Estimate, mean_interval, unpaired

FEWEST_SEEDS = 3
_RIVALS = {
    "sweep.variants.duel.network.head": "dueling",
    "sweep.variants.prior.network.head": "plain",
    "sweep.variants.prior.train.priority_exponent": "0.6",
}


def _train_both(seeds: int = FEWEST_SEEDS) -> Remedy:
    sentence = f"This trains both kinds of agent with {seeds} seeds each, which takes hours."
    overrides = {"sweep.seeds": ",".join(map(str, range(seeds)))} | _RIVALS
    return Remedy(sentence, other=Request("sweep", "cpu", overrides))


def duel_leads(study: Study, group: Group) -> Finding:
    prior = _nearest(study, group, PRIOR)
    duel = _nearest(study, group, DUEL, prior and trained_steps(prior.first.history))
    if not (duel and prior):
        return Finding(NOT_TESTED, f"There is no {PRIOR if duel else DUEL} agent.", _train_both())

    def lead(read: Reader) -> Estimate:
        return unpaired(duel.policies.values(read), prior.policies.values(read))

    rho, score = lead(lambda run: run.clean.column("spearman")), lead(lambda run: run.games.scores)
    seeds = len(duel.policies.runs), len(prior.policies.runs)
    evidence = (
        f"Duel less Prior is {rho:.2f} in mean ρ and {score:,.0f} in mean score. "
        f"Duel has {counted(seeds[0], 'training seed')}, and Prior has {seeds[1]}."
    )
    if min(seeds) < FEWEST_SEEDS:
        return Finding(INCONCLUSIVE, evidence, _train_both())

    def decide(narrow: Narrow) -> str:
        higher = above(narrow(rho))
        return FAILS if higher == HOLDS and above(narrow(score)) == FAILS else higher

    found = finding(duel, decide, evidence)
    if found.verdict != INCONCLUSIVE or duel.first.evaluation.policy == TRAINED:
        return found
    # These policies came from files, so another seed of this sweep would train no new one.
    return found._replace(remedy=_train_both(min(seeds) * HALVING))


def _nearest(study: Study, group: Group, algorithm: str, steps: int | None = None) -> Group | None:
    """The game's group of that algorithm that shares the most swept settings with this one.

    One that was trained for `steps` comes first, since only equal budgets compare algorithms.
    Among equals, it is the one with the most training seeds.
    """
    own = set(group.label.split(", ")) - {""}
    fitting = (g for g in study.groups if (g.game, g.algorithm) == (group.game, algorithm))

    def closeness(other: Group) -> tuple[bool, int, int]:
        is_as_long = trained_steps(other.first.history) == steps
        return is_as_long, len(own & set(other.label.split(", "))), len(other.policies.runs)

    return max(fitting, key=closeness, default=None)


def better_correlates_more(study: Study, group: Group) -> Finding:
    link = along_trainings_of(study, group.game)
    if not link.episodes:
        return Finding(NOT_TESTED, "No training left enough checkpoints.", _train_both())
    evidence = (
        f"Over the checkpoints of {counted(link.episodes, 'training')}, the mean rank correlation "
        f"of ρ and the score is {link:.2f}."
    )
    if link.episodes < FEWEST_SEEDS:
        return Finding(INCONCLUSIVE, evidence, _train_both())
    if above(link) == INCONCLUSIVE:
        return Finding(INCONCLUSIVE, evidence, _train_both(link.episodes * HALVING // 2))
    return Finding(above(link), evidence)


def along_trainings_of(study: Study, game: str) -> Estimate:
    return along_training([run.history for run in study.runs if run.evaluation.game == game])


def along_training(histories: list[list[Json]]) -> Estimate:
    """The rank correlation of ρ and the score over a training's checkpoints.

    Those follow from each other, so the interval is over trainings. One that another went on from
    is a part of that other. The robust regulariser moves ρ by itself, so it is left out.
    """
    curves = [training_curve(history) for history in histories if not is_robust(history)]
    distinct: list[list[Json]] = []
    for curve in sorted(curves, key=len, reverse=True):
        if not any(longer[: len(curve)] == curve for longer in distinct):
            distinct.append(curve)
    return mean_interval(list(map(_rho_against_score, distinct)), CORRELATION)


def _rho_against_score(curve: list[Json]) -> float:
    points = [{"rho": p["spearman"], "score": p["score"]} for p in curve if p["spearman"]]
    if len(points) < MIN_SAMPLES or (frame(points).nunique() < 2).any():
        return np.nan
    # Not our own, because a sweep's launcher must not take a device.
    return float(frame(points).corr("spearman").to_numpy()[0, 1])
