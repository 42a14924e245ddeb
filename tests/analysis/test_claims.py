"""DIAL-AC's six verdicts, on made-up episodes where each is plain to see."""

from types import SimpleNamespace

import numpy as np
import pytest

from dialac_jax.analysis.claims import CLAIMS
from dialac_jax.analysis.detection import flagged, kinds_named
from dialac_jax.analysis.published import ATTACKS, SHIFTS
from dialac_jax.detection.dialac import ABSENT, PRESENT, UNDETERMINED
from dialac_jax.statistics.intervals import share_interval
from tests.analysis.made_up import WOBBLE, group, measured, run, study


def verdict(number, *sides):
    groups = [group(*runs) for runs in sides]
    return CLAIMS[number - 1].judge(study(*groups), groups[0]).verdict


def clean_at(rho, **options):
    return run(clean=measured("clean", rho=rho + WOBBLE), **options)


def flagging(count, otherwise=ABSENT):
    return [PRESENT] * count + [otherwise] * (8 - count)


@pytest.mark.parametrize(
    ("rho", "expected"),
    [(0.1, "holds"), (0, "inconclusive"), (np.nan, "inconclusive"), (-0.1, "fails")],
)
def test_claim_1(rho, expected):
    assert verdict(1, [clean_at(rho)]) == expected


def test_with_several_seeds_the_interval_is_over_them():
    runs = [clean_at(rho) for rho in (-0.2, 0.3, 0.4)]
    assert verdict(1, runs) == "inconclusive"
    # The seeds' deviation is 0.3215, and Student's t with two degrees of freedom 4.303.
    assert group(*runs).clean() == pytest.approx((0.1667, -0.6319, 0.9652, 3), abs=1e-4)


def test_rho_from_two_episodes_stays_within_its_range():
    two = group(run(clean=measured("clean", rho=[0.19, 0.35])))
    assert two.clean() == pytest.approx((0.27, -0.7465, 1, 2), abs=1e-4)


def test_claim_2_needs_three_training_seeds_a_side():
    def side(rho, prior, digests=(0, 1, 2), score=0):
        return [
            clean_at(rho + d / 100, prior=prior, digest=d, whole=([score + d] * 2, [0, 0]))
            for d in digests
        ]

    assert verdict(2, side(0.8, False)) == "not tested"
    assert verdict(2, side(0.8, False), side(0.2, True)) == "holds"
    longer = side(0.0, False)
    for each in longer:
        each.history[0]["train"]["steps"] = 2
    assert verdict(2, longer, side(0.8, False), side(0.2, True)) == "holds"
    assert verdict(2, side(0.8, False), side(0.79, True)) == "inconclusive"
    assert verdict(2, side(0.2, False), side(0.8, True)) == "fails"
    assert verdict(2, side(0.8, False), side(0.2, True, score=99)) == "fails"
    assert verdict(2, side(0.8, False), side(0.2, True, (0, 1, 1))) == "inconclusive"


@pytest.mark.parametrize(("number", "functions"), [(3, ATTACKS), (4, SHIFTS)])
@pytest.mark.parametrize(
    ("third", "expected"),
    [
        ([(0.3, 1)], "holds"),
        ([(0.5, 1), (0.3, 1)], "holds"),
        ([(0.5, 1)], "fails"),
        ([(0.5, 1), (0.7, 1)], "fails"),
        ([(0.5, 50)], "inconclusive"),
        ([(0.7, 1), (0.3, 1)], "inconclusive"),
        ([], "inconclusive"),
    ],
)
def test_claims_3_and_4(number, functions, third, expected):
    lowered = [measured(function, "offline", 0.3 + WOBBLE) for function in functions[:2]]
    others = [measured(functions[2], "offline", rho + size * WOBBLE) for rho, size in third]
    assert verdict(number, [run(*lowered, *others)]) == expected
    assert verdict(number, [run(measured(functions[0], "closed_loop"))]) == "not tested"


@pytest.mark.parametrize(
    ("last", "spacing", "expected"),
    [
        (flagging(8), 0.05, "holds"),
        (flagging(5), 0.05, "inconclusive"),
        (flagging(0), 0.05, "fails"),
        (flagging(8), 1e-5, "fails"),
        (flagging(0, UNDETERMINED), 0.05, "inconclusive"),
        (flagging(6, UNDETERMINED), 0.05, "holds"),
    ],
)
def test_claim_5(last, spacing, expected):
    tried = [
        measured(function, "closed_loop", i * spacing + WOBBLE, flagging(8) if i < 5 else last)
        for i, function in enumerate((*ATTACKS, *SHIFTS))
    ]
    assert verdict(5, [run(*tried)]) == expected


@pytest.mark.parametrize("counts", [(5, 5), (8, 7)])
def test_a_share_over_seeds_is_a_share_and_no_narrower_than_its_episodes_allow(counts):
    runs = [run(measured("blur", verdicts=flagging(count))) for count in counts]
    share, pooled = flagged(group(*runs), runs[0].measured[1].unit), share_interval(sum(counts), 16)
    assert share.mean == pooled.mean
    assert 0 <= share.low <= pooled.low < pooled.high <= share.high <= 1
    assert verdict(5, runs) == "inconclusive"


def test_kinds_are_named_by_episode_and_not_by_trial():
    # Six episodes sit at each kind's own ρ. Two sit at that of the other kind, in every condition.
    swapped = np.arange(8) >= 6
    tried = [
        measured(function, rho=np.where(swapped, 1 - rho, rho) + strength / 1000)
        for function, rho in (("blur", 0.1), ("dct", 0.9))
        for strength in range(6)
    ]
    named = kinds_named(group(run(*tried)))
    assert share_interval(72, 96).low > 0.5  # As 96 trials, they would have settled it.
    assert named == pytest.approx((0.75, 0.363, 1, 8), abs=1e-3)


@pytest.mark.parametrize("part", ["convex_2", "ascent_rising_share", "slope_spearman"])
@pytest.mark.parametrize(
    ("lead", "expected"), [(0.3, "holds"), (0, "inconclusive"), (-0.3, "fails")]
)
def test_claim_6(part, lead, expected):
    levels = {"convex_2": 0.5, "ascent_rising_share": 0.5, "slope_spearman": 0}
    cells = {name: level + (lead if name == part else 0.3) for name, level in levels.items()}
    rows = [SimpleNamespace(**{name: x + w for name, x in cells.items()}) for w in WOBBLE]
    assert verdict(6, [run(theory=rows)]) == expected
    assert verdict(6, [run()]) == "not tested"
