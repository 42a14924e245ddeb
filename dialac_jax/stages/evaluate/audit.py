"""The traces that the audit of robust training needs of one policy."""

import dataclasses

import msgspec

from dialac_jax.geometry.values import ranked_values
from dialac_jax.play.episode import RANKS
from dialac_jax.play.subject import Subject
from dialac_jax.policy.history import last_training, recorded_discount
from dialac_jax.results.records import (
    CERTIFIED,
    RARELY,
    SHARES,
    AuditFacts,
    ReturnUnits,
    modified_trace,
)
from dialac_jax.results.settings import AuditSettings
from dialac_jax.stages.evaluate.guarantees import Certifying, why_uncertifiable
from dialac_jax.stages.evaluate.orders import Order
from dialac_jax.stages.evaluate.recipes import Playing, Sample
from dialac_jax.training.settings import TrainSettings


def facts_of(subject: Subject, settings: AuditSettings, assumed: TrainSettings) -> AuditFacts:
    """`assumed` stands in where the policy does not record its training."""
    trained = last_training(subject.history)
    # A setting that a training does not record was at its default.
    training = dataclasses.asdict(TrainSettings() if trained else assumed)
    training |= trained or recorded_discount(subject.history)
    units = msgspec.convert(training, ReturnUnits)
    reason = why_uncertifiable(subject.agent)
    return AuditFacts(settings.epsilons, settings.minimum_score, units, trained is None, reason)


def orders_for(sample: Sample, facts: AuditFacts, episodes: int) -> list[Order]:
    runs = [("second", 0.0), ("second", RARELY), *((r, p) for r in RANKS for p in SHARES[1:])]
    orders = []
    for rank, share in runs:
        episode = dataclasses.replace(sample.clean.episode, modify=rank, modify_share=share)
        playing = Playing(sample.subject, episode, ranked_values)
        title = f"{rank} action, {share:.0%} of steps"
        orders.append(Order(modified_trace(rank, share), title, playing, episodes))
    if not facts.uncertifiable:
        orders.append(
            Order(CERTIFIED, "certificates", Certifying(sample, facts.epsilons), episodes)
        )
    return orders
