"""The rules, on made-up episodes whose verdicts are plain to see."""

import numpy as np
import pytest

from dialac_jax.detection.dialac import ABSENT, PRESENT
from dialac_jax.report.claims import CLAIMS
from dialac_jax.report.published import ATTACKS, SHIFTS
from dialac_jax.report.run import Measured, Run
from dialac_jax.report.study import Group, Study
from dialac_jax.report.tables import Table, as_latex
from dialac_jax.results.traces import Unit

WOBBLE = np.linspace(-0.005, 0.005, 8)


def measured(function, mode, rho, flagged=0, wobble=1):
    rows = [{"spearman": rho + wobble * w, "clean_spearman": 0.5} for w in WOBBLE]
    outcomes = [{"verdict": PRESENT if i < flagged else ABSENT} for i in range(8)]
    return Measured(
        Unit(
            f"{function}{mode}{rho}" if function != "clean" else "clean", function, mode, function
        ),
        rows,
        outcomes,
    )


def run(*perturbed, rho=0.5, prior=False, digest=0, score=0, **evaluation):
    history = [{"event": "training", "train": {"priority_exponent": 0.6 * prior}}]
    head = {"head": "plain" if prior else "dueling"}
    evaluation |= {
        "policy_digest": digest,
        "description": {"history": history, "architecture": head},
    }
    clean, games = measured("clean", "closed_loop", rho), {"scores": np.array([score])}
    return Run(None, {}, evaluation, {}, games, {}, [clean, *perturbed], {})


def verdict(number, *groups):
    groups = [Group("Pong", "", runs) for runs in groups]
    return CLAIMS[number - 1].judge(Study(None, groups, []), groups[0]).verdict


@pytest.mark.parametrize(
    ("rho", "expected"),
    [(0.1, "holds"), (0, "inconclusive"), (np.nan, "inconclusive"), (-0.1, "fails")],
)
def test_claim_1(rho, expected):
    assert verdict(1, [run(rho=rho)]) == expected


def test_with_several_seeds_the_interval_is_over_them():
    runs = [run(rho=rho) for rho in (-0.2, 0.3, 0.4)]
    assert verdict(1, runs) == "inconclusive"
    assert Group("Pong", "", runs).clean().episodes == 3


def test_claim_2_needs_three_training_seeds_a_side():
    def side(rho, prior, digests=(0, 1, 2), score=0):
        return [run(rho=rho + d / 100, prior=prior, digest=d, score=score + d) for d in digests]

    assert verdict(2, side(0.8, False)) == "not tested"
    assert verdict(2, side(0.8, False), side(0.2, True)) == "holds"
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
    lowered = [measured(function, "offline", 0.3) for function in functions[:2]]
    others = [measured(functions[2], "offline", rho, wobble=wobble) for rho, wobble in third]
    assert verdict(number, [run(*lowered, *others)]) == expected
    assert verdict(number, [run(measured(functions[0], "closed_loop", 0.3))]) == "not tested"


@pytest.mark.parametrize(
    ("last_flagged", "spacing", "expected"),
    [(8, 0.05, "holds"), (5, 0.05, "inconclusive"), (0, 0.05, "fails"), (8, 1e-5, "fails")],
)
def test_claim_5(last_flagged, spacing, expected):
    tried = [
        measured(function, "closed_loop", i * spacing, 8 if i < 5 else last_flagged)
        for i, function in enumerate((*ATTACKS, *SHIFTS))
    ]
    assert verdict(5, [run(*tried)]) == expected


@pytest.mark.parametrize(
    ("rising", "expected"), [(0.8, "holds"), (0.5, "inconclusive"), (0.2, "fails")]
)
def test_claim_6(rising, expected):
    rows = [
        {"convex_2": 0.9, "slope_spearman": 0.4, "ascent_rising_share": rising + w} for w in WOBBLE
    ]
    assert verdict(6, [run(theory=rows)]) == expected
    assert verdict(6, [run()]) == "not tested"


def test_latex_takes_no_cell_for_a_command():
    lines = as_latex(Table("t", [{"ρ": "[\\x^", "b": "−1 {$#~}"}])).splitlines()
    assert lines[2] == r"{$\rho$} & b \\"
    assert lines[4] == (
        r"{[\textbackslash{}x\textasciicircum{}} & $-$1 \{\$\#\textasciitilde{}\} \\"
    )
