"""The docs' tables are those of benchmarks/figures.json, and its counts are joined rightly."""

import ast
from pathlib import Path

import pytest

from benchmarks import detection_tables, tables
from benchmarks.figures import stored

BENCHMARKS = sorted(Path(tables.__file__).parent.glob("*.py"))


@pytest.mark.parametrize("page", sorted(tables.DOCS.glob("*.md")), ids=lambda page: page.name)
def test_its_tables_are_current(page):
    assert tables.filled(page.read_text(), stored()) == page.read_text()


@pytest.mark.parametrize("path", BENCHMARKS, ids=lambda path: path.name)
def test_a_benchmark_imports_only_what_exists(path):
    """Most cannot be imported here, since they need their peers."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("dialac_jax"):
            exec(ast.unparse(node), {})


def test_a_block_is_replaced_by_its_table():
    entries = [{"table": "t", "rows": [{"work": "a", "rate": 1234.5}, {"work": "b", "rate": 1.5}]}]
    page = tables.filled("<!-- table: t -->\nold\n<!-- end -->\n", entries)
    assert page.splitlines()[1:-1] == [
        "| Work | Rate |",
        "| --- | --- |",
        "| a | 1,234 |",
        "| b | 1.5 |",
    ]


def test_the_monitors_figures():
    feeds = [{"feed": {"loop": {"episodes": 8, "caught": {"d": hits}}}} for hits in (7, 5)]
    assert detection_tables.caught(feeds, ["plain", "feed"], "d") == "12 of 16 (75%)"
    results = [
        {"informed": {"d": {"lost": lost, "clean": clean}}}
        for lost, clean in ((1, 10), (2, -4), (2, 10), (9, 10))
    ]
    assert detection_tables.harm(results, "d") == "20%"
    assert detection_tables.false_alarm_limit(400) == 31


def test_the_monitors_tables_follow_from_the_stored_counts():
    recorded = {entry["table"]: entry["rows"] for entry in stored()}
    made = detection_tables.tables()
    assert made == {name: recorded[name] for name in made}
