"""The work directory. It holds what follows from its current results, and nothing older."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from dialac_jax import files
from dialac_jax.detection.monitor_file import MONITOR_FILE
from dialac_jax.errors import DialacError
from dialac_jax.files import Damaged, Json
from dialac_jax.lease import leased
from dialac_jax.provenance import digest
from dialac_jax.results import outputs, version1
from dialac_jax.results.records import CLEAN, Diagnosis, Evaluation, LastCommand
from dialac_jax.results.store import Store
from dialac_jax.terminal import say

CONFIG, EVALUATION, DIAGNOSIS = "config.json", "evaluation.json", "diagnosis.json"
EPISODES_CSV, GAMES_CSV, THEORY_CSV = "episodes.csv", "games.csv", "theory.csv"
VERDICTS_CSV = "verdicts.csv"
TRACES = "traces"

# Each record comes first, so that it never outlives one of its files.
_FILES = {
    EVALUATION: (EVALUATION, EPISODES_CSV, GAMES_CSV, THEORY_CSV),
    DIAGNOSIS: (DIAGNOSIS, VERDICTS_CSV),
}
_RESULTS = (*_FILES[DIAGNOSIS], *_FILES[EVALUATION], MONITOR_FILE, outputs.LEDGER)
_MADE_BY = {CONFIG: "run", EVALUATION: "evaluate", DIAGNOSIS: "diagnose"}


class Workdir(NamedTuple):
    path: Path

    @property
    def store(self) -> Store:
        return Store(self.path / TRACES)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with leased(self.path):
            for folder in (".", TRACES, "tables", "figures"):
                for left_by_a_kill in (self.path / folder).glob(f".*{files.PARTIAL}"):
                    left_by_a_kill.unlink(missing_ok=True)
            yield

    def refuse_users_files(self) -> None:
        """A folder that is not ours yet must hold nothing that a run would overwrite."""
        if not (self.path / CONFIG).exists():
            traces = (f"{TRACES}/{path.name}" for path in self.store.folder.glob("*.safetensors"))
            names = *outputs.named_as_ours(self.path), *_RESULTS, *traces
            outputs.refuse_to_replace(self.path, names)

    def last_command(self) -> LastCommand | None:
        if not (path := self.path / CONFIG).exists():
            return None
        try:
            last = files.as_record(path, files.read_stamped(path, "workdir"), LastCommand)
        except Damaged as error:
            if not self.store.folder.exists():  # It may be another program's, then.
                raise
            say(f"{error} Its settings are not used.")
            last = LastCommand({})
        if not last.policy_digest:
            with contextlib.suppress(DialacError):
                last.policy_digest = self.evaluation().policy_digest
        return last

    def note_command(self, command: LastCommand) -> None:
        content = files.stamped("workdir", msgspec.to_builtins(command))
        files.write_json(self.path / CONFIG, content)

    def evaluation(self) -> Evaluation:
        stored = self.read(EVALUATION)
        if stored["format_version"] == 1:
            with self._migrating(EVALUATION):
                seed = files.load_header(self.store.path(CLEAN), "trace")["inputs"]["seed"]
                stored = version1.evaluation(stored, seed)
        return files.as_record(self.path / EVALUATION, stored, Evaluation)

    def diagnosis(self) -> Diagnosis:
        stored = self.read(DIAGNOSIS)
        if stored["format_version"] == 1:
            with self._migrating(DIAGNOSIS):
                config = self.read(CONFIG)["config"]
                stored = version1.diagnosis(stored, self.evaluation(), config)
        diagnosis = files.as_record(self.path / DIAGNOSIS, stored, Diagnosis)
        if diagnosis.evaluation != self.checksum(EVALUATION):
            raise DialacError(f"{self.path} has been evaluated anew. Run `dialac diagnose` first.")
        return diagnosis

    def read(self, name: str) -> Json:
        if not (path := self.path / name).is_file():
            raise DialacError(f"{self.path} has no {name}. Run `dialac {_MADE_BY[name]}` first.")
        stored = files.read_stamped(path, "workdir")
        if stored.pop("checksum", None) not in (None, digest(stored)):
            raise Damaged(f"{path} is damaged: it does not match its checksum.")
        return stored

    def checksum(self, name: str) -> str:
        return digest(self.read(name))

    def conclude(self, name: str, record: Any, tables: dict[str, list[Json]]) -> None:
        """Writes a stage's record and its CSV files. What follows stays only if nothing changed."""
        content = files.stamped("workdir", msgspec.to_builtins(record))
        try:
            is_news = self.checksum(name) != digest(content)
        except DialacError:
            is_news = True
        if is_news:
            self.withdraw(name)
        for file, rows in tables.items():
            files.write_csv(self.path / file, rows)
        files.write_json(self.path / name, content | {"checksum": digest(content)})

    def withdraw(self, name: str) -> None:
        """Removes a stage's conclusions and all that follows from them. Traces stay."""
        outputs.withdraw(self.path)
        for file in dict.fromkeys((*_FILES[DIAGNOSIS], *_FILES[name])):
            (self.path / file).unlink(missing_ok=True)

    def withdraw_monitor(self) -> None:
        """It is set aside, since a user may have pointed `dialac check` at it."""
        if (self.path / MONITOR_FILE).exists():
            self.withdraw(DIAGNOSIS)
            outputs.move_aside(self.path, [MONITOR_FILE], "monitor")

    def set_aside(self, label: str) -> Path | None:
        """Moves all results to a work directory of their own, before other weights play here."""
        if not self.store.folder.exists():
            return None
        names = *outputs.published(self.path), *_RESULTS, TRACES
        kept = outputs.move_aside(self.path, names, label)
        shutil.copy(self.path / CONFIG, kept)
        return kept

    @contextlib.contextmanager
    def _migrating(self, name: str) -> Iterator[None]:
        try:
            yield
        except (KeyError, TypeError, FileNotFoundError) as error:
            raise Damaged(f"{self.path / name} is damaged, or a file is lost ({error}).") from error
