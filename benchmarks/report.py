"""The time and the size of the reports of finished work directories.

python -m benchmarks.report runs/TimePilot-default runs/study
"""

import sys

from benchmarks.common import alternating
from benchmarks.figures import record
from dialac_jax.analysis.study import read_study
from dialac_jax.report.page import write_report


def row(folder):
    (seconds,) = alternating(lambda: write_report(folder).summary, repeats=3)
    size = write_report(folder).path.stat().st_size
    return {
        "runs in the report": len(read_study(folder).runs),
        "seconds": seconds,
        "MB": size / 1e6,
    }


if __name__ == "__main__":
    record("report", map(row, sys.argv[1:]))
