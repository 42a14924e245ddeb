"""DIAL-AC's six verdicts, on made-up episodes where each is plain to see."""

from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import replace

from dialac_jax.analysis.detection import flagged, kinds_named
from dialac_jax.analysis.drops import drop_rows
from dialac_jax.analysis.explanations import explanation_row
from dialac_jax.analysis.published import ATTACKS, SHIFTS
from dialac_jax.analysis.rivals import along_training
from dialac_jax.detection.dialac import ABSENT, PRESENT, UNDETERMINED
from dialac_jax.results.records import TRAINED
from dialac_jax.statistics.intervals import share_interval
from tests.analysis.made_up import WOBBLE, claim, games, group, measured, run, study


def verdict(number, *sides, game="Pong"):
    groups = [group(*runs)._replace(game=game) for runs in sides]
    return claim(number).judge(study(*groups), groups[0]).verdict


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


@pytest.mark.parametrize("policy", ["Pong-duel", TRAINED])
def test_an_open_claim_2_asks_for_new_trainings(policy):
    def side(rho, prior):
        runs = [clean_at(rho + d / 100, prior=prior, digest=d) for d in range(3)]
        for each in runs:
            each.evaluation.policy = policy
        return group(*runs)

    duel, prior = side(0.8, False), side(0.79, True)
    remedy = claim(2).judge(study(duel, prior), duel).remedy
    if policy == TRAINED:
        assert list(remedy.overrides) == ["sweep.seeds"]
    else:
        assert remedy.other.overrides["sweep.seeds"] == "0,1,2,3,4,5,6,7,8,9,10,11"


def test_claim_2_pairs_like_settings_and_then_takes_the_most_seeds():
    def side(label, rho, prior, seeds=3):
        runs = [clean_at(rho + d / 100, prior=prior, digest=d) for d in range(seeds)]
        return group(*runs)._replace(label=label)

    def evidence(*groups):
        return claim(2).judge(study(*groups), groups[0]).evidence

    like, unlike = side("prior, lr=1", 0.5, True, seeds=2), side("prior, lr=2", 0.1, True)
    assert "and Prior has 2" in evidence(side("duel, lr=1", 0.8, False), unlike, like)
    main, rival = side("", 0.8, False, seeds=1), side("duel", 0.8, False)
    assert "Duel has 3 training seeds" in evidence(main, rival, side("prior", 0.1, True))


def trained_along(*rhos, score=0, **options):
    made = clean_at(0.5, **options)
    made.history[0]["curve"] = [{"score": score + i, "spearman": x} for i, x in enumerate(rhos)]
    return made


def test_better_agents_are_compared_along_three_trainings():
    rising, falling = (
        [trained_along(*order, score=d, digest=d) for d in range(3)]
        for order in ((0.1, 0.2, 0.3), (0.3, 0.2, 0.1))
    )
    assert verdict("2b", rising) == "holds"
    assert verdict("2b", falling[:1], falling[1:]) == "fails"
    assert verdict("2b", rising[:2]) == verdict("2b", rising[:2], falling[2:]) == "inconclusive"
    assert verdict("2b", [trained_along(0.1, 0.2)]) == "not tested"


def test_a_training_counts_once_however_many_policies_come_from_it():
    first, longer = trained_along(0.1, 0.2, 0.3), trained_along(0.1, 0.2, 0.3, 0.25)
    other, robust = trained_along(0.2, 0.1, 0.4, 0.3), trained_along(0.9, 0.8, 0.7)
    robust.history[0]["train"]["robust_weight"] = 0.01
    link = along_training([each.history for each in (first, longer, longer, other, robust)])
    assert (link.mean, link.episodes) == pytest.approx(((0.8 + 0.6) / 2, 2))


@pytest.mark.parametrize(("number", "functions"), [(3, ATTACKS), (4, SHIFTS)])
@pytest.mark.parametrize(
    ("third", "expected"),
    [
        ([(0.3, 1)], "holds"),
        ([(0.5, 1), (0.3, 1)], "holds"),
        ([(0.5, 1)], "fails"),
        ([(0.5, 1), (0.7, 1)], "fails"),
        ([(0.5, 50)], "inconclusive"),
        ([(0.7, 1), (0.3, 1)], "holds"),
        ([], "inconclusive"),
    ],
)
def test_claims_3_and_4(number, functions, third, expected):
    lowered = [measured(function, "offline", 0.3 + WOBBLE) for function in functions[:2]]
    others = [measured(functions[2], "offline", rho + size * WOBBLE) for rho, size in third]
    assert verdict(number, [run(*lowered, *others)]) == expected
    assert verdict(number, [run(measured(functions[0], "closed_loop"))]) == "not tested"


