"""Algorithm 1 as printed, the online monitor, and the baselines beside it."""

from dialac_jax.detection.calibration import calibrate, load_monitor, save_monitor
from dialac_jax.detection.dialac import Outcome, Series, algorithm1
from dialac_jax.detection.evasion import evasive_pgd
from dialac_jax.detection.kinds import learn_kinds, name_kind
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
    "evasive_pgd",
    "init",
    "learn_kinds",
    "load_monitor",
    "name_kind",
    "save_monitor",
    "update",
    "verdict",
]
