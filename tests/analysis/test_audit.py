import numpy as np
import pytest

import dialac_jax as dx
from dialac_jax.analysis.audit import AUDIT_CLAIMS, Audit, Side, read_audit
from dialac_jax.analysis.returns import true_returns
from dialac_jax.analysis.study import read_study
from dialac_jax.cli.main import main
from dialac_jax.results.records import SHARES, AuditFacts, ReturnUnits, modified_trace
from dialac_jax.results.traces import Games, Ranked
from tests.analysis.made_up import STEPS, WOBBLE, games, group, measured, run
from tests.support import ROOT, cartpole_policy, rows

UNITS = {"discount": 0.5, "rewards": "sign", "life_ends_return": True}
UNITS |= {"life_penalty": 0.0, "death_lag_steps": 0, "reward_lag_steps": 0}
NAN = np.nan


@pytest.mark.parametrize(
    ("units", "changes", "expected"),
    [
        ({}, {}, [1, 0, 1.5, 1]),
        ({"life_ends_return": False}, {}, [1.375, 0.75, 1.5, 1]),
        ({"rewards": "raw", "discount": 1.0}, {}, [400, 0, 200, 100]),
        ({"life_penalty": 3.0, "death_lag_steps": 1}, {}, [-2, NAN, 1.5, 1]),
        ({"reward_lag_steps": 1}, {}, [1.5, 1, 1, 0]),
        ({}, {"capped": True}, [1, 0, NAN, NAN]),
        ({"discount": 0.1, "life_ends_return": False}, {"capped": True}, [1.011, 0.11, NAN, NAN]),
        ({}, {"greedy": [True, True, True, False]}, [1, 0, 1.5, NAN]),
    ],
)
def test_returns_are_in_the_units_of_training(units, changes, expected):
    episode = {"rewards": [400, 0, 100, 100], "life_lost": [False, True, False, False]}
    episode |= {"steps": 4, "capped": False, "greedy": [True] * 4} | changes
    played = Games(scores=None, **{name: np.array([value]) for name, value in episode.items()})
    np.testing.assert_allclose(true_returns(played, ReturnUnits(**UNITS | units))[0], expected)


def side(
    name, second=0.2, worst=0.5, q=10.0, gap=1.0, shifted=(), minimum=0, digests=(0,), count=8
):
    """The action of a rank costs its slope times p of the score, and each step returns 10."""
    base = 100 + np.resize(100 * WOBBLE, count)

    def ranked(slope, share):
        played = vars(games(base - (100 - minimum) * slope * share))
        played |= {"greedy": np.ones((count, STEPS), bool)}
        best = np.full((count, STEPS), q) + np.resize(WOBBLE, count)[::-1, None]
        return Ranked(**played, best=best, second=best - gap, worst=0 * best, total=best)

    slopes = {"second": second, "worst": worst}
    traces = {modified_trace(rank, p): ranked(slopes[rank], p) for rank in slopes for p in SHARES}
    units = ReturnUnits(**UNITS | {"discount": 0.0, "rewards": "raw"})
    options = {"traces": traces, "audit": AuditFacts((), None, units, False)}
    blurred = [
        measured("blur", played=games(base * kept * steps / STEPS, steps))
        for kept, steps in shifted
    ]
    clean = measured("clean", played=games(base))
    return Side(
        name, group(*(run(*blurred, clean=clean, digest=d, **options) for d in digests)), minimum
    )


def test_tau_is_the_signed_area_between_the_two_drops():
    robust = side("robust", second=1, worst=0.25, minimum=-20).first
    np.testing.assert_allclose(robust.drops("second").mean(1), SHARES, atol=1e-12)
    assert (robust.area("worst").mean(), robust.tau.mean()) == pytest.approx((0.125, 0.375))


@pytest.mark.parametrize(
    ("claim", "vanilla", "robust", "expected"),
    [
        (1, {}, {"second": 0.8}, "holds"),
        (1, {}, {"second": 0.4}, "fails"),  # Above vanilla's, but the worst is still the worst.
        (1, {"second": 0.9}, {"second": 0.8}, "fails"),
        (1, {"second": 0.8}, {"second": 0.8}, "inconclusive"),
        (2, {}, {"q": 12}, "holds"),
        (2, {"q": 5}, {"q": 8}, "fails"),  # Above vanilla's, but under the truth.
        (2, {"q": 12}, {"q": 12}, "inconclusive"),
        (3, {}, {"gap": 2}, "holds"),
        (3, {}, {"gap": 0.5}, "fails"),
        (3, {}, {}, "inconclusive"),
        (4, {}, {}, "not tested"),
        (4, {"shifted": [(1, 10)]}, {"shifted": [(0.3, 10)]}, "holds"),
        (4, {"shifted": [(1, 10)]}, {"shifted": [(0.9, 10)]}, "inconclusive"),
        (4, {"shifted": [(1, 10)]}, {"shifted": [(1, 10)], "count": 32}, "fails"),
    ],
)
def test_each_verdict(claim, vanilla, robust, expected):
    audit = Audit(side("vanilla", **vanilla), side("robust", **robust))
    assert AUDIT_CLAIMS[claim - 1].judge(audit).verdict == expected


def test_a_shorter_condition_keeps_a_share_of_clean_play_by_the_same_step():
    robust = side("robust", shifted=[(1, 2)])
    assert robust.kept(robust.group.first.measured[1].unit).mean == pytest.approx(1)


def test_the_verdicts_say_how_many_policies_they_are_of():
    assert Audit(side("vanilla", digests=(0, 0)), side("robust")).scope == "this pair"
    seeded = Audit(*(side(name, digests=(0, 1, 2)) for name in ("vanilla", "robust")))
    assert (seeded.scope, seeded.rise(lambda run: run.tau).episodes) == (
        "3 vanilla and 3 robust policies",
        3,
    )


@pytest.mark.slow
def test_any_two_policies_go_through_the_audit(tmp_path, capsys):
    plain = cartpole_policy()
    wider = {name: 10 * x for name, x in plain.params["advantage_out"].items()}
    dx.save_policy(plain, tmp_path / "a")
    dx.save_policy(plain.replace(params=plain.params | {"advantage_out": wider}), tmp_path / "b")
    flags = [f"--vanilla={tmp_path / 'a'}", f"--robust={tmp_path / 'b'}", f"--workdir={tmp_path}"]
    flags += [f"--config={ROOT / 'tests' / 'sweep' / 'tiny.py'}", "--config.audit.epsilons=1e-6,9"]
    assert main(["audit", *flags]) == 0
    printed = capsys.readouterr().out
    assert "does not record its training" in printed
    assert "It has the wider action gap. Of this pair: holds." in printed

    # Scaling the advantages widens the gap, and leaves the play as it was.
    audit = read_audit(read_study(tmp_path))
    np.testing.assert_allclose(*(side.first.drops("worst") for side in audit))
    verdicts = [row["verdict"] for row in rows(tmp_path / "tables" / "claims.csv")]
    assert verdicts[2:] == ["holds", "inconclusive"]
    assert list(dx.load_results(tmp_path).tables["certified"].robust_certified) == [1, 0]
    for number in range(1, 10):
        assert (tmp_path / "figures" / f"figure{number}.pdf").read_bytes().startswith(b"%PDF")
    assert main(["audit", *flags, "--config.sweep.seeds=0,1", "--dry-run"]) == 0
    assert "2 of 4 jobs are left" in capsys.readouterr().out
    assert main(["audit", *flags, "--config.sweep.settings.evaluate.games=1,2"]) == 2