def test_the_evidence_gives_the_strength_that_decides():
    def at(quality, rho, size):
        made = measured("dct", "offline", rho + size * WOBBLE)
        return made._replace(unit=replace(made.unit, swept="quality", strength=quality))

    tried = group(run(at(90, 0.7, 1), at(50, 0.4, 1), at(10, 0.3, 100)))
    evidence = claim(4).judge(study(tried), tried).evidence
    assert evidence.startswith("Under dct (quality 50), ρ is lower")
    assert evidence.count("Under") == 1


@pytest.mark.parametrize(("number", "functions"), [("3b", ATTACKS), ("4b", SHIFTS)])
@pytest.mark.parametrize(
    ("third", "expected"),
    [([-0.01, -0.5], "holds"), ([-0.01, -0.03], "fails"), ([-0.041], "inconclusive")],
)
def test_whether_rho_falls_as_far_as_published(number, functions, third, expected):
    # On TimePilot the paper has -0.038 for Nesterov and -0.044 for DCT, and at most -0.355.
    far = [measured(function, "offline", WOBBLE) for function in functions[:2]]
    others = [measured(functions[2], "offline", 0.5 + x + WOBBLE * 2) for x in third]
    assert verdict(number, [run(*far, *others)], game="TimePilot") == expected
    assert verdict(number, [run(*far, *others)]) == "not tested"


def test_the_published_drop_is_given_at_the_weakest_strength_that_has_it_with_its_harm():
    def at(quality, change, *mode, **cells):
        made = measured("dct", *mode, rho=0.5 + change + WOBBLE, l2=100 - quality, **cells)
        return made._replace(unit=replace(made.unit, swept="quality", strength=quality))

    def row(*tried):
        made = run(*tried, clean=measured("clean", played=games([10] * 8)))
        made.evaluation.conditions = [
            {"name": "dct", "function": "dct", "quality": q} for q in (10, 50, 90)
        ]
        (found,) = drop_rows(group(made)._replace(game="TimePilot"))
        return found

    weak, middle, strong = (
        at(90, -0.01, "offline"),
        at(50, -0.1, "offline"),
        at(10, -0.3, "offline"),
    )
    found = row(strong, middle, weak, at(50, 0, played=games([4] * 8)))
    assert (found["as_far"], found["at_strength"], found["harm"]) == (
        "holds",
        "quality = 50",
        "harms",
    )
    assert (found["change"].mean, found["score_lost"].mean) == pytest.approx((-0.1, 0.6))
    found = row(weak, at(50, -0.02, "offline"))
    assert (found["as_far"], found["at_strength"]) == ("fails", "quality = 50")
    assert found["harm"] == "not played"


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


def theory(**changes):
    """Both explanations hold on these rows, but for the changes."""
    cells = {
        "convex_2": 0.8,
        "ascent_rising_share": 0.8,
        "slope_spearman": 0.3,
        "spearman": 0.8,
        "units_advantage_spearman": 0.7,
        "units_grad_norm_spearman": 0.7,
    }
    controls = {"untrained_convex_2": 0.1, "fixed_units_spearman": 0.4}
    cells |= controls | changes
    return [
        SimpleNamespace(**{k: x + w * (k not in controls) for k, x in cells.items()})
        for w in WOBBLE
    ]


@pytest.mark.parametrize(
    ("part", "level", "side"),
    [
        ("convex_2", 0.5, 1),
        ("ascent_rising_share", 0.5, 1),
        ("slope_spearman", 0, 1),
        ("untrained_convex_2", 0.8, -1),
    ],
)
@pytest.mark.parametrize(
    ("lead", "expected"), [(0.1, "holds"), (0, "inconclusive"), (-0.1, "fails")]
)
def test_claim_6(part, level, side, lead, expected):
    assert verdict(6, [run(theory=theory(**{part: level + side * lead}))]) == expected
    assert verdict(6, [run()]) == "not tested"


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "both"),
        ({"untrained_convex_2": 0.9}, "active units"),
        ({"fixed_units_spearman": 0.9}, "convexity"),
        ({"convex_2": 0.3, "units_grad_norm_spearman": -0.2}, "neither"),
        ({"fixed_units_spearman": np.nan}, "unclear"),
    ],
)
def test_which_explanation_the_data_favour(changes, expected):
    assert explanation_row(group(run(theory=theory(**changes))))["favoured"] == expected
