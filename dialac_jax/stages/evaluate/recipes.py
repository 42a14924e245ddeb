"""The recipes of play and of offline perturbation.

A recipe's fields are all that its trace depends on, so its key is derived from them. Each makes
any range of episodes, which lets more be added later.
"""

import abc
import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from dialac_jax import attacks, perceptual
from dialac_jax.agent.agent import with_firm_bounds
from dialac_jax.attacks.driver import batch_size_for, run_prepared, words_for_each
from dialac_jax.batching import map_states, take_rows
from dialac_jax.geometry.quantities import probe
from dialac_jax.keys import key_from_seed
from dialac_jax.perturbation import Perturbed, prepared
from dialac_jax.play import seeds
from dialac_jax.play.episode import Episode
from dialac_jax.play.loop import play
from dialac_jax.play.spill import Spilled, observations
from dialac_jax.play.step import Measure
from dialac_jax.play.subject import Subject
from dialac_jax.play.trace import Trace, join
from dialac_jax.results.store import stacked
from dialac_jax.results.traces import (
    Change,
    ClosedLoop,
    Examined,
    Example,
    Games,
    Offline,
    Ranked,
    evenly_spaced,
    fields_of,
)
from dialac_jax.stages.evaluate import controls
from dialac_jax.stages.treatment import Treatment
from dialac_jax.workers import Advance

_STREAMED_STATES = 1024


@dataclasses.dataclass(frozen=True)
class Playing:
    """It only lists its episodes, so that several recipes can share a batch.

    Attributes:
        episode: what all its episodes are like, but for their index and their perturbation.
        replays: whether their actions are then played again on clean frames.
    """

    subject: Subject
    episode: Episode
    measure: Measure | None = probe
    treatment: Treatment | None = None
    replays: bool = False

    def episodes(self, indices: range) -> list[Episode]:
        perturbation = self.treatment.perturbation if self.treatment else None
        return [
            dataclasses.replace(self.episode, index=i, perturbation=perturbation) for i in indices
        ]

    def finish(self, indices: range, trace: Trace) -> Games:
        games = fields_of(Games, trace)
        if self.measure is None:
            return Games(**games)
        if self.measure is not probe:
            return Ranked(**games, **trace.measured._asdict())
        return ClosedLoop(
            **games,
            **trace.measured._asdict(),
            effect=Change(**trace.effect._asdict()) if trace.effect else None,
            replayed=controls.pair(self._replayed(indices, trace)) if self.replays else None,
        )

    def _replayed(self, indices: range, trace: Trace) -> Any:
        """Where it went, without what it saw."""
        episodes = [
            dataclasses.replace(self.episode, index=i, replay=actions, max_steps=int(steps))
            for i, actions, steps in zip(indices, trace.actions, trace.steps, strict=True)
        ]
        return join(list(play(self.subject.agent, self.subject.env, episodes))).measured


@dataclasses.dataclass(frozen=True)
class Sample:
    """`count` evenly spaced states of each clean episode. Replaying is cheaper than storing them.

    Attributes:
        games: gives those episodes, once they are played. They follow from `clean`.
    """

    clean: Playing
    count: int
    games: Callable[[], Games] = dataclasses.field(compare=False)
    _held: dict[int, Spilled] = dataclasses.field(default_factory=dict, compare=False)
    _lock: threading.Lock = dataclasses.field(default_factory=threading.Lock, compare=False)

    @property
    def subject(self) -> Subject:
        return self.clean.subject

    def episode(self, index: int) -> Episode:
        """To play again."""
        games = self.games()
        assert games.actions is not None
        known = games.actions[index, : games.steps[index]]
        return dataclasses.replace(self.clean.episode, index=index, known_actions=known)

    def states(self, indices: Sequence[int]) -> Iterator[np.ndarray]:
        with self._lock:
            self._replay_missing(indices)
        for i in indices:
            with self._lock:  # They share a file, and its position.
                states = self._held[i][0]
            yield states

    def _replay_missing(self, indices: Sequence[int]) -> None:
        if missing := [i for i in indices if i not in self._held]:
            lengths = self.games().steps
            wanted = evenly_spaced(lengths, self.count, lengths.max())
            episodes = [dataclasses.replace(self.episode(i), keep_obs=wanted[i]) for i in missing]
            spilled = observations(self.subject.agent, self.subject.env, episodes)
            self._held.update({i: spilled[at : at + 1] for at, i in enumerate(missing)})

    def luck(self, index: int) -> tuple[jax.Array, np.random.Generator]:
        stream = seeds.stream(self.clean.episode.seed, "evaluation", index)
        return key_from_seed(stream.emulator_seed), stream.rng

    def each[T](self, indices: range, measure: Callable[..., T], advance: Advance) -> T:
        """`measure(states, key, rng)` of each episode, with randomness of that episode's own."""
        records = []
        for i, states in zip(indices, self.states(indices), strict=True):
            records.append(measure(states, *self.luck(i)))
            advance(1)
        return stacked(records)


