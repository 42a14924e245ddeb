"""What a run or a sweep was asked for, so that its report can say how to ask again."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct


class Request(Struct, frozen=True):
    """A `dialac` command, its experiment's name or file, and its overrides as they are typed."""

    command: str
    experiment: str
    overrides: dict[str, str]


def request_for(command: str, experiment: Any, overrides: Mapping[str, Any]) -> Request | None:
    """None where a config or a value is an object that no command line can hold."""
    if not (isinstance(experiment, str | Path) and all(map(_is_literal, overrides.values()))):
        return None
    file = Path(experiment).expanduser()
    source = file.resolve() if file.is_file() else experiment
    return Request(command, str(source), {name: str(value) for name, value in overrides.items()})


def _is_literal(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_literal, value))
    return value is None or type(value) in (str, bool, int, float)
