"""Algorithm 1 as printed, the online monitor, and the baselines beside it."""

from dialac_jax.detection.calibration import calibrate, load_monitor, save_monitor
from dialac_jax.detection.dialac import Outcome, Series, algorithm1
from dialac_jax.detection.monitor import (
    DETECTORS,
    Monitor,
    MonitorState,
    Verdict,
    detect,
    init,
    update,
    verdict,
)

__all__ = [
    "DETECTORS",
    "Monitor",
    "MonitorState",
    "Outcome",
    "Series",
    "Verdict",
    "algorithm1",
    "calibrate",
    "detect",
    "init",
    "load_monitor",
    "save_monitor",
    "update",
    "verdict",
]
