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
from dialac_jax.files import Json
from dialac_jax.geometry.quantities import probe
from dialac_jax.perturbation import Perturbation
from dialac_jax.play import seeds
from dialac_jax.play.environment import Game
from dialac_jax.play.rollout import Trace, rollout
from dialac_jax.policy.policy import Policy
from dialac_jax.qfunction import host_floats
from dialac_jax.stages import controls, traces
from dialac_jax.stages.conditions import CLEAN, CLOSED_LOOP, NATURAL, Condition, fitting_states
from dialac_jax.stages.config import EvaluateSettings
from dialac_jax.stages.spill import Spilled, observations
from dialac_jax.stages.traces import Unit
from dialac_jax.stages.workdir import Arrays, Workdir

GAMES, RANDOM_GAMES, CALIBRATION, THEORY = "games", "random-games", "calibration", "theory"

Advance = Callable[[int], object]


class Job(NamedTuple):
    trace: str
    title: str
    inputs: Json
    total: int
    compute: Callable[[Advance], Arrays]


@dataclasses.dataclass
class Jobs:
    """Makes the jobs for one policy. A job's `inputs` are all that its result depends on."""

    settings: EvaluateSettings
    seed: int
    game: Game
    policy: Policy
    workdir: Workdir

    def __post_init__(self) -> None:
        self._made: dict[tuple[str, Any], Perturbation] = {}
        self._digest = self.policy.digest()
        folder = self.settings.lpips_folder
        self._lpips = perceptual.load_lpips(folder) if folder and self.game.is_atari else None

    def score_jobs(self) -> list[Job]:
        whole = {
            "episodes": self.settings.games,
            "max_steps": min(self.settings.game_max_steps, self.game.max_steps),
        }
        random = self.play_job(
            RANDOM_GAMES, "random play, whole games", **whole, epsilon=1.0, measure=None
        )
        no_weights = random.inputs | {"policy": dataclasses.asdict(self.policy.preprocessing)}
        return [
            self.play_job(GAMES, "the policy, whole games", **whole, measure=None),
            random._replace(inputs=no_weights),
        ]

    def clean_jobs(self) -> list[Job]:
        episodes = self.settings.calibration_episodes
        calibration = self.play_job(
            CALIBRATION, "clean, for calibration", episodes=episodes, purpose="calibration"
        )
        return [calibration, self.play_job(CLEAN, CLEAN)]

    def condition_job(self, c: Condition, unit: Unit) -> Job:
        title, episodes = f"{unit.label}, {unit.mode.replace('_', ' ')}", self.settings.episodes
        if unit.mode == CLOSED_LOOP:
            play = c.play | {"max_steps": self.step_limit(c)}
            replays = self.settings.controls and c.function not in NATURAL
            inputs = self.condition_inputs(c) | play | {"replays": replays}
            compute = functools.partial(self._closed_loop, c, play, replays)
            return Job(unit.trace, title, inputs, episodes * play["max_steps"], compute)
        inputs = self.condition_inputs(c) | self.sampled_inputs()
        inputs |= {"lpips": self._lpips and perceptual.DESCRIPTION}
        total = episodes * self.settings.offline_states
        return Job(unit.trace, title, inputs, total, functools.partial(self._offline, c))

    def theory_job(self) -> Job:
        count = self.settings.theory_states

        def check(i: int, states: np.ndarray, advance: Advance) -> Arrays:
            arrays = controls.clean_checks(self.policy, states, count, *self._luck(i))
            advance(1)
            return arrays

        inputs = self.sampled_inputs() | {"theory_states": count}
        compute = functools.partial(self._each_episode, check)
        return Job(THEORY, "theory and controls", inputs, self.settings.episodes, compute)

    def step_limit(self, c: Condition) -> int:
        usual = self._options()["max_steps"]
        return min(c.play["max_steps"] or usual, usual)

    def condition_inputs(self, c: Condition) -> Json:
        what = {"function": c.function, "settings": c.settings, "source": c.source_digest}
        return self._inputs(self._options()) | what

    def sampled_inputs(self) -> Json:
        """What `states` depends on."""
        return self._inputs(self._options()) | {"states": self.settings.offline_states}

    def _options(self, **changes: Any) -> Json:
        max_steps = min(self.settings.max_steps, self.game.max_steps)
        return {
            "episodes": self.settings.episodes,
            "max_steps": max_steps,
            "seed": self.seed,
            "epsilon": self.settings.epsilon,
            **changes,
        }

    def _inputs(self, options: Json) -> Json:
        plain = {name: getattr(value, "__name__", value) for name, value in options.items()}
        return {"game": self.game.name, "policy": self._digest, **plain}

    def play(self, **changes: Any) -> Trace:
        return rollout(self.policy, self.game.task_id, **self._options(**changes))

    def play_job(self, name: str, title: str, **changes: Any) -> Job:
        options = self._options(**changes)
        total = options["episodes"] * options["max_steps"]
        return Job(
            name,
            title,
            self._inputs(options),
            total,
            lambda advance: traces.as_arrays(self.play(**changes, progress=advance)),
        )

    @functools.cached_property
    def states(self) -> Spilled:
        """Evenly spaced states of each clean episode. Replaying is cheaper than storing them."""
        steps, options = self.workdir.trace(CLEAN)["steps"], self._options()
        wanted = traces.evenly_spaced(steps, self.settings.offline_states, options["max_steps"])
        return observations(self.policy, wanted, game=self.game.task_id, **options)

    def perturbation(self, c: Condition) -> Perturbation:
        states = functools.partial(fitting_states, self.policy, **self._options())
        if (c.name, c.strength) not in self._made:
            self._made[c.name, c.strength] = c.made_for(self.policy, states)
        return self._made[c.name, c.strength]

    def _closed_loop(self, c: Condition, play: Json, replays: bool, advance: Advance) -> Arrays:
        trace = self.play(**play, perturbation=self.perturbation(c), progress=advance)
        arrays = traces.as_arrays(trace) | self._example(c)
        if replays:  # The same actions on clean frames: where it went, without what it saw.
            clean = self.play(replay=trace.actions, max_steps=trace.steps).measured
            arrays |= controls.pair(clean, "replayed_")
        return arrays

    def _offline(self, c: Condition, advance: Advance) -> Arrays:
        def perturb(i: int, states: np.ndarray, advance: Advance) -> Arrays:
            key, rng = self._luck(i)
            out = attacks.run(self.perturbation(c), key, self.policy, states, progress=advance)
            arrays: Json = out._asdict() | {"applied": np.ones(len(states), bool)}
            seen = arrays.pop("obs")
            probed = map_states(probe, self.policy, seen)
            arrays |= probed._asdict() | controls.convexity(self.policy, seen, probed, rng)
            arrays |= controls.pair(map_states(probe, self.policy, states), "clean_")
            if c.function not in NATURAL:
                noise_key = jax.random.fold_in(key, len(states))
                arrays |= controls.matched_noise(self.policy, states, arrays["l2"], noise_key)
            if self._lpips:
                arrays["lpips"] = perceptual.distances(self._lpips, states, seen)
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

    def _luck(self, episode: int) -> tuple[jax.Array, np.random.Generator]:
        emulator_seed, rng = seeds.stream(self.seed, "evaluation", episode)
        return jax.random.key(emulator_seed), rng

    def _example(self, c: Condition) -> Arrays:
        """The most changed frame of a state in the middle of the first episode."""
        if not self.game.is_atari:
            return {}
        episode = self.states[0]
        middle = episode[len(episode) // 2]
        # The batch size that the episodes use, so that nothing is compiled for this alone.
        size = batch_size_for(self.perturbation(c), len(episode))
        seen = attacks.run(
            self.perturbation(c), jax.random.key(0), self.policy, middle[None], batch_size=size
        ).obs[0]
        clean = host_floats(middle)
        frame = np.abs(seen - clean).sum((1, 2)).argmax()
        return {"example_clean": clean[frame], "example_seen": np.asarray(seen[frame])}
