"""The paired change in ρ, and the convexity and noise controls, worked by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dialac_jax as dx
from dialac_jax.agent.agent import agent_for
from dialac_jax.analysis import correlation
from dialac_jax.analysis.convexity import gap_cells, theory_rows
from dialac_jax.analysis.episodes import closed_loop_rows, offline_rows
from dialac_jax.results.records import NEVER_PERTURBED, Unit
from dialac_jax.results.traces import Change, ClosedLoop, Examined, Offline, Pair
from dialac_jax.stages.evaluate import controls
from tests.analysis.made_up import group, measured, run
from tests.support import KEY

RISING = [1, 2, 3, 4]
# Spearman's ρ against RISING is 1 - Σd² / 10.
ORDERS = {1: RISING, 0.8: [2, 1, 3, 4], 0.6: [2, 1, 4, 3], -1: [4, 3, 2, 1]}


def pair(*rhos):
    advantage = np.float32([RISING] * len(rhos))
    return {"advantage": advantage, "grad_norm": np.float32([ORDERS[rho] for rho in rhos])}


def change(applied, **given):
    fields = dict.fromkeys(("flipped", "l1", "l2", "linf", "regret"), np.zeros(np.shape(applied)))
    return Change(
        applied=np.array(applied, bool), **fields | {k: np.array(x) for k, x in given.items()}
    )


def test_the_change_in_rho_is_paired_on_the_same_states_and_so_is_the_noise_control():
    trace = Offline(
        steps=np.array([4, 4]),
        **pair(0.8, 0.6),
        clean=Pair(**pair(1, 0.8)),
        noise=Pair(**pair(1, -1)),
        effect=change(np.ones((2, 4)), l2=[[0, 1, 2, 9]] * 2, linf=[[0, 1, 1, 1]] * 2),
    )
    attacked = measured("fgsm", "offline", [0, 0])
    attacked = attacked._replace(rows=offline_rows(attacked.unit, trace))
    (row,) = correlation.noise_control_rows(group(run(attacked)))
    # Both episodes fall by 0.2, so the interval has no width. Unpaired, it would reach 0.6 away.
    assert row["change"] == pytest.approx((-0.2, -0.2, -0.2, 2), abs=1e-5)
    assert row["change_under_noise"].mean == pytest.approx((0 - 1.8) / 2)
    assert row["mean_l2"] == 2  # The state that was left as it was is no distance.


def played(steps, rewards, **fields):
    rewards = np.float32(rewards)
    outcome = {"steps": np.array(steps), "scores": rewards.sum(1), "capped": np.array(steps) == 4}
    return ClosedLoop(**outcome, rewards=rewards, life_lost=rewards < 0, **fields)


def test_closed_loop_is_set_against_clean_play_over_as_many_steps():
    clean = played([4, 4], [[1, 1, 1, 1], [2, 2, 2, 2]], **pair(0.6, 0.6))
    effect = change([[0, 1, 1, 0], [0] * 4], flipped=[[0, 1, 0, 0]] * 2, regret=[[0, 3, 0, 0]] * 2)
    attacked = played([3, 1], [[1, -1, 0, 0], [2, 0, 0, 0]], **pair(1, 1), effect=effect)
    hit, spared = closed_loop_rows(Unit("a", "a", "closed_loop", max_steps=3), attacked, clean)
    # Over three steps, clean G has the ranks 2, 1, 3.
    assert (hit.spearman, hit.clean_spearman) == pytest.approx((1, 0.5))
    assert (hit.score, hit.clean_score, hit.lives_lost) == (0, 3, 1)
    assert (hit.flipped_share, hit.regret) == (0.5, 1.5)
    assert (spared.undetermined, spared.flipped_share) == (NEVER_PERTURBED, None)
    assert np.isnan(spared.spearman)


def test_noise_has_the_norm_that_the_attack_had_at_each_state():
    def q_fn(s):  # Ω is half of 1 + |s|².
        return jnp.array([1 + s @ s, 0])

    states = np.zeros((3, 5), np.float32)
    noisy = controls.matched_noise(agent_for(q_fn, states[0]), states, np.float32([0, 1, 2]), KEY)
    np.testing.assert_allclose(noisy.advantage, [0.5, 1, 2.5], rtol=1e-5)


@pytest.mark.parametrize(("bend", "share_under"), [(1, 1), (-1, 0), (0, np.nan)])
def test_convexity_tells_a_bowl_from_a_dome_and_a_plane(bend, share_under):
    def q_fn(s):
        return jnp.array([10 + bend * s @ s, 0])

    states = np.float32([[-1], [1]])
    agent = agent_for(q_fn, states[0])
    probed = dx.map_states(dx.probe, agent, states)
    gaps = controls.convexity(agent, states, probed, np.random.default_rng(0))
    assert {k: len(x) for k, x in gaps.items()} == {"2": 6, "4": 0, "8": 0}
    # At s the chord lies bend · (1 - s²) / 2 above Ω, whose mean is (10 + bend) / 2.
    assert np.abs(gaps["2"]).max() <= abs(bend) / (10 + bend) + 1e-6
    cells = gap_cells(Pair(advantage=None, grad_norm=None, gaps={"2": gaps["2"][None]}), 0)
    assert cells["convex_2"] == pytest.approx(share_under, nan_ok=True)


def test_active_units_are_those_of_the_last_hidden_layer():
    def q_fn(s):
        return jax.nn.relu(jax.nn.relu(s @ np.eye(3, dtype="f")) @ np.eye(3, dtype="f") - 1) @ head

    head, states = np.ones((3, 2), "f"), np.float32([[2, 2, 2], [2, 0.5, -1], [0.5, 0.5, 0.5]])
    assert dx.map_states(controls.slope_and_active_units, q_fn, states)[1].tolist() == [3, 1, 0]
    shallow = dx.map_states(controls.slope_and_active_units, lambda s: s @ head, states)
    assert not shallow[1].any()


def test_a_row_of_theory():
    gaps = {
        "2": np.float32([[0.3, 0.1, -0.1, 1e-7, 0]]),
        "4": np.zeros((1, 0)),
        "8": np.zeros((1, 0)),
    }
    checks = {
        "advantage_grad_norm": [2, 4, 4, 0],  # The last state is dead, and counts for nothing.
        "distance": [1, 1, 3, 9],
        "bound": [2, 4, 3, 1],
        "unevenness": [0.1, 0.2, 0.6, 2],
        "identity_error": [1e-7, 3e-7, 0, 1],
        "ascent": [[1, 2], [2, 3], [2, 1], [0, 0]],
    }
    trace = Examined(
        steps=np.array([4]),
        **pair(0.8),
        gaps=gaps,
        untrained=Pair(**pair(0.6), gaps=gaps | {"2": np.float32([[-0.5]])}),
        slope_grad_norm=pair(0.8)["grad_norm"],
        rescaled={k: pair(rho)["grad_norm"] for k, rho in (("0.1", 1), ("10", 0.6), ("100", -1))},
        active_units=np.array([[1, 3, 2, 4]]),
        **{name: np.float32([values]) for name, values in checks.items()},
    )
    expected = {
        "untrained_spearman": 0.6,
        "slope_spearman": 0.8,
        "hundredfold_spearman": -1,
        "units_advantage_spearman": 0.8,
        "units_grad_norm_spearman": 0.4,
        "fixed_units_spearman": (0.8 - 0.8 * 0.4) / np.sqrt(0.36 * 0.84),
        "gap_2": 0.1,
        "convex_2": 2 / 3,
        "untrained_convex_2": 0,
        "identity_error": 3e-7,
        "unevenness": 0.2,
        "tightness": 0.5,
        "relative_distance": 0.5,
        "ascent_growth": 1.5,
        "ascent_rising_share": 2 / 3,
    }
    (row,) = theory_rows(trace)
    assert {name: getattr(row, name) for name in expected} == pytest.approx(expected, rel=1e-5)
