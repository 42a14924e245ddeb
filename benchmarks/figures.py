"""The one data file of measured figures, each table with the machine that gave it.

A new measurement replaces that of the same table, device and Python. BENCH_FIGURES names another
file.
"""

import importlib.metadata
import json
import os
import platform
from pathlib import Path

import jax

from dialac_jax.devices import on_cpu
from dialac_jax.host import usable_cores

FILE = Path(os.environ.get("BENCH_FIGURES") or Path(__file__).with_name("figures.json")).resolve()


def machine(*libraries):
    return {
        "device": "CPU" if on_cpu() else jax.devices()[0].device_kind,
        "python": ".".join(platform.python_version_tuple()[:2]),
        "processor": _processor(),
        "cores": len(usable_cores()),
        "versions": {name: importlib.metadata.version(name) for name in ("jax", *libraries)},
    }


def stored():
    return json.loads(FILE.read_text()) if FILE.exists() else []


def rows_so_far(table):
    """What this device and Python have of it, for a benchmark that goes on where it stopped."""
    wanted = _key({"table": table, **machine()})
    return next((entry["rows"] for entry in stored() if _key(entry) == wanted), [])


def record(table, rows, *libraries):
    """Prints and saves each row as it comes, so that a run which is cut off keeps what it has."""
    entry = {"table": table, **machine(*libraries), "rows": []}
    others = [other for other in stored() if _key(other) != _key(entry)]
    for row in rows:
        row = {name: _rounded(value) for name, value in row.items()}
        print(f"{table}:", ", ".join(f"{name} {value}" for name, value in row.items()), flush=True)
        entry["rows"].append(row)
        entries = sorted([*others, entry], key=_key)
        FILE.write_text(json.dumps(entries, indent=1, ensure_ascii=False) + "\n")
    return entry["rows"]


def _key(entry):
    return entry["table"], entry["device"], entry["python"]


def _rounded(value):
    return value if isinstance(value, str | bool | int) else float(f"{value:.4g}")


def _processor():
    listing = Path("/proc/cpuinfo")
    lines = listing.read_text().splitlines() if listing.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.processor()
