"""The traces that the evaluate stage can make, each with the inputs that decide it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from dialac_jax import attacks, perceptual
from dialac_jax.attacks.driver import batch_size_for
from dialac_jax.batching import map_states, stack_padded
from dialac_jax.files import Arrays, Json
from dialac_jax.geometry.quantities import probe
from dialac_jax.keys import key_from_seed
from dialac_jax.perturbation import Perturbation
from dialac_jax.play import seeds
from dialac_jax.play.episode import Episode
from dialac_jax.play.loop import play
from dialac_jax.play.spill import Spilled, observations
from dialac_jax.play.step import Measure
from dialac_jax.play.subject import Subject
from dialac_jax.play.trace import Trace, join
from dialac_jax.results import traces
from dialac_jax.results.traces import Unit
from dialac_jax.results.workdir import Workdir
from dialac_jax.stages.conditions import CLEAN, CLOSED_LOOP, Condition, fitting_states
from dialac_jax.stages.config import EvaluateSettings
from dialac_jax.stages.evaluate import controls

GAMES, RANDOM_GAMES, CALIBRATION, THEORY = "games", "random-games", "calibration", "theory"

Advance = Callable[[int], object]


class PlayJob(NamedTuple):
    """A trace of play. It only lists its episodes, so that several jobs can share a batch.

    Attributes:
        episodes: called late, since a perturbation may have to be fitted first.
    """

    trace: str
    title: str
    inputs: Json
    episodes: Callable[[], list[Episode]]
    measure: Measure | None = probe
    finish: Callable[[Trace], Arrays] = traces.as_arrays


class ComputeJob(NamedTuple):
    """Any other trace. `compute` reports its progress, up to `total`."""

    trace: str
    title: str
    inputs: Json
    total: int
    compute: Callable[[Advance], Arrays]


@dataclasses.dataclass
class Jobs:
    """Makes the jobs for one agent. A job's `inputs` are all that its result depends on."""

    settings: EvaluateSettings
    seed: int
    subject: Subject
    workdir: Workdir

    def __post_init__(self) -> None:
        self.agent, self.env = self.subject.agent, self.subject.env
        self.max_steps = min(self.settings.max_steps, self.env.max_steps)
        self._made: dict[tuple[str, Any], Perturbation] = {}
        spec, folder = self.agent.spec, self.settings.lpips_folder
        suits_lpips = (
            spec.is_image and spec.is_pixels and min(spec.sides) >= perceptual.SMALLEST_SIDE
        )
        self._lpips = perceptual.load_lpips(folder) if folder and suits_lpips else None

    def score_jobs(self) -> list[PlayJob]:
        whole: Json = {
            "count": self.settings.games,
            "max_steps": min(self.settings.game_max_steps, self.env.max_steps),
            "measure": None,
        }
        random = self.play_job(RANDOM_GAMES, "random play, whole games", **whole, epsilon=1.0)
        return [
            self.play_job(GAMES, "the policy, whole games", **whole),
            random._replace(inputs=random.inputs | {"policy": None}),
        ]

    def clean_jobs(self) -> list[PlayJob]:
        count = self.settings.calibration_episodes
        return [
            self.play_job(CALIBRATION, "clean, for calibration", count, purpose="calibration"),
            self.play_job(CLEAN, CLEAN),
        ]

    def condition_job(self, c: Condition, unit: Unit) -> PlayJob | ComputeJob:
        title = f"{unit.label}, {unit.mode.replace('_', ' ')}"
        if unit.mode == CLOSED_LOOP:
            timing = c.play | {"max_steps": self.step_limit(c)}
            replays = self.settings.controls and not c.is_shift
            return PlayJob(
                unit.trace,
                title,
                self.condition_inputs(c) | timing | {"replays": replays},
                lambda: self.episodes(**timing, perturbation=self.perturbation(c)),
                finish=functools.partial(self._closed_loop, c, replays),
            )
        inputs = self.condition_inputs(c) | self.sampled_inputs()
        inputs |= {"lpips": self._lpips and perceptual.DESCRIPTION}
        total = self.settings.episodes * self.settings.offline_states
        return ComputeJob(unit.trace, title, inputs, total, functools.partial(self._offline, c))

    def theory_job(self) -> ComputeJob:
        count = self.settings.theory_states

        def check(i: int, states: np.ndarray, advance: Advance) -> Arrays:
            arrays = controls.clean_checks(self.subject, states, count, *self._randomness(i))
            advance(1)
            return arrays

        inputs = self.sampled_inputs() | {"theory_states": count}
        compute = functools.partial(self._each_episode, check)
        return ComputeJob(THEORY, "theory and controls", inputs, self.settings.episodes, compute)

    def play_job(
        self,
        name: str,
        title: str,
        count: int | None = None,
        measure: Measure | None = probe,
        **changes: Any,
    ) -> PlayJob:
        inputs = self._inputs(count, **changes) | {"measure": measure and measure.__name__}
        return PlayJob(name, title, inputs, lambda: self.episodes(count, **changes), measure)

    def episodes(self, count: int | None = None, **changes: Any) -> list[Episode]:
        fields = self._usual_fields() | changes
        return [Episode(index=i, **fields) for i in range(count or self.settings.episodes)]

    def step_limit(self, c: Condition) -> int:
        return min(c.play["max_steps"] or self.max_steps, self.max_steps)

    def condition_inputs(self, c: Condition) -> Json:
        what = {"function": c.function, "settings": c.settings, "source": c.source_digest}
        return self._inputs() | what

    def sampled_inputs(self) -> Json:
        """What `states` depends on."""
        return self._inputs() | {"states": self.settings.offline_states}

    def _usual_fields(self) -> Json:
        return {"max_steps": self.max_steps, "seed": self.seed, "epsilon": self.settings.epsilon}

    def _inputs(self, count: int | None = None, **changes: Any) -> Json:
        episodes = {"episodes": count or self.settings.episodes}
        return self.subject.identity | episodes | self._usual_fields() | changes

    @functools.cached_property
    def states(self) -> Spilled:
        """Evenly spaced states of each clean episode. Replaying is cheaper than storing them."""
        steps = self.workdir.trace(CLEAN)["steps"]
        wanted = traces.evenly_spaced(steps, self.settings.offline_states, steps.max())
        episodes = [
            dataclasses.replace(episode, keep_obs=keep)
            for episode, keep in zip(self.episodes(), wanted, strict=True)
        ]
        return observations(self.agent, self.env, episodes)

    def perturbation(self, c: Condition) -> Perturbation:
        states = functools.partial(fitting_states, self.agent, self.env, **self._usual_fields())
        if (c.name, c.strength) not in self._made:
            self._made[c.name, c.strength] = c.made_for(self.agent, states)
        return self._made[c.name, c.strength]

    def _closed_loop(self, c: Condition, replays: bool, trace: Trace) -> Arrays:
        arrays = traces.as_arrays(trace) | self._example(c)
        if replays:  # The same actions on clean frames: where it went, without what it saw.
            episodes = [
                dataclasses.replace(episode, replay=actions, max_steps=int(steps))
                for episode, actions, steps in zip(
                    self.episodes(), trace.actions, trace.steps, strict=True
                )
            ]
            replayed = join(list(play(self.agent, self.env, episodes)))
            arrays |= controls.pair(replayed.measured, "replayed_")
        return arrays

    def _offline(self, c: Condition, advance: Advance) -> Arrays:
        def perturb(i: int, states: np.ndarray, advance: Advance) -> Arrays:
            key, rng = self._randomness(i)
            out = attacks.run(self.perturbation(c), key, self.agent, states, progress=advance)
            arrays: Json = out._asdict() | {"applied": np.ones(len(states), bool)}
            seen = arrays.pop("obs")
            probed = map_states(probe, self.agent, seen)
            arrays |= probed._asdict() | controls.convexity(self.agent, seen, probed, rng)
            arrays |= controls.pair(map_states(probe, self.agent, states), "clean_")
            if not c.is_shift:
                noise_key = jax.random.fold_in(key, len(states))
                arrays |= controls.matched_noise(self.agent, states, arrays["l2"], noise_key)
            if self._lpips:
                arrays["lpips"] = perceptual.distances(self._lpips, self.agent.spec, states, seen)
            return arrays

        return self._each_episode(perturb, advance) | self._example(c)

    def _each_episode(
        self, measure: Callable[[int, np.ndarray, Advance], Arrays], advance: Advance
    ) -> Arrays:
        steps, episodes = [], []
        for i, states in enumerate(self.states):
            steps.append(len(states))
            episodes.append(measure(i, states, advance))
        return {"steps": np.array(steps), **stack_padded(episodes)}

    def _randomness(self, episode: int) -> tuple[jax.Array, np.random.Generator]:
        stream = seeds.stream(self.seed, "evaluation", episode)
        return key_from_seed(stream.emulator_seed), stream.rng

    def _example(self, c: Condition) -> Arrays:
        """The most changed channel of a state in the middle of the first episode."""
        spec = self.agent.spec
        if not (spec.is_image and spec.is_pixels):
            return {}
        episode, perturbation = self.states[0], self.perturbation(c)
        middle = episode[len(episode) // 2]
        # The batch size that the episodes use, so that nothing is compiled for this alone.
        size = batch_size_for(perturbation, len(episode))
        out = attacks.run(perturbation, key_from_seed(0), self.agent, middle[None], batch_size=size)
        clean, seen = spec.planes(spec.floats(middle)), spec.planes(np.asarray(out.obs[0]))
        channel = np.abs(seen - clean).sum((1, 2)).argmax()
        return {"example_clean": clean[channel], "example_seen": seen[channel]}
