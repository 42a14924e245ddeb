"""The runs that one analysis covers: a single work directory, or a sweep's finished jobs."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from dialac_jax.analysis.published import DUEL, PRIOR
from dialac_jax.errors import DialacError
from dialac_jax.files import Json, PathLike
from dialac_jax.policy.history import is_robust, last_training
from dialac_jax.results import manifest
from dialac_jax.results.records import MODES, NEVER_PERTURBED, Unit
from dialac_jax.results.run import Run, read_run
from dialac_jax.results.store import COMMIT
from dialac_jax.results.tables import Row
from dialac_jax.statistics.intervals import (
    ANY_NUMBER,
    CORRELATION,
    SHARE,
    UNKNOWN,
    Estimate,
    Range,
    known,
    nested_mean,
)

Reader = Callable[[Run], ArrayLike | list[float | None]]

_CHANGE_IN_CORRELATION = -2.0, 2.0
_NEVER_NEGATIVE = ("l1", "l2", "linf", "lpips", "regret", "lives_lost", "steps", "unevenness")
_UNSOUND = (
    (
        "no_gradient_share",
        0.05,
        "Gradients were masked or zero in {}: {} met none in up to {:.0%} of the states. That is "
        "no sign of robustness, and only worst_case searches without them.",
    ),
    (
        "not_finite_share",
        0,
        "Values were not finite in {}: under {}, in up to {:.1%} of the states.",
    ),
)


def range_of(column: str) -> Range:
    """That a column of episodes.csv or theory.csv cannot leave."""
    if column.endswith(("spearman", "kendall", "pearson")):
        return CORRELATION
    if column.endswith("_share") or "convex_" in column:
        return SHARE
    return (0.0, np.inf) if column in _NEVER_NEGATIVE else ANY_NUMBER


class Group(NamedTuple):
    """Runs that differ only in their seed. Every interval nests their episodes in them."""

    game: str
    label: str
    runs: list[Run]

    @classmethod
    def of(cls, run: Run) -> "Group":
        return cls(run.evaluation.game, "", [run])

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
        if not trained or is_robust(self.first.history):
            return None
        head = self.first.evaluation.description.get("architecture", {}).get("head")
        kinds = {("dueling", False): DUEL, ("plain", True): PRIOR}
        return kinds.get((head, bool(trained["priority_exponent"])))

    @property
    def policies(self) -> "Group":
        """A run for each training seed. One policy evaluated under several seeds counts once."""
        return self._replace(runs=list({r.evaluation.policy_digest: r for r in self.runs}.values()))

    def units(self, mode: str, functions: Sequence[str] | None = None) -> list[Unit]:
        perturbed = (m.unit for m in self.first.measured[1:] if m.unit.mode == mode)
        return [unit for unit in perturbed if functions is None or unit.function in functions]

    def values(self, read: Reader) -> list[np.ndarray]:
        return [np.asarray(read(run), np.float64) for run in self.runs]

    def estimate(self, read: Reader, within: Range = ANY_NUMBER) -> Estimate:
        return nested_mean(self.values(read), within)

    def column(self, unit: Unit, name: str) -> Estimate:
        return self.estimate(lambda run: run.of(unit).column(name), range_of(name))

    def clean(self, name: str = "spearman") -> Estimate:
        return self.column(self.first.clean.unit, name)

    def change(self, unit: Unit, name: str = "spearman") -> Estimate:
        """Each episode's ρ less that of clean play on the same states, or over as many steps."""

        def paired(run: Run) -> np.ndarray:
            return run.of(unit).column(name) - run.of(unit).column("clean_spearman")

        return self.estimate(paired, _CHANGE_IN_CORRELATION)

    def paired(self, unit: Unit, name: str) -> Estimate:
        """A column over just the episodes that `change` counts, so that the two agree."""

        def read(run: Run) -> np.ndarray:
            column = run.of(unit).column
            has_both = ~np.isnan(column("spearman") - column("clean_spearman"))
            return np.where(has_both, column(name), np.nan)

        return self.estimate(read, range_of(name))

    def theory(self, name: str) -> Estimate:
        return self.estimate(
            lambda run: [getattr(row, name) for row in run.evaluation.theory], range_of(name)
        )

    def theory_lead(self, name: str, control: str) -> Estimate:
        """One column of theory.csv less another, in each episode."""

        def read(run: Run) -> np.ndarray:
            pairs = [(getattr(row, name), getattr(row, control)) for row in run.evaluation.theory]
            own, other = np.array(pairs, np.float64).reshape(-1, 2).T
            return own - other

        low, high = range_of(name)
        return self.estimate(read, (low - high, high - low))

    @property
    def score(self) -> Estimate:
        return self.estimate(lambda run: run.games.scores)

    @property
    def random_score(self) -> Estimate:
        return self.estimate(lambda run: run.random_games.scores)

    def clean_scores_by(self, step: int) -> np.ndarray:
        """More clean scores than a condition has episodes, which show a game's rare windfalls."""
        played = (games for run in self.runs for games in (run.games, run.calibration))
        return known(np.concatenate([games.scores_by(step) for games in played]))

    def was_applied(self, unit: Unit) -> bool:
        """Where every episode ended before it began, all its numbers are clean play's."""
        rows = (row for run in self.runs for row in run.of(unit).rows)
        return any(row.undetermined != NEVER_PERTURBED for row in rows)

    @property
    def unsound_attacks(self) -> list[str]:
        """Where an attack's failure says nothing of the agent's robustness."""
        lines = []
        for share_name, least, sentence in _UNSOUND:
            units = (unit for mode in MODES for unit in self.units(mode))
            shares = [(unit.condition, self.column(unit, share_name).mean) for unit in units]
            if found := [(name, share) for name, share in shares if share > least]:
                names, most = dict(found), max(share for _, share in found)
                lines.append(sentence.format(self.name, ", ".join(names), most))
        return lines

    def score_under(self, unit: Unit) -> Estimate:
        if not self.was_applied(unit):
            return UNKNOWN
        scores = self.values(lambda run: run.of(unit).column("score"))
        return nested_mean(scores, others=self.clean_scores_by(unit.max_steps or 0))


