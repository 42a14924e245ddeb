"""A monitor's file."""

import dataclasses
from pathlib import Path
from typing import Any

import jax.numpy as jnp

from dialac_jax import files
from dialac_jax.agent.spec import ObsSpec
from dialac_jax.detection.detector import Detector
from dialac_jax.detection.monitor import DETECTORS, Monitor
from dialac_jax.errors import DialacError
from dialac_jax.files import PathLike

MONITOR_FILE = "monitor.safetensors"  # In a work directory.
_ARRAYS = ("reference", "usual", "spread")


def save_monitor(monitor: Monitor, path: PathLike) -> None:
    """Writes one safetensors file, atomically."""
    files.save_arrays(Path(path).expanduser(), "monitor", *stored_form(monitor))


def stored_form(monitor: Monitor) -> tuple[dict[str, Any], files.Json]:
    """The arrays and the header of its file."""
    arrays = {
        f"{group}:{name}": array
        for group in _ARRAYS
        for name, array in getattr(monitor, group).items()
    }
    names = ("detector", "obs_shape", "steps", "false_alarm_rate", "policy_digest")
    header = {name: getattr(monitor, name) for name in names} | {
        "obs": dataclasses.asdict(monitor.obs)
    }
    return {**arrays, "threshold": monitor.threshold}, {"monitor": header}


def load_monitor(path: PathLike, detector: Detector | None = None) -> Monitor:
    """From a file or a work directory. A file holds no code, so give a `detector` of your own."""
    path = Path(path).expanduser()
    if not (path := path / MONITOR_FILE if path.is_dir() else path).is_file():
        raise DialacError(f"There is no monitor at {path}. `dialac calibrate` makes one.")
    arrays, header = files.load_arrays(path, "monitor")
    groups: dict[str, Any] = {group: {} for group in _ARRAYS}
    threshold = jnp.asarray(arrays.pop("threshold"))
    for key, array in arrays.items():
        group, name = key.split(":", 1)
        groups[group][name] = jnp.asarray(array)
    facts = header["monitor"]
    shape, spec = tuple(facts.pop("obs_shape")), facts.pop("obs", None)
    obs = ObsSpec(**spec) if spec else ObsSpec.of_array(shape)
    if not (parts := detector or DETECTORS.get(facts["detector"])):
        raise DialacError(
            f"{path} is a monitor of your own detector, {facts['detector']}. Give that to "
            "dx.load_monitor as `detector`."
        )
    return Monitor(**groups, threshold=threshold, parts=parts, obs=obs, **facts)
