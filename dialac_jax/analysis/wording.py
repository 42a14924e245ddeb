"""Numbers and lists as they stand in a sentence."""

from dialac_jax.statistics.intervals import Estimate


def points(estimate: Estimate) -> str:
    return format(estimate, ",.0f" if abs(estimate.mean) >= 100 else ".1f")


def number(value: float, form: str) -> str:
    """With a true minus sign, and none before a zero."""
    return format(value, f"z{form}").replace("-", "−")


def three_digits(value: float) -> str:
    return number(value, ",.0f" if abs(value) >= 100 else ".3g")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listing(names: list[str], most: int | None = None) -> str:
    """Such as "a, b and c", or past `most` names "a, b and 3 more"."""
    if most and len(names) > most + 1:
        names = [*names[:most], f"{len(names) - most} more"]
    return " and ".join(filter(None, (", ".join(names[:-1]), *names[-1:])))
