"""The stretches of play that a report's player shows."""

from typing import NamedTuple

import numpy as np

from dialac_jax.results.records import FILM
from dialac_jax.results.run import Run
from dialac_jax.results.traces import Film


class Reel(NamedTuple):
    """One perturbation beside clean play.

    Attributes:
        shared_frames: how many are of one game on both sides. None where actions were not kept.
    """

    label: str
    film: Film
    shared_frames: int | None


def reels(run: Run) -> list[Reel]:
    traces = {m.unit.label: m.unit.film for m in run.closed_loop if m.unit.film}
    if run.evaluation.film:
        traces[run.evaluation.film] = FILM
    films = {label: run.trace(trace, Film) for label, trace in traces.items()}
    return [Reel(label, film, shared_frames(film)) for label, film in films.items()]


def shared_frames(film: Film) -> int | None:
    """The frame at which the two sides first act differently is still the same on both."""
    clean, perturbed = film.clean.played, film.perturbed.played
    if clean is None or perturbed is None:
        return None
    length = min(len(clean), len(perturbed))
    differing = np.flatnonzero(clean[:length] != perturbed[:length])
    return int(differing[0]) + 1 if len(differing) else length
