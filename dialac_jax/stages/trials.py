"""The monitor's trials: the recipes of their traces, and the monitor's own file."""

import dataclasses
import functools
from pathlib import Path

import numpy as np

from dialac_jax import files
from dialac_jax.detection.detector import Detector
from dialac_jax.detection.monitor import OURS
from dialac_jax.detection.monitor_file import stored_form
from dialac_jax.detection.protocol import DiagnoseSettings, Protocol, Scored
from dialac_jax.errors import DialacError
from dialac_jax.play.subject import Subject
from dialac_jax.play.threats import WHOLE
from dialac_jax.provenance import Provenance, provenance_of
from dialac_jax.stages.treatment import Treatment
from dialac_jax.terminal import progress_bar
from dialac_jax.workers import Advance


@dataclasses.dataclass(frozen=True)
class Calibrating:
    subject: Subject
    seed: int
    epsilon: float
    false_alarm_rate: float
    episodes: int
    max_steps: int
    sticky_probability: float
    detectors: dict[str, Detector]

    @functools.cached_property
    def protocol(self) -> Protocol:
        settings = DiagnoseSettings(
            false_alarm_rate=self.false_alarm_rate,
            calibration_episodes=self.episodes,
            max_steps=self.max_steps,
            sticky_probability=self.sticky_probability,
        )
        with progress_bar("monitor: calibration", self.episodes * self.max_steps) as bar:
            return Protocol(
                self.subject.agent,
                self.subject.env,
                settings,
                self.seed,
                self.detectors,
                epsilon=self.epsilon,
                progress=bar.update,
            )

    def clean_states(self) -> np.ndarray:
        return self.protocol.clean_states

    def is_saved_at(self, path: Path) -> bool:
        try:
            held = files.load_arrays(path, "monitor")[1].get("provenance", {})
        except (FileNotFoundError, DialacError):
            return False
        return Provenance(held).covers(provenance_of(self))

    def save(self, path: Path) -> None:
        ours = self.protocol.monitors[OURS].replace(policy_digest=self.subject.digest)
        arrays, header = stored_form(ours)
        files.save_arrays(
            path, "monitor", arrays, header | {"provenance": provenance_of(self).recipe}
        )


@dataclasses.dataclass(frozen=True)
class Trying:
    """Clean episodes, or with a treatment those that it starts in and that stop at the deadline."""

    calibrating: Calibrating
    treatment: Treatment | None = None
    share: float = 1.0
    deadline_steps: int = 1
    threat: str = WHOLE

    @property
    def steps(self) -> int:
        return self.deadline_steps if self.treatment else self.calibrating.max_steps

    def compute(self, indices: range, advance: Advance) -> Scored:
        protocol = self.calibrating.protocol
        if not self.treatment:
            return protocol.scored(protocol.clean(indices, advance))
        games = protocol.perturbed(
            self.treatment.perturbation, indices, self.steps, advance, self.threat, self.share
        )
        return protocol.scored(games)
