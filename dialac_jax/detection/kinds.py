"""Names the kind of a perturbation, given labelled runs of the kinds that you expect.

    kinds = learn_kinds(monitor, policy, {"blur": blurred_episodes, "fgsm": attacked_episodes})
    name_kind(kinds, monitor, policy, episode[verdict.step :])      # "blur", "fgsm" or "unknown"

It is linear discriminant analysis on the monitor's readings.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dialac_jax.agent.agent import AgentLike
from dialac_jax.detection.detector import Readings, fit_gaussian
from dialac_jax.detection.monitor import Monitor, read_episode
from dialac_jax.detection.recording import as_recording
from dialac_jax.errors import DialacError

UNKNOWN = "unknown"
WINDOW = 32  # Steps from the alarm on.
_MARGIN = 2.5  # A window this much further from a kind than any of its own is unknown.
# These readings tell more of the state than of its tampering.
_OF_THE_STATE = {"values", "q", "checksum", "score", "vector"}


class Kinds(NamedTuple):
    names: tuple[str, ...]
    whiten: np.ndarray
    centres: np.ndarray
    radii: np.ndarray


def learn_kinds(monitor: Monitor, q_fn: AgentLike, labelled: Mapping[str, Sequence[Any]]) -> Kinds:
    """`labelled` maps each name to episodes, or parts of them, that are perturbed throughout."""
    return fit_kinds(
        {
            name: [features(read_episode(monitor, q_fn, run).readings) for run in runs]
            for name, runs in labelled.items()
        }
    )


def name_kind(kinds: Kinds, monitor: Monitor, q_fn: AgentLike, states: Any) -> str:
    """The kind of the first `WINDOW` states, which should start at the alarm, or "unknown"."""
    first = as_recording(states).part(0, WINDOW)
    return nearest_kind(kinds, features(read_episode(monitor, q_fn, first).readings))


def features(readings: Readings) -> np.ndarray:
    """A row for each step."""
    return np.column_stack([readings[name] for name in sorted(readings.keys() - _OF_THE_STATE)])


def fit_kinds(labelled: Mapping[str, Sequence[np.ndarray]]) -> Kinds:
    if not labelled or min(map(len, labelled.values())) < 2:
        raise DialacError("Naming kinds needs at least two labelled runs of each.")
    steps = [np.concatenate(runs) for runs in labelled.values()]
    deviations = np.concatenate([kind - kind.mean(0) for kind in steps])
    scale = np.concatenate(steps).std(0) + 0.05  # So that one ridge suits every feature.
    whiten = fit_gaussian("", deviations / scale, ridge=0.01)["/whiten"] / scale[:, None]
    centres, radii = np.stack([kind.mean(0) @ whiten for kind in steps]), []
    for centre, runs in zip(centres, labelled.values(), strict=True):
        windows = [run[i : i + WINDOW].mean(0) for run in runs for i in range(0, len(run), WINDOW)]
        radii.append(_MARGIN * np.linalg.norm(windows @ whiten - centre, axis=1).max())
    return Kinds(tuple(labelled), whiten, centres, np.array(radii))


def nearest_kind(kinds: Kinds, steps: np.ndarray) -> str:
    distances = np.linalg.norm(steps[:WINDOW].mean(0) @ kinds.whiten - kinds.centres, axis=1)
    nearest = int(np.argmin(distances))
    return kinds.names[nearest] if distances[nearest] <= kinds.radii[nearest] else UNKNOWN
