import types

import numpy as np
import pytest

import dialac_jax as dx
from dialac_jax.cli.main import main
from dialac_jax.report.audit import Side, read_audit
from dialac_jax.report.study import read_study
from dialac_jax.stages.evaluate.audit import SHARES, modified_trace, true_returns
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
    arrays = {name: np.array([value]) for name, value in episode.items()}
    np.testing.assert_allclose(true_returns(arrays, UNITS | units)[0], expected)


def test_tau_is_the_signed_area_between_the_two_drops():
    base = np.array([10.0, 30.0])  # With a minimum of -20, all of its mean is 40 points.
    scores = {modified_trace("second", p): base - 40 * p for p in SHARES}
    scores |= {modified_trace("worst", p): base - 10 * p for p in SHARES}
    run = types.SimpleNamespace(
        workdir=types.SimpleNamespace(trace=lambda name: {"scores": scores[name]}),
        clean=types.SimpleNamespace(column=lambda name: base),
    )
    side = Side("robust", run, minimum_score=-20)
    np.testing.assert_allclose(side.drops("second").mean(1), SHARES, atol=1e-12)
    assert (side.area("worst").mean(), side.tau.mean()) == pytest.approx((0.125, 0.375))


def test_any_two_policies_go_through_the_audit(tmp_path, capsys):
    plain = cartpole_policy()
    wider = {name: 10 * x for name, x in plain.params["advantage_out"].items()}
    dx.save_policy(plain, tmp_path / "a")
    dx.save_policy(plain.replace(params=plain.params | {"advantage_out": wider}), tmp_path / "b")
    flags = [f"--vanilla={tmp_path / 'a'}", f"--robust={tmp_path / 'b'}", f"--workdir={tmp_path}"]
    flags += [f"--config={ROOT / 'tests' / 'sweep' / 'tiny.py'}", "--config.audit.epsilons=1e-6,9"]
    assert main(["audit", *flags]) == 0
    assert "does not record its training" in capsys.readouterr().out

    # Scaling the advantages widens the gap, and leaves the play as it was.
    audit = read_audit(read_study(tmp_path))
    np.testing.assert_allclose(*(side.drops("worst") for side in audit))
    verdicts = [row["Verdict"] for row in rows(tmp_path / "tables" / "claims.csv")]
    assert verdicts[2:] == ["holds", "fails"]  # The user's own faint shift does not break it.
    assert [row["Robust"].split()[0] for row in rows(tmp_path / "tables" / "certified.csv")] == [
        "100%",
        "0%",
    ]
    for number in range(1, 10):
        assert (tmp_path / "figures" / f"figure{number}.pdf").read_bytes().startswith(b"%PDF")
    assert main(["audit", *flags, "--config.sweep.seeds=0,1"]) == 2
