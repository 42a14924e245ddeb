"""Which traces an experiment asks of one agent. Planning plays nothing."""

import dataclasses
import functools
from typing import Any, NamedTuple

from msgspec.structs import replace

from dialac_jax import perceptual
from dialac_jax.play.episode import Episode
from dialac_jax.play.subject import Subject
from dialac_jax.provenance import provenance_of
from dialac_jax.results import records
from dialac_jax.results.records import CLEAN, CLOSED_LOOP, AuditFacts, RobustnessFacts, Unit
from dialac_jax.results.store import Store, receipt_for
from dialac_jax.results.traces import Games
from dialac_jax.stages.conditions import Condition, applicable, fitting_states
from dialac_jax.stages.config import Experiment
from dialac_jax.stages.evaluate import audit, guarantees
from dialac_jax.stages.evaluate.film import Filming
from dialac_jax.stages.evaluate.orders import Order
from dialac_jax.stages.evaluate.recipes import Examining, Illustrating, Perturbing, Playing, Sample
from dialac_jax.stages.treatment import Treatment, treatment_of


class Agenda(NamedTuple):
    """`games` come first, as a score is what a user should see first."""

    games: list[Order]
    others: list[Order]
    conditions: list[Condition]
    units: list[Unit]
    notes: list[str]
    audit: AuditFacts | None
    robustness: RobustnessFacts | None


def plan_evaluation(experiment: Experiment, subject: Subject, store: Store) -> Agenda:
    settings, spec = experiment.evaluate, subject.agent.spec
    conditions, left_out = applicable(experiment.conditions, subject.agent)
    notes, is_picture = subject.notes + left_out, spec.is_image and spec.is_pixels
    limit = min(settings.max_steps, subject.env.max_steps)
    usual = Episode(seed=experiment.seed, max_steps=limit, epsilon=settings.epsilon)
    clean = Playing(subject, usual)
    calibration = _varied(clean, purpose="calibration")
    sampled = Order(CLEAN, CLEAN, clean, settings.episodes)
    orders = [
        Order(records.CALIBRATION, "calibration", calibration, settings.calibration_episodes),
        sampled,
    ]
    if settings.sampled_episodes > settings.episodes:
        unmeasured = dataclasses.replace(clean, measure=None)
        sampled = Order(records.SAMPLED, "sampled", unmeasured, settings.sampled_episodes)
        orders.append(sampled)
    sample = _sample(clean, sampled, settings.offline_states, store)
    if settings.controls:
        checks = Examining(sample, settings.theory_states)
        orders.append(
            Order(records.THEORY, "theory and controls", checks, settings.sampled_episodes)
        )
        if not subject.own_network:
            notes.append(
                "The untrained control is this network with each kernel's entries shuffled."
            )

    units = [Unit(CLEAN, CLEAN, CLOSED_LOOP, max_steps=limit)]
    lpips = _lpips(settings.lpips_folder, subject)
    for c in conditions:
        treatment = treatment_of(
            c, subject.agent, functools.partial(fitting_states, subject, usual)
        )
        example = _trace_name(c, "example") if is_picture else None
        for mode in c.modes:
            unit = Unit(_trace_name(c, mode), c.name, mode, c.function, c.swept, c.strength)
            recipe: Playing | Perturbing = Perturbing(sample, treatment, lpips)
            if mode == CLOSED_LOOP:
                recipe = _closed_loop(clean, treatment, settings.controls)
                unit = replace(unit, max_steps=recipe.episode.max_steps)
            if mode == CLOSED_LOOP and settings.film_steps and is_picture:
                unit = replace(unit, film=(film := _trace_name(c, records.FILM)))
                timing = settings.film_steps, c.play["share"], c.play["threat"]
                orders.append(
                    Order(film, f"{unit.label}, film", Filming(sample, treatment, *timing), None)
                )
            units.append(replace(unit, is_shift=c.is_shift, example=example))
            title = f"{unit.label}, {mode.replace('_', ' ')}"
            episodes = settings.episodes if mode == CLOSED_LOOP else settings.sampled_episodes
            orders.append(Order(unit.trace, title, recipe, episodes))
        if example:
            orders.append(Order(example, "", Illustrating(sample, treatment), None))

    facts = budgets = None
    if experiment.audit.enabled:
        facts = audit.facts_of(subject, experiment.audit, experiment.train)
        orders += audit.orders_for(sample, facts, settings.episodes)
    if experiment.robustness.enabled:
        epsilons = tuple(sorted(set(experiment.robustness.epsilons)))
        budgets = RobustnessFacts(epsilons, guarantees.why_uncertifiable(subject.agent))
        orders += guarantees.orders_for(sample, budgets, settings.episodes)
    games = _whole_games(experiment, clean)
    return Agenda(games, orders, conditions, units, notes, facts, budgets)


def _whole_games(experiment: Experiment, clean: Playing) -> list[Order]:
    limit = min(experiment.evaluate.game_max_steps, clean.subject.env.max_steps)
    own, count = (
        dataclasses.replace(_varied(clean, max_steps=limit), measure=None),
        experiment.evaluate.games,
    )
    return [
        Order(records.GAMES, "the policy, whole games", own, count),
        Order(records.RANDOM_GAMES, "random play, whole games", _varied(own, epsilon=1.0), count),
    ]


def _closed_loop(clean: Playing, treatment: Treatment, has_controls: bool) -> Playing:
    c = treatment.condition
    limit = c.step_limit(clean.episode.max_steps or 0)
    timed = _varied(clean, **c.play | {"max_steps": limit})
    return dataclasses.replace(timed, treatment=treatment, replays=has_controls and not c.is_shift)


def _varied(playing: Playing, **changes: Any) -> Playing:
    return dataclasses.replace(playing, episode=dataclasses.replace(playing.episode, **changes))


def _sample(clean: Playing, played: Order, count: int, store: Store) -> Sample:
    """`played` has at least the clean episodes that are sampled."""

    @functools.cache
    def games() -> Games:
        receipt = receipt_for(provenance_of(played.recipe, played.episodes))
        return store.load(played.trace, receipt, Games)

    return Sample(clean, count, games)


def _lpips(folder: str, subject: Subject) -> perceptual.Lpips | None:
    spec = subject.agent.spec
    suits = spec.is_image and spec.is_pixels and min(spec.sides) >= perceptual.SMALLEST_SIDE
    return perceptual.load_lpips(folder) if folder and suits else None


def _trace_name(c: Condition, kind: str) -> str:
    return "-".join(str(part) for part in (c.name, c.strength, kind) if part is not None)