class Study(NamedTuple):
    """`statuses` are those of a sweep's jobs, finished or not."""

    folder: Path
    groups: list[Group]
    statuses: list[manifest.JobStatus]

    @property
    def runs(self) -> list[Run]:
        return [run for group in self.groups for run in group.runs]

    @property
    def is_one_run(self) -> bool:
        return len(self.runs) == 1

    @property
    def makers(self) -> list[Json]:
        """Each set of versions that made some of its traces."""
        return list({str(maker): maker for run in self.runs for maker in run.made_by}.values())

    @property
    def core_minutes(self) -> float:
        return sum(status.core_seconds for status in self.statuses) / 60

    @property
    def subjects(self) -> list[Group]:
        """Without those that are there only for their clean play, beside another of their game."""
        perturbed = {g.game for g in self.groups if len(g.first.measured) > 1}
        return [g for g in self.groups if len(g.first.measured) > 1 or g.game not in perturbed]

    @property
    def examined(self) -> list[Group]:
        """Those that ran the theory's checks and the controls."""
        return [group for group in self.subjects if group.first.evaluation.theory]

    @property
    def episodes(self) -> list[Row]:
        """Every episode under every condition. A sweep's also say which job they are of."""
        rows = []
        for group in self.groups:
            for run in group.runs:
                about: Row = {"game": group.game, "policy": run.evaluation.policy}
                if self.statuses:
                    about |= {"variant": group.label, "seed": run.evaluation.seed}
                rows += [about | msgspec.to_builtins(row) for m in run.measured for row in m.rows]
        return rows

    @property
    def warnings(self) -> list[str]:
        lines = [
            f"{status.entry.name} is missing: {status.state}. {status.detail}".strip()
            for status in self.statuses
            if status.state != manifest.DONE
        ]
        lines += [line for group in self.groups for line in group.unsound_attacks]
        # Two commits may hold the same code, and `source` tells where they do not.
        for name in (name for name in self.runs[0].made_by[0] if name != COMMIT):
            users: dict[str, list[str]] = {}
            for run in self.runs:
                for version in dict.fromkeys(maker.get(name, "none") for maker in run.made_by):
                    users.setdefault(version, []).append(run.workdir.path.name)
            if len(users) > 1:
                listed = (f"{v} in {len(jobs)}, such as {jobs[0]}" for v, jobs in users.items())
                lines.append(f"These results mix versions of {name}: {'; '.join(listed)}.")
        return lines


def read_study(path: PathLike) -> Study:
    folder = Path(path).expanduser()
    if not (folder / manifest.MANIFEST).exists():
        return Study(folder, [Group.of(read_run(folder))], [])
    statuses = manifest.statuses(folder, manifest.read_manifest(folder))
    groups: dict[tuple[str, str], list[Run]] = {}
    for entry in (status.entry for status in statuses if status.state == manifest.DONE):
        groups.setdefault((entry.game, entry.label), []).append(read_run(folder / entry.name))
    if not groups:
        raise DialacError(f"No job is done yet. See `dialac status --workdir {folder}`.")
    return Study(folder, [Group(*key, runs) for key, runs in groups.items()], statuses)
