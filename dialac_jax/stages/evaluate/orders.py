"""Makes what the store lacks of the traces that an evaluation asks for."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from dialac_jax.batch_sizes import batch_sizes
from dialac_jax.play.loop import play
from dialac_jax.play.subject import Subject
from dialac_jax.play.trace import join
from dialac_jax.provenance import Provenance, provenance_of
from dialac_jax.results.records import Receipts
from dialac_jax.results.store import Store, receipt_for
from dialac_jax.results.workdir import EVALUATION, Workdir
from dialac_jax.stages.evaluate.recipes import Computing, Playing
from dialac_jax.workers import Advance, Errand, run_errands


class Order(NamedTuple):
    """A trace by a recipe. `episodes` is None for one that is not made of episodes."""

    trace: str
    title: str
    recipe: Playing | Computing
    episodes: int | None


class _Due(NamedTuple):
    trace: str
    title: str
    recipe: Any
    provenance: Provenance
    indices: range


def fill(orders: Sequence[Order], subject: Subject, workdir: Workdir) -> Receipts:
    """Play comes first, since the other recipes sample its episodes."""
    receipts, to_play, to_compute = {}, list[_Due](), list[_Due]()
    for order in orders:
        wanted = provenance_of(order.recipe, order.episodes)
        receipts[order.trace] = receipt_for(wanted)
        if indices := workdir.store.missing(order.trace, wanted):
            queue = to_play if isinstance(order.recipe, Playing) else to_compute
            queue.append(_Due(order.trace, order.title, order.recipe, wanted, indices))
    if to_play or to_compute:
        workdir.withdraw(EVALUATION)
    store, side_by_side = workdir.store, subject.env.runs_in_background
    run_errands([_playing(together, store) for together in _in_batches(to_play)], side_by_side)
    run_errands([_computing(due, store) for due in to_compute], side_by_side)
    return receipts


def _in_batches(to_play: list[_Due]) -> list[list[_Due]]:
    """Conditions with one measure play together for as long as they fit one batch."""
    batches: list[list[_Due]] = []
    room, measure = 0, None
    for due in to_play:
        if len(due.indices) > room or due.recipe.measure != measure:
            batches.append([])
            room, measure = batch_sizes().acting, due.recipe.measure
        batches[-1].append(due)
        room -= len(due.indices)
    return batches


def _playing(together: list[_Due], store: Store) -> Errand:
    first, subject = together[0], together[0].recipe.subject
    episodes = [episode for due in together for episode in due.recipe.episodes(due.indices)]

    def work(advance: Advance) -> None:
        played = play(subject.agent, subject.env, episodes, first.recipe.measure, advance)
        for due in together:
            trace = join(list(itertools.islice(played, len(due.indices))))
            store.add(due.trace, due.provenance, due.recipe.finish(due.indices, trace))

    title = f"{first.title} and {len(together) - 1} more" if together[1:] else first.title
    return Errand(title, sum(episode.max_steps or 0 for episode in episodes), work)


def _computing(due: _Due, store: Store) -> Errand:
    def work(advance: Advance) -> None:
        store.add(due.trace, due.provenance, due.recipe.compute(due.indices, advance))

    return Errand(due.title, len(due.indices), work)
