"""A table of numbers as text cells, and those as plain text."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from dialac_jax.report.columns import column
from dialac_jax.results.tables import rows_of

if TYPE_CHECKING:
    import pandas as pd

# Those of these that lead a table say together which row it is.
_NAMING = (
    *("game", "agent", "side", "player", "detector", "condition", "attack", "between", "claim"),
    *("measure", "mode", "used_in", "strength", "epsilon", "grey_levels"),
)


class Table(NamedTuple):
    """The first `naming` columns name a row. `meanings` explain the columns that need it."""

    rows: list[dict[str, str]]
    naming: int = 1
    meanings: tuple[tuple[str, str], ...] = ()

    @property
    def columns(self) -> list[str]:
        return list(self.rows[0])

    @property
    def is_grouped(self) -> bool:
        """Whether its first column holds a heading for several rows, such as their game."""
        return self.naming > 1 and self.columns[0] in ("Game", "Agent", "Detector")


def formatted(
    frame: "pd.DataFrame", names: list[str] | None = None, without: Iterable[str] = ()
) -> Table:
    """By default it has all the columns."""
    rows = rows_of(frame)
    names = [name for name in names or rows[0] if name not in without]
    shown = {name: column(name, any(isinstance(row[name], str) for row in rows)) for name in names}
    naming = next((place for place, name in enumerate(names) if name not in _NAMING), 1)
    return Table(
        [{each.title: each.cell(row[name]) for name, each in shown.items()} for row in rows],
        naming,
        tuple((each.title, each.meaning) for each in shown.values() if each.meaning),
    )


def as_text(table: Table) -> str:
    columns = table.columns
    widths = [max(len(column), *(len(row[column]) for row in table.rows)) for column in columns]
    lines = [columns, *([row[column] for column in columns] for row in table.rows)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
