"""The runs that one report covers: a single work directory, or a sweep's finished jobs."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from dialac_jax.errors import DialacError
from dialac_jax.files import PathLike
from dialac_jax.policy.history import last_training
from dialac_jax.report.published import DUEL, PRIOR
from dialac_jax.report.run import Run, read_run
from dialac_jax.results import manifest
from dialac_jax.results.traces import Unit
from dialac_jax.stages.evaluate.jobs import THEORY
from dialac_jax.statistics.intervals import Estimate, known, mean_interval, share_interval

Reader = Callable[[Run], ArrayLike]


class Group(NamedTuple):
    """Runs that differ only in their seed. With several, an interval is over the runs' means."""

    game: str
    label: str
    runs: list[Run]

    @property
    def name(self) -> str:
        return f"{self.game} ({self.label})" if self.label else self.game

    @property
    def first(self) -> Run:
        return self.runs[0]

    @property
    def algorithm(self) -> str | None:
        """Which of the paper's two agents this is, if either."""
        trained = last_training(self.first.history)
        if not trained or trained.get("robust_weight"):
            return None
        head = self.first.evaluation["description"]["architecture"]["head"]
        kinds = {("dueling", False): DUEL, ("plain", True): PRIOR}
        return kinds.get((head, bool(trained["priority_exponent"])))

    @property
    def policies(self) -> list[Run]:
        """A run for each training seed. One policy evaluated under several seeds counts once."""
        return list({run.evaluation["policy_digest"]: run for run in self.runs}.values())

    @property
    def sample(self) -> str:
        episodes = f"{len(self.first.clean.rows)} episodes"
        return episodes if len(self.runs) == 1 else f"{len(self.runs)} seeds of {episodes}"

    def units(self, mode: str, functions: Sequence[str] | None = None) -> list[Unit]:
        perturbed = (m.unit for m in self.first.measured[1:] if m.unit.mode == mode)
        return [unit for unit in perturbed if functions is None or unit.function in functions]

    def estimate(self, read: Reader) -> Estimate:
        if len(self.runs) == 1:
            return mean_interval(read(self.first))
        return mean_interval([mean_of(read(run)) for run in self.runs])

    def share(self, read: Reader) -> Estimate:
        """Of the episodes for which `read` is true."""
        if len(self.runs) > 1:
            return self.estimate(read)
        hits = np.asarray(read(self.first))
        return share_interval(int(hits.sum()), len(hits))

    def column(self, unit: Unit, name: str) -> Estimate:
        return self.estimate(lambda run: run.of(unit).column(name))

    def clean(self, name: str = "spearman") -> Estimate:
        return self.column(self.first.clean.unit, name)

    def change(self, unit: Unit, name: str = "spearman") -> Estimate:
        return self.estimate(lambda run: run.of(unit).changes(name))

    def theory(self, name: str) -> Estimate:
        return self.estimate(lambda run: [row[name] for row in run.evaluation.get(THEORY, [])])

    @property
    def score(self) -> Estimate:
        return self.estimate(lambda run: run.games["scores"])

    @property
    def random_score(self) -> Estimate:
        return self.estimate(lambda run: run.random_games["scores"])


class Study(NamedTuple):
    """`statuses` are those of a sweep's jobs, finished or not."""

    folder: Path
    groups: list[Group]
    statuses: list[manifest.Status]

    @property
    def runs(self) -> list[Run]:
        return [run for group in self.groups for run in group.runs]

    @property
    def subjects(self) -> list[Group]:
        """Without those that are there only for their clean play, beside another of their game."""
        perturbed = {g.game for g in self.groups if len(g.first.measured) > 1}
        return [g for g in self.groups if len(g.first.measured) > 1 or g.game not in perturbed]

    @property
    def warnings(self) -> list[str]:
        lines = [
            f"{status.entry.name} is missing: {status.state}. {status.detail}".strip()
            for status in self.statuses
            if status.state != manifest.DONE
        ]
        for name in self.runs[0].record["versions"]:
            users: dict[str, list[str]] = {}
            for run in self.runs:
                users.setdefault(run.record["versions"].get(name), []).append(run.workdir.path.name)
            if len(users) > 1:
                listed = (f"{v} in {len(jobs)}, such as {jobs[0]}" for v, jobs in users.items())
                lines.append(f"The jobs ran different versions of {name}: {'; '.join(listed)}.")
        return lines


def read_study(path: PathLike) -> Study:
    folder = Path(path).expanduser()
    if not (folder / manifest.MANIFEST).exists():
        results = read_run(folder)
        return Study(folder, [Group(results.evaluation["game"], "", [results])], [])
    statuses = manifest.statuses(folder, manifest.read_manifest(folder))
    groups: dict[tuple[str, str], list[Run]] = {}
    for entry in (status.entry for status in statuses if status.state == manifest.DONE):
        groups.setdefault((entry.game, entry.label), []).append(read_run(folder / entry.name))
    if not groups:
        raise DialacError(f"No job is done yet. See `dialac status --workdir {folder}`.")
    return Study(folder, [Group(*key, runs) for key, runs in groups.items()], statuses)


def mean_of(values: ArrayLike) -> float:
    return float(present.mean()) if len(present := known(values)) else np.nan
