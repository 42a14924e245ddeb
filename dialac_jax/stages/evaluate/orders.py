"""Makes what the store lacks of the traces that an evaluation asks for."""

import collections
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from dialac_jax.play.loop import play
from dialac_jax.play.trace import join
from dialac_jax.provenance import Provenance, provenance_of
from dialac_jax.results.records import Receipts
from dialac_jax.results.store import receipt_for
from dialac_jax.results.workdir import EVALUATION, Workdir
from dialac_jax.stages.evaluate.recipes import Computing, Playing
from dialac_jax.terminal import progress_bar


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


def fill(orders: Sequence[Order], workdir: Workdir) -> Receipts:
    """Play comes first, and all play with one measure shares its batches."""
    receipts, to_compute = {}, list[_Due]()
    to_play = collections.defaultdict[Any, list[_Due]](list)
    for order in orders:
        wanted = provenance_of(order.recipe, order.episodes)
        receipts[order.trace] = receipt_for(wanted)
        if indices := workdir.store.missing(order.trace, wanted):
            recipe = order.recipe
            queue = to_play[recipe.measure] if isinstance(recipe, Playing) else to_compute
            queue.append(_Due(order.trace, order.title, recipe, wanted, indices))
    if to_play or to_compute:
        workdir.withdraw(EVALUATION)
    for alike in to_play.values():
        _play_together(alike, workdir)
    for due in to_compute:
        with progress_bar(due.title, len(due.indices)) as bar:
            workdir.store.add(
                due.trace, due.provenance, due.recipe.compute(due.indices, bar.update)
            )
            bar.update(len(due.indices) - bar.n)
    return receipts


def _play_together(alike: list[_Due], workdir: Workdir) -> None:
    """Each trace is stored as soon as its own episodes are over."""
    first, subject = alike[0], alike[0].recipe.subject
    episodes = [episode for due in alike for episode in due.recipe.episodes(due.indices)]
    title = f"{first.title} and {len(alike) - 1} more" if alike[1:] else first.title
    with progress_bar(title, sum(episode.max_steps or 0 for episode in episodes)) as bar:
        played = play(subject.agent, subject.env, episodes, first.recipe.measure, bar.update)
        for due in alike:
            trace = join(list(itertools.islice(played, len(due.indices))))
            workdir.store.add(due.trace, due.provenance, due.recipe.finish(due.indices, trace))
