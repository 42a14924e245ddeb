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
from dialac_jax.geometry import probe
from dialac_jax.perturbation import Perturbation
from dialac_jax.play import seeds
from dialac_jax.play.environment import Game
from dialac_jax.play.rollout import Trace, rollout
from dialac_jax.policy.policy import Policy
from dialac_jax.qfunction import host_floats
from dialac_jax.stages import traces
from dialac_jax.stages.conditions import CLEAN, CLOSED_LOOP, Condition, fitting_states
from dialac_jax.stages.config import EvaluateSettings
from dialac_jax.stages.traces import Unit
from dialac_jax.stages.workdir import Arrays, Workdir

GAMES, RANDOM_GAMES, CALIBRATION = "games", "random-games", "calibration"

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
        random = self._play_job(
            RANDOM_GAMES, "random play, whole games", **whole, epsilon=1.0, measure=None
        )
        no_weights = random.inputs | {"policy": dataclasses.asdict(self.policy.preprocessing)}
        return [
            self._play_job(GAMES, "the policy, whole games", **whole, measure=None),
            random._replace(inputs=no_weights),
        ]

    def clean_jobs(self) -> list[Job]:
        episodes = self.settings.calibration_episodes
        calibration = self._play_job(
            CALIBRATION, "clean, for calibration", episodes=episodes, purpose="calibration"
        )
        return [calibration, self._play_job(CLEAN, CLEAN)]

    def condition_job(self, c: Condition, unit: Unit) -> Job:
        title, options = f"{unit.label}, {unit.mode.replace('_', ' ')}", self._options()
        inputs = self._inputs(options) | {
            "function": c.function,
            "settings": c.settings,
            "source": c.source_digest,
        }
        if unit.mode == CLOSED_LOOP:

            def play(advance: Advance) -> Arrays:
                trace = self._play(**c.play, perturbation=self._perturbation(c), progress=advance)
                return traces.as_arrays(trace) | self._example(c)

            return Job(
                unit.trace, title, inputs | c.play, options["episodes"] * options["max_steps"], play
            )
        inputs |= {
            "states": self.settings.offline_states,
            "lpips": self._lpips and perceptual.DESCRIPTION,
        }
        total = options["episodes"] * self.settings.offline_states
        return Job(unit.trace, title, inputs, total, functools.partial(self._offline, c))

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
        return {"game": self.game.name, "policy": self._digest, **options}

    def _play(self, **changes: Any) -> Trace:
        return rollout(self.policy, self.game.task_id, **self._options(**changes))

    def _play_job(self, name: str, title: str, **changes: Any) -> Job:
        options = self._options(**changes)
        total = options["episodes"] * options["max_steps"]
        return Job(
            name,
            title,
            self._inputs(options),
            total,
            lambda advance: traces.as_arrays(self._play(**changes, progress=advance)),
        )

    @functools.cached_property
    def _states(self) -> list[np.ndarray]:
        """Evenly spaced states of each clean episode. Replaying is cheaper than storing them."""
        steps, width = self.workdir.trace(CLEAN)["steps"], self._options()["max_steps"]
        wanted = traces.evenly_spaced(steps, self.settings.offline_states, width)
        return self._play(keep_obs=wanted, measure=None).obs or []

    def _perturbation(self, c: Condition) -> Perturbation:
        states = functools.partial(fitting_states, self.policy, **self._options())
        if (c.name, c.strength) not in self._made:
            self._made[c.name, c.strength] = c.made_for(self.policy, states)
        return self._made[c.name, c.strength]

    def _offline(self, c: Condition, advance: Advance) -> Arrays:
        episodes = []
        for i, states in enumerate(self._states):
            key = jax.random.key(seeds.stream(self.seed, "evaluation", i).emulator_seed)
            out = attacks.run(self._perturbation(c), key, self.policy, states, progress=advance)
            clean = map_states(probe, self.policy, states)
            arrays = {**map_states(probe, self.policy, out.obs)._asdict(), **out._asdict()}
            arrays |= {
                "clean_advantage": clean.advantage,
                "clean_grad_norm": clean.grad_norm,
                "applied": np.ones(len(states), bool),
            }
            if self._lpips:
                arrays["lpips"] = perceptual.distances(self._lpips, states, out.obs)
            del arrays["obs"]
            episodes.append(arrays)
        return {
            "steps": np.array([len(states) for states in self._states]),
            **stack_padded(episodes),
            **self._example(c),
        }

    def _example(self, c: Condition) -> Arrays:
        """The most changed frame of a state in the middle of the first episode."""
        if not self.game.is_atari:
            return {}
        states = self._states[0][len(self._states[0]) // 2 :]
        # The batch size that the episodes use, so that nothing is compiled for this alone.
        size = batch_size_for(self._perturbation(c), len(self._states[0]))
        seen = attacks.run(
            self._perturbation(c), jax.random.key(0), self.policy, states[:1], batch_size=size
        ).obs[0]
        clean = host_floats(states[0])
        frame = np.abs(seen - clean).sum((1, 2)).argmax()
        return {"example_clean": clean[frame], "example_seen": np.asarray(seen[frame])}
