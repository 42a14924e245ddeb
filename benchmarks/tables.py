"""Writes the tables of figures.json into the docs.

    python -m benchmarks.tables

A page asks for one with the lines `<!-- table: NAME -->` and `<!-- end -->`. With `timed` in
place of `table`, the machine and the versions follow it.
"""

import functools
import re
from pathlib import Path

from benchmarks.figures import stored

DOCS = Path(__file__).parent.parent / "docs"
_BLOCK = re.compile(r"(<!-- (table|timed): (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)


def markdown(rows):
    names = list(dict.fromkeys(name for row in rows for name in row))
    lines = [[name[0].upper() + name[1:] for name in names], ["---"] * len(names)]
    lines += [[_cell(row.get(name, "")) for name in names] for row in rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def filled(page, entries):
    return _BLOCK.sub(functools.partial(_block, entries), page)


def _block(entries, match):
    opening, kind, name, closing = match.groups()
    if not (found := [entry for entry in entries if entry["table"] == name]):
        raise KeyError(f"figures.json has no table named {name!r}.")
    tables = [
        markdown(entry["rows"]) + (_machine(entry) if kind == "timed" else "") for entry in found
    ]
    return opening + "\n".join(tables) + closing


def _machine(entry):
    cores = f"{entry['cores']} core{'s' * (entry['cores'] > 1)} of an {entry['processor']}"
    where = cores if entry["device"] == "CPU" else f"an {entry['device']} beside {cores}"
    versions = ", ".join(f"{name} {version}" for name, version in entry["versions"].items())
    return f"\n*Measured on {where}, with Python {entry['python']}, {versions}.*\n"


def _cell(value):
    if isinstance(value, str | bool):
        return str(value)
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


if __name__ == "__main__":
    for path in DOCS.glob("*.md"):
        path.write_text(filled(path.read_text(), stored()))
