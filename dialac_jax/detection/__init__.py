"""Algorithm 1 as printed, the online monitor, and the baselines beside it."""

from dialac_jax.detection.calibration import calibrate
from dialac_jax.detection.detector import Detector, History, running_means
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
from dialac_jax.detection.monitor_file import load_monitor, save_monitor
from dialac_jax.detection.recording import Recording, as_recordings
from dialac_jax.detection.watcher import Watcher

__all__ = [
    "DETECTORS",
    "Detector",
    "History",
    "Monitor",
    "MonitorState",
    "Outcome",
    "Recording",
    "Series",
    "Verdict",
    "Watcher",
    "algorithm1",
    "as_recordings",
    "calibrate",
    "detect",
    "evasive_pgd",
    "init",
    "learn_kinds",
    "load_monitor",
    "name_kind",
    "running_means",
    "save_monitor",
    "update",
    "verdict",
]
