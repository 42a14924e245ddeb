"""Tables of numbers. An estimate takes four columns: NAME, NAME_low, NAME_high and NAME_n."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from dialac_jax.statistics.intervals import UNKNOWN, Estimate

if TYPE_CHECKING:
    import pandas as pd

Row = dict[str, Any]  # Text, numbers, estimates, and None where there is nothing to say.
SUFFIXES = ("", "_low", "_high", "_n")


def frame(rows: list[Row]) -> "pd.DataFrame":
    import pandas as pd  # It takes half a second, and most programs that import us make no table.

    estimated = {name for row in rows for name, x in row.items() if isinstance(x, Estimate)}
    return pd.DataFrame([_spread(row, estimated) for row in rows])


def frames(tables: Mapping[str, list[Row]]) -> dict[str, "pd.DataFrame"]:
    """Without those that are empty."""
    return {name: frame(rows) for name, rows in tables.items() if rows}


def rows_of(table: "pd.DataFrame") -> list[Row]:
    """The inverse of `frame`."""
    estimated = [name for name in table if f"{name}_low" in table]
    rows: list[Any] = table.to_dict("records")
    for row in rows:
        for name in estimated:
            row[name] = Estimate(row[name], *(row.pop(name + end) for end in SUFFIXES[1:]))
    return rows


def _spread(row: Row, estimated: set[str]) -> Row:
    cells: Row = {}
    for name, value in row.items():
        if name in estimated:
            cells |= {name + end: x for end, x in zip(SUFFIXES, value or UNKNOWN, strict=True)}
        else:
            cells[name] = np.nan if value is None else value
    return cells
