"""A report's files. A ledger lists them, so that stale ones go and a user's own never do."""

import itertools
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from dialac_jax import files
from dialac_jax.errors import DialacError

LEDGER, REPORT_FILE, EARLIER = "report.json", "report.html", "earlier"
SETTINGS_FILE = "report-settings.py"

# Before there is a ledger, these names tell what a report has written or would write.
_TABLES = (
    "agents|algorithm1|certified|claims|closed_loop|controls|convexity|convexity_perturbed|"
    "detection|detectors|detectors_by_condition|evidence|harm|modified_values|noise_control|"
    "offline|overview|perturbations|perturbed|policies|replay_control|scores|settings|table[1-4]|"
    "attacked|robustness|theory|values"
)
_FIGURES = (
    r"ascent|certified|changes|examples|figure\d|gaps|rho_and_score|scatter|strength|timeline|"
    "robustness|training|truth"
)
_GALLERIES = "example|scatter|strength|timeline|training"
_OUR_NAMES = re.compile(
    rf"report\.html|report-settings\.py|tables/({_TABLES})\.(csv|tex)|"
    rf"figures/(({_FIGURES})\.(png|pdf|csv|tex)|({_GALLERIES})-.+\.png|play\.gif)"
)
_IN_THE_FOLDER = re.compile(r"((tables|figures)/)?[^/]+\.\w+")  # A ledger can name nothing else.


def refuse_to_replace(folder: Path, names: Iterable[str]) -> None:
    if taken := [name for name in names if (folder / name).exists()]:
        raise DialacError(
            f"{folder / taken[0]} is not ours, and would be overwritten. "
            "Move it, or choose another work directory."
        )


def named_as_ours(folder: Path) -> list[str]:
    paths = *folder.glob("report*"), *folder.glob("tables/*"), *folder.glob("figures/*")
    names = (path.relative_to(folder).as_posix() for path in paths if path.is_file())
    return sorted(filter(_OUR_NAMES.fullmatch, names))


def published(folder: Path) -> list[str]:
    """In a folder of ours."""
    listed = _read_ledger(folder)
    return named_as_ours(folder) if listed is None else listed


def publish(folder: Path, contents: Mapping[str, bytes | str]) -> None:
    """Leaves these as the report's only files."""
    if _read_ledger(folder) is None:  # Names alone prove too little to delete on.
        move_aside(folder, named_as_ours(folder), "report")
    before = published(folder)
    refuse_to_replace(folder, sorted(contents.keys() - before))
    # A kill must not leave a file of ours that the ledger lacks.
    _write_ledger(folder, {*before, *contents})
    for name in before - contents.keys():
        (folder / name).unlink(missing_ok=True)
    for name, content in contents.items():
        files.write_atomically(folder / name, content)
    _write_ledger(folder, contents)


def withdraw(folder: Path) -> None:
    publish(folder, {})


def move_aside(folder: Path, names: Iterable[str], label: str) -> Path:
    """Moves those that exist to a new folder under `EARLIER`."""
    labels = itertools.chain([label], (f"{label}-{number}" for number in itertools.count(2)))
    kept = next(path for name in labels if not (path := folder / EARLIER / name).exists())
    for name in names:
        if (folder / name).exists():
            (kept / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).rename(kept / name)
    return kept


def _read_ledger(folder: Path) -> list[str] | None:
    """None where it is damaged, or missing as in format version 1."""
    try:
        stored = files.read_stamped(folder / LEDGER, "workdir")
        names = files.as_record(folder / LEDGER, stored.get("files"), list[str])
    except (FileNotFoundError, files.Damaged):
        return None
    return list(filter(_IN_THE_FOLDER.fullmatch, names))


def _write_ledger(folder: Path, names: Iterable[str]) -> None:
    files.write_json(folder / LEDGER, files.stamped("workdir", {"files": sorted(names)}))
