"""A work directory's files, read into the summaries that every view of it shares."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from dialac_jax.agent.agent import LOGITS
from dialac_jax.detection import protocol
from dialac_jax.detection.dialac import PRESENT, UNDETERMINED
from dialac_jax.errors import DialacError
from dialac_jax.files import Arrays, Json, PathLike
from dialac_jax.results.traces import Unit
from dialac_jax.results.workdir import CONFIG, DIAGNOSIS, EVALUATION, Workdir, digest
from dialac_jax.stages.conditions import CLEAN, CLOSED_LOOP, OFFLINE, SHIFTS
from dialac_jax.stages.evaluate.jobs import GAMES, RANDOM_GAMES
from dialac_jax.statistics.intervals import Estimate, mean_interval


class Measured(NamedTuple):
    """One condition in one mode: its episodes' rows, and Algorithm 1's outcome for each."""

    unit: Unit
    rows: list[Json]
    outcomes: list[Json]

    def column(self, name: str) -> np.ndarray:
        return np.array([row.get(name) for row in self.rows], np.float64)

    def estimate(self, name: str) -> Estimate:
        return mean_interval(self.column(name))

    def changes(self, name: str = "spearman") -> np.ndarray:
        """Each episode's ρ less clean play's."""
        return self.column(name) - self.column("clean_spearman")

    @property
    def change(self) -> Estimate:
        return mean_interval(self.changes())

    @property
    def states(self) -> int:
        return int(self.column("steps").sum())

    @property
    def is_flagged(self) -> np.ndarray:
        return np.array([outcome["verdict"] == PRESENT for outcome in self.outcomes])

    @property
    def flagged(self) -> int:
        return int(self.is_flagged.sum())

    @property
    def undetermined(self) -> list[str]:
        return [
            outcome["reason"] for outcome in self.outcomes if outcome["verdict"] == UNDETERMINED
        ]


class Run(NamedTuple):
    workdir: Workdir
    record: Json
    evaluation: Json
    diagnosis: Json
    games: Arrays
    random_games: Arrays
    measured: list[Measured]
    trials: dict[str, Arrays]  # The monitor's, by label.

    @property
    def clean(self) -> Measured:
        return self.measured[0]

    def of(self, unit: Unit) -> Measured:
        return next(m for m in self.measured if m.unit.trace == unit.trace)

    @property
    def notes(self) -> list[str]:
        return self.evaluation["notes"] + self.diagnosis["notes"]

    @property
    def closed_loop(self) -> list[Measured]:
        return [m for m in self.measured if m.unit.mode == CLOSED_LOOP]

    @property
    def offline(self) -> list[Measured]:
        return [m for m in self.measured if m.unit.mode == OFFLINE]

    @property
    def history(self) -> list[Json]:
        return self.evaluation["description"]["history"]

    @property
    def is_pixels(self) -> bool:
        description = self.evaluation["description"]
        return description.get("is_pixels", len(description["obs_shape"]) > 1)

    @property
    def is_actor(self) -> bool:
        return self.evaluation["description"].get("outputs") == LOGITS

    @property
    def perturbed_trials(self) -> dict[str, Arrays]:
        return {label: trial for label, trial in self.trials.items() if label != CLEAN}

    def detection(self, detector: str) -> dict[str, Json]:
        deadline = self.diagnosis["settings"]["deadline_steps"]
        return {
            label: protocol.detection_scores(trial, self.trials[CLEAN], detector, deadline)
            for label, trial in self.perturbed_trials.items()
        }

    def false_alarms(self, detector: str) -> tuple[int, int]:
        alarms = protocol.alarm_steps(self.trials[CLEAN], detector)
        return int(np.sum(alarms >= 0)), len(alarms)


def read_run(path: PathLike) -> Run:
    workdir = Workdir(Path(path).expanduser())
    record, evaluation, diagnosis = map(workdir.read, (CONFIG, EVALUATION, DIAGNOSIS))
    if diagnosis["evaluation"] != digest(evaluation):
        raise DialacError(f"{path} has been evaluated anew. Run `dialac diagnose` first.")
    measured = [
        Measured(
            _unit(unit),
            unit["episodes"],
            diagnosis["verdicts"][unit["trace"]],
        )
        for unit in evaluation["units"]
    ]
    trials = {trial["label"]: workdir.trace(trial["trace"]) for trial in diagnosis["trials"]}
    games, random_games = workdir.trace(GAMES), workdir.trace(RANDOM_GAMES)
    return Run(workdir, record, evaluation, diagnosis, games, random_games, measured, trials)


def _unit(stored: Json) -> Unit:
    # A work directory of version 0.2 does not say so, and only our own shifts counted there.
    is_ours = stored["function"] in (factory.__name__ for factory in SHIFTS)
    fields: Json = {"is_shift": is_ours} | stored
    return Unit(**{name: fields[name] for name in Unit._fields})


def sign_of(estimate: Estimate) -> int:
    """1 or -1 where the whole interval lies on that side of zero, and otherwise 0."""
    return int(estimate.low > 0) - int(estimate.high < 0)
