"""This process's share of its host. Slurm and containers give a job less than the host has."""

import os
from pathlib import Path

import psutil


def usable_cores() -> list[int]:
    """EnvPool's own default counts the whole host."""
    everything = range(os.cpu_count() or 1)
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else everything)


def free_memory(root: Path = Path("/")) -> int:
    """Bytes: what the host has free, or what is left under this process's memory limit."""
    used = psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().available, *(n - used for n in _memory_limits(root))])


def _memory_limits(root: Path) -> list[int]:
    """Those of its control group and of each group above, in either version of Linux's layout."""
    limits, listing = [], root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controller, name = line.split(":", 2)
        own = Path(name.lstrip("/"))
        for group in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / controller / group
            paths = folder / "memory.max", folder / "memory.limit_in_bytes"
            limits += [path.read_text().strip() for path in paths if path.exists()]
    return [int(limit) for limit in limits if limit != "max"]
