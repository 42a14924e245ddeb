import numpy as np
import pytest
import scipy.stats

from dialac_jax.detection.dialac import ABSENT, PRESENT, UNDETERMINED, Series, algorithm1, decide

RNG = np.random.default_rng(0)
OMEGA = np.float32(RNG.normal(size=(12, 200)))
CLEAN = Series(OMEGA, OMEGA + np.float32(RNG.normal(size=(12, 200))), np.ones((12, 200), bool))


def test_the_rule_is_two_sided_and_strict():
    assert [decide(rho, 0.5, 0.125) for rho in (0.1, 0.125, 0.875, 0.9)] == [
        PRESENT,
        ABSENT,
        ABSENT,
        PRESENT,
    ]
    assert decide(np.nan, 0.5, 0.1) == UNDETERMINED


@pytest.mark.parametrize(("given", "used"), [(50, 50), (200, 200), (300, 200)])
def test_mu_and_sigma_come_from_trajectories_of_the_same_length(given, used):
    omega = np.random.default_rng(1).normal(size=given)
    outcome = algorithm1(omega, -omega, CLEAN)
    clean = [scipy.stats.spearmanr(a[:used], b[:used])[0] for a, b in zip(*CLEAN[:2], strict=True)]
    assert (outcome.verdict, outcome.steps) == (PRESENT, used)
    assert outcome[1:4] == pytest.approx((-1, np.mean(clean), np.std(clean, ddof=1)), abs=1e-5)


@pytest.mark.parametrize(
    ("omega", "clean", "reason"),
    [
        (np.ones(50), CLEAN, "constant"),
        (np.arange(2.0), CLEAN, "fewer than 3"),
        (np.arange(50.0), CLEAN._replace(grad_norm=0 * OMEGA), "only 0 clean episodes"),
        (np.arange(50.0), CLEAN._replace(grad_norm=OMEGA), "the same correlation"),
    ],
)
def test_what_cannot_be_computed_is_undetermined_and_never_clean(omega, clean, reason):
    outcome = algorithm1(omega, np.arange(len(omega)), clean)
    assert outcome.verdict == UNDETERMINED
    assert reason in outcome.reason