class Computing(abc.ABC):
    """Any recipe that is not plain play."""

    @abc.abstractmethod
    def compute(self, indices: range, advance: Advance) -> Any:
        """Its record for these episodes. `advance` hears of each that is done."""


@dataclasses.dataclass(frozen=True)
class Perturbing(Computing):
    sample: Sample
    treatment: Treatment
    lpips: perceptual.Lpips | None

    def compute(self, indices: range, advance: Advance) -> Offline:
        attacked = self._attacked(indices, advance)
        return self.sample.each(indices, lambda *x: self._measure(next(attacked), *x), advance)

    def _attacked(self, indices: range, advance: Advance) -> Iterator[Perturbed]:
        """Several episodes' states go as one stream, so that no batch ends with an episode."""
        agent = with_firm_bounds(self.sample.subject.agent)
        attack = prepared(self.treatment.perturbation, agent)
        for some in itertools.batched(indices, max(1, _STREAMED_STATES // self.sample.count)):
            states = list(self.sample.states(some))
            keys = (self.sample.luck(i)[0] for i in some)
            words = np.concatenate(list(map(words_for_each, keys, map(len, states))))
            stream = run_prepared(
                attack, words, agent, np.concatenate(states), progress=lambda _: advance(0)
            )
            for start, stop in itertools.pairwise(np.cumsum([0, *map(len, states)])):
                yield take_rows(stream, slice(start, stop))

    def _measure(
        self, attacked: Perturbed, states: np.ndarray, key: jax.Array, rng: np.random.Generator
    ) -> Offline:
        agent, effect = self.sample.subject.agent, attacked._asdict()
        seen, noise = effect.pop("obs"), None
        probed = map_states(probe, agent, seen)
        if not self.treatment.condition.is_shift:
            noise_key = jax.random.fold_in(key, len(states))
            noise = controls.matched_noise(agent, states, effect["l2"], noise_key)
        if self.lpips:
            effect["lpips"] = perceptual.distances(self.lpips, agent.spec, states, seen)
        return Offline(
            steps=np.array(len(states)),
            **probed._asdict(),
            gaps=controls.convexity(agent, seen, probed, rng),
            effect=Change(applied=np.ones(len(states), bool), **effect),
            clean=controls.pair(map_states(probe, agent, states)),
            noise=noise,
        )


@dataclasses.dataclass(frozen=True)
class Examining(Computing):
    """The theory's checks and the clean controls."""

    sample: Sample
    theory_states: int

    def compute(self, indices: range, advance: Advance) -> Examined:
        subject = self.sample.subject
        path = controls.ascent_length(subject, self.sample.episode(0))
        check = functools.partial(controls.clean_checks, subject, self.theory_states, path)
        return self.sample.each(indices, check, advance)


@dataclasses.dataclass(frozen=True)
class Illustrating(Computing):
    """The most changed channel of a state in the middle of the first episode."""

    sample: Sample
    treatment: Treatment

    def compute(self, indices: range, advance: Advance) -> Example:
        agent, perturbation = self.sample.subject.agent, self.treatment.perturbation
        (states,) = self.sample.states(range(1))
        middle, spec = states[len(states) // 2], agent.spec
        # The batch size that the episodes use, so that nothing is compiled for this alone.
        size = batch_size_for(perturbation, len(states))
        out = attacks.run(perturbation, key_from_seed(0), agent, middle[None], batch_size=size)
        clean, seen = spec.planes(spec.floats(middle)), spec.planes(np.asarray(out.obs[0]))
        channel = np.abs(seen - clean).sum((1, 2)).argmax()
        return Example(clean[channel], seen[channel])
