"""A work directory's results, read and checked as a whole."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from dialac_jax import files
from dialac_jax.agent.agent import LOGITS
from dialac_jax.detection.protocol import Scored
from dialac_jax.errors import DialacError
from dialac_jax.files import Damaged, Json, PathLike
from dialac_jax.results import version1
from dialac_jax.results.records import (
    CALIBRATION,
    CLOSED_LOOP,
    GAMES,
    OFFLINE,
    RANDOM_GAMES,
    TRAINED,
    Diagnosis,
    EpisodeRow,
    Evaluation,
    Judgement,
    Unit,
)
from dialac_jax.results.store import from_arrays
from dialac_jax.results.traces import Games
from dialac_jax.results.workdir import CONFIG, Workdir
from dialac_jax.training.run import POLICY_FILE


class Measured(NamedTuple):
    """One condition in one mode: each episode's row and verdict, and in closed loop its play."""

    unit: Unit
    rows: list[EpisodeRow]
    judgements: list[Judgement]
    games: Games | None = None

    def column(self, name: str) -> np.ndarray:
        return np.array([getattr(row, name) for row in self.rows], np.float64)

    @property
    def played(self) -> Games:
        assert self.games, "Offline conditions are not played."
        return self.games


class Run(NamedTuple):
    """`made_by` lists the versions that made its traces, and `trials` are the monitor's."""

    workdir: Workdir
    evaluation: Evaluation
    diagnosis: Diagnosis
    made_by: list[Json]
    games: Games
    random_games: Games
    calibration: Games
    measured: list[Measured]
    trials: dict[str, Scored]

    def trace[T](self, name: str, record: type[T]) -> T:
        return self.workdir.store.load(name, self.evaluation.receipts[name], record)

    def of(self, unit: Unit) -> Measured:
        return next(m for m in self.measured if m.unit.trace == unit.trace)

    @property
    def clean(self) -> Measured:
        return self.measured[0]

    @property
    def closed_loop(self) -> list[Measured]:
        return [m for m in self.measured if m.unit.mode == CLOSED_LOOP]

    @property
    def offline(self) -> list[Measured]:
        return [m for m in self.measured if m.unit.mode == OFFLINE]

    @property
    def notes(self) -> list[str]:
        return self.evaluation.notes + self.diagnosis.notes

    @property
    def history(self) -> list[Json]:
        return self.evaluation.description["history"]

    @property
    def is_actor(self) -> bool:
        return self.evaluation.description.get("outputs") == LOGITS


def read_run(path: PathLike) -> Run:
    workdir = Workdir(Path(path).expanduser())
    try:
        run = _read(workdir)
    except Damaged as error:
        raise Damaged(f"{error} `dialac run --workdir {path}` makes it again.") from error
    trained = workdir.path / POLICY_FILE
    was_trained_here = run.evaluation.policy == TRAINED and trained.exists()
    if was_trained_here and files.load_header(trained, "policy")["history"] != run.history:
        raise DialacError(
            f"{path} has trained on since these results. Run `dialac run --workdir {path}` first."
        )
    return run


def _read(workdir: Workdir) -> Run:
    evaluation, diagnosis, store = workdir.evaluation(), workdir.diagnosis(), workdir.store
    receipts = evaluation.receipts | diagnosis.receipts
    stored = {name: store.open(name, receipt) for name, receipt in receipts.items()}

    def typed[T](name: str, record: type[T]) -> T:
        return from_arrays(stored[name].arrays, record, store.path(name))

    makers = {str(maker): maker for trace in stored.values() for maker in trace.made_by}
    measured = [
        Measured(
            unit,
            evaluation.episodes[unit.trace],
            diagnosis.verdicts[unit.trace],
            typed(unit.trace, Games) if unit.mode == CLOSED_LOOP else None,
        )
        for unit in evaluation.units
    ]
    return Run(
        workdir,
        evaluation,
        diagnosis,
        list(makers.values()) or version1.makers(workdir.read(CONFIG)),
        typed(GAMES, Games),
        typed(RANDOM_GAMES, Games),
        typed(CALIBRATION, Games),
        measured,
        {label: typed(trace, Scored) for label, trace in diagnosis.trials.items()},
    )
