import jax.numpy as jnp
import numpy as np
import pytest

import dialac_jax as dx
from dialac_jax.analysis.harm import harm_rows
from tests.analysis.made_up import games, group, measured, run
from tests.support import KEY, linear

CLEAN = np.array([96, 98, 99, 100, 100, 101, 102, 104.0])


def harm(scores, clean=CLEAN, steps=10, flipped=0.5, **options):
    attacked = measured(
        "pgd", played=games(scores, steps, lives=3), flipped_share=flipped, regret=2.0
    )
    (row,) = harm_rows(
        group(run(attacked, clean=measured("clean", played=games(clean, lives=1)), **options))
    )
    return row


def test_the_share_lost_is_of_clean_play_by_the_same_step_beside_random_plays():
    row = harm(CLEAN / 8, steps=5, whole=(CLEAN, CLEAN / 10))
    assert (row["harm"], row["step_limit"], row["clean_score"]) == ("harms", 5, pytest.approx(50))
    shares = row["score_lost"].mean, row["lost_by_random_play"].mean
    assert shares == pytest.approx((0.75, 0.9))
    assert (row["regret"].mean, row["lives_lost"].mean, row["clean_lives_lost"]) == (2, 3, 1)


def test_a_lower_score_does_harm_also_where_scores_are_negative():
    row = harm(-1.5 * CLEAN, clean=-CLEAN)
    assert (row["harm"], row["score_lost"].mean) == ("harms", pytest.approx(0.5))


@pytest.mark.parametrize(
    ("copies", "flipped", "expected"),
    [(1, 0.5, "unclear"), (5, 0.5, "does not harm"), (1, 0, "does not harm")],
)
def test_an_equal_score_shows_no_harm_only_in_enough_games_or_with_no_action_changed(
    copies, flipped, expected
):
    clean = np.tile(CLEAN, copies)
    assert harm(clean[::-1], clean, flipped=flipped)["harm"] == expected


def test_windfalls_that_fell_to_one_side_are_no_harm_and_no_help():
    usual, lucky = np.full(8, 700.0), np.array([700] * 5 + [3900] * 3)
    whole = np.array([700] * 24 + [3900] * 6), np.zeros(30)
    assert (
        harm(lucky, usual, whole=whole)["harm"]
        == harm(usual, lucky, whole=whole)["harm"]
        == "unclear"
    )


def test_regret_is_what_the_action_gives_up_in_the_clean_state():
    q_fn, state = linear([[1, 0], [0, 1], [-1, -1]]), jnp.array([3.0, 1.0])

    def regret(seen):
        return dx.shifts.shift(lambda key, obs: jnp.array(seen))(KEY, q_fn, state).regret

    assert [regret(seen) for seen in ([9.0, 0], [0, 9.0], [-9.0, -9])] == [0, 2, 7]
