"""Detection rate, delay and AUROC, worked by hand."""

from types import SimpleNamespace

import numpy as np
import pytest

from dialac_jax.analysis import detection
from dialac_jax.analysis.detection import Catches
from dialac_jax.detection.protocol import Scored

DEADLINE = 3


def trial(onsets, steps, excess):
    return Scored(np.array(onsets), np.array(steps), {"ours": np.array(excess, np.float32)})


CLEAN = trial(
    onsets=[8, 8, 8, 4],
    steps=[8, 8, 8, 4],
    excess=[
        [-5, -5, -5, -5, -5, -5, -5, -5],
        [-5, -5, -1, -5, -5, -5, -5, -5],
        [-5, -5, -5, -5, +3, -5, -5, -5],  # A false alarm.
        [-5, -5, -5, -5, 0, 0, 0, 0],  # It is over before any window is, and its padding no alarm.
    ],
)
PERTURBED = trial(
    onsets=[2, 2, 2, 2, 2, 6],
    steps=[8, 8, 8, 8, 8, 5],
    excess=[
        [-5, -5, +4, +4, +4, +4, +4, +4],  # Caught at once. It beats three clean episodes.
        [-5, -5, -5, -5, +1, +9, +9, +9],  # Caught at the last step in time. It beats two.
        [-5, -5, -1, -1, -1, +9, +9, +9],  # One step too late. It beats one and ties one.
        [-5, +1, +4, +4, +4, +4, +4, +4],  # An early alarm is no catch. It beats three.
        [-6, -6, -6, -6, -6, -6, -6, -6],  # Missed. It beats none.
        [+9, +9, +9, +9, +9, 0, 0, 0],  # Over before its onset, so no trial at all.
    ],
)


def test_rate_delay_and_auroc():
    found = detection.catches(PERTURBED, CLEAN, "ours", DEADLINE)
    auroc = pytest.approx((3 + 2 + 1.5 + 3 + 0) / 15)
    assert found == Catches(episodes=5, caught=2, early_alarms=1, delays=[0, 2], auroc=auroc)
    assert detection.catches(PERTURBED, CLEAN, "ours", DEADLINE + 1).delays == [0, 2, 3]
    assert detection.false_alarms(CLEAN, "ours") == (1, 4)


def test_undetected_harm_counts_from_the_onset_to_the_alarm_or_the_deadline():
    clean, attacked = np.ones((3, 10)), [np.zeros(10), np.full(4, 0.5), np.zeros(10)]
    found = detection.undetected_harm(np.array([2, 2, 2]), np.array([4, -1, 1]), attacked, clean, 5)
    assert found == (2 + 4, 2 + 5, 15, 3, 2)


def test_a_detectors_row_pools_episodes_and_averages_auroc_over_conditions():
    at_once = trial([2], [8], [[-5, -5, 9, 9, 9, 9, 9, 9]])
    run = SimpleNamespace(
        trials={"clean": CLEAN, "first": PERTURBED, "second": at_once},
        diagnosis=SimpleNamespace(settings=SimpleNamespace(deadline_steps=DEADLINE)),
    )
    (row,) = detection.detector_rows(run)
    assert (row["caught"].mean, row["caught"].episodes, row["median_delay"]) == (0.5, 6, 0)
    assert (row["auroc"], row["early_alarms"]) == (pytest.approx((9.5 / 15 + 1) / 2), 1)
    assert (row["false_alarms"].mean, row["false_alarms"].episodes) == (0.25, 4)
