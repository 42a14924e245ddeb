"""The one error that users are meant to see, and the checks that raise it."""

import dataclasses
import difflib
import math
import numbers
from collections.abc import Iterable
from typing import Any


class DialacError(ValueError):
    """A fault that the user can mend. The message is one line that names the cause."""


def unknown(kind: str, name: object, choices: Iterable[str]) -> DialacError:
    """The error for a name that is not among `choices`, with the nearest one that is."""
    spellings = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(name).lower(), spellings, n=1, cutoff=0)
    hint = f" Did you mean {spellings[nearest[0]]!r}?" if nearest else ""
    return DialacError(f"Unknown {kind} {name!r}.{hint}")


def check_choice(name: str, value: object, choices: Iterable[str]) -> None:
    if value not in (choices := tuple(choices)):
        raise unknown(name, value, choices)


def check_range(
    name: str, value: Any, low: float, high: float = math.inf, *, whole: bool = False
) -> None:
    """Refuses anything but a finite number from `low` to `high`, both included."""
    kind = numbers.Integral if whole else numbers.Real
    if isinstance(value, bool) or not isinstance(value, kind) or not math.isfinite(value):
        raise DialacError(
            f"{name} must be a {'whole' if whole else 'finite'} number, not {value!r}."
        )
    if not low <= value <= high:  # type: ignore[operator]
        allowed = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
        nearest = low if value < low else high
        raise DialacError(
            f"{name} must be {allowed}, not {value}. The nearest valid is {nearest:g}."
        )


def ranged[T](default: T, low: float, high: float = math.inf) -> T:
    """A dataclass field whose value `check_fields` holds to a range."""
    return dataclasses.field(default=default, metadata={"range": (low, high)})


def one_of(*choices: str) -> str:
    """A dataclass field that takes one of `choices`, by default the first."""
    return dataclasses.field(default=choices[0], metadata={"choices": choices})


def check_fields(record: Any, prefix: str) -> None:
    """Checks a dataclass's flags, its `ranged` and `one_of` fields, and a ranged tuple's items."""
    for field in dataclasses.fields(record):
        name, value = prefix + field.name, getattr(record, field.name)
        if isinstance(field.default, bool) and not isinstance(value, bool):
            raise DialacError(f"{name} must be true or false, not {value!r}.")
        if "choices" in field.metadata:
            check_choice(name, value, field.metadata["choices"])
        if "range" in field.metadata:
            whole = not isinstance(field.default, float)
            for item in value if isinstance(value, tuple) else (value,):
                check_range(name, item, *field.metadata["range"], whole=whole)
