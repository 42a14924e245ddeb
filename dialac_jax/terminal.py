"""What the stages show, on standard error, while they work."""

import sys
from typing import Any

from tqdm import tqdm

_FORMAT = "{desc:<34.34} {percentage:3.0f}%|{bar:20}| {elapsed} gone, {remaining} left{postfix}"


def say(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


def progress_bar(description: str, total: int, initial: int = 0) -> Any:
    """A bar with the time left. It is redrawn seldom in a log, and hidden with no description."""
    interval = 0.2 if sys.stderr.isatty() else 30
    return tqdm(
        desc=description,
        disable=not description,
        total=total,
        initial=initial,
        bar_format=_FORMAT,
        mininterval=interval,
        maxinterval=interval,
        smoothing=0.02,
    )


def duration(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("hours", 3_600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{max(seconds, 2):.0f} seconds"
