import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import dialac_jax as dx
from dialac_jax.envs.resolve import find_game
from dialac_jax.training.priorities import Priorities
from dialac_jax.training.replay import PRIORITY_FLOOR, Replay, check_fits, gather, replay_bytes

COUNTER = dataclasses.replace(find_game("CartPole"), obs=dx.ObsSpec((1,)))


def filled(rewards, terminal=(), final=(), life_lost=(), **changes):
    """One environment whose observation is the time."""
    replay = Replay(
        COUNTER, dx.TrainSettings(**({"envs": 1, "return_steps": 3, "discount": 0.5} | changes))
    )
    for t, reward in enumerate(rewards):
        replay.add(
            np.float32([[t]]),
            np.array([t in final]),
            np.array([t]),
            np.array([reward]),
            np.array([t in terminal]),
        )
        if t in life_lost:
            replay.end_lives(np.array([0]))
    return replay


def transitions(replay):
    batch = replay.sample(np.random.default_rng(0), 1.0)
    return {
        int(t): (r, d, int(s))
        for t, r, d, s in zip(
            batch.action, batch.reward, batch.discount, batch.next_slots[:, 0], strict=True
        )
    }


def test_a_step_costs_about_seven_kilobytes():
    game, settings = find_game("Pong"), dx.TrainSettings(capacity_steps=1024)
    replay = Replay(game, settings)
    arrays = [
        value
        for holder in (replay, replay.priorities)
        for value in vars(holder).values()
        if hasattr(value, "nbytes")
    ]
    assert sum(array.nbytes for array in arrays) == pytest.approx(
        replay_bytes(game, settings), rel=1e-3
    )
    assert replay_bytes(game, settings) / 1024 < 7100
    with pytest.raises(dx.DialacError, match=r"needs 70\d\d.* Set train.capacity_steps to \d+"):
        check_fits(game, dx.TrainSettings(steps=10**9, capacity_steps=10**9))


def test_sampled_stacks_are_what_the_actor_saw():
    game, rng, envs, rows = find_game("Breakout"), np.random.default_rng(0), 3, 40
    replay = Replay(
        game, dx.TrainSettings(envs=envs, capacity_steps=envs * rows, return_steps=1, batch_size=64)
    )
    pool, seen, events = game.open(range(envs), max_steps=170), [], np.zeros(3, int)
    obs, is_final = pool.first_obs, np.zeros(envs, bool)
    for t in range(400):
        step = pool.step(np.array([1, 0, rng.integers(4)]))
        seen.append((obs, is_final))
        replay.add(
            obs, is_final, t * envs + np.arange(envs), step.reward, step.game_over
        )  # The action names the row.
        obs, is_final = step.obs, step.ended
        events += [step.life_lost.sum(), step.game_over.sum(), step.out_of_time.sum()]
        if replay.can_sample and t % 5 == 0:
            batch = replay.sample(rng, 1.0)
            times, columns = np.divmod(batch.action, envs)
            assert not any(
                seen[time][1][column] for time, column in zip(times, columns, strict=True)
            )
            for slots, ahead in ((batch.slots, 0), (batch.next_slots, 1)):
                expected = [
                    seen[time + ahead][0][column]
                    for time, column in zip(times, columns, strict=True)
                ]
                assert_array_equal(gather(replay.frames, slots, game.obs.shape), expected)
    assert events.all()


def test_a_time_limit_bootstraps_and_a_lost_game_does_not():
    rewards = [1, 2, 4, 8, 0, 16, 32, 64, 0, 0]
    timed_out = transitions(filled(rewards, final={4}))
    assert timed_out[0] == (1 + 2 / 2 + 4 / 4, 1 / 8, 3)
    assert timed_out[2] == (4 + 8 / 2, 1 / 4, 4)  # From the game's true final frame.
    assert 4 not in timed_out
    lost = transitions(filled(rewards, terminal={3}, final={4}))
    assert [lost[t][:2] for t in (0, 1, 3)] == [(3, 1 / 8), (2 + 2 + 2, 0), (8, 0)]


def test_a_late_report_of_a_lost_life_is_moved_back_to_its_cause():
    sampled = transitions(
        filled([0, 0, 1] + [0] * 12, life_lost={7}, death_lag_steps=5, life_penalty=3.0)
    )
    assert [sampled[t][:2] for t in (1, 2)] == [(-1, 0), (-2, 0)]
    assert sorted(sampled) == [0, 1, 2, 8, 9, 10, 11]


@given(st.integers(0, 6), st.integers(1, 12), st.lists(st.integers(0, 9), min_size=20, max_size=20))
def test_late_rewards_are_moved_back_within_their_game(lag, final, rewards):
    rewards[final] = 0  # That call only starts the next game.
    expected = np.zeros(20)
    for t, reward in enumerate(rewards):
        expected[max(t - lag, 0 if t <= final else final + 1)] += reward
    replay = filled(rewards, final={final}, reward_lag_steps=lag, return_steps=1, batch_size=999)
    sampled = {t: reward for t, (reward, _, _) in transitions(replay).items()}
    # A step is held back until nothing more can be credited to it.
    assert sampled == {t: expected[t] for t in range(19 - lag) if t != final}


@given(st.integers(0, 10_000))
def test_sums_never_drift_and_empty_slots_are_never_drawn(seed):
    rng, table = np.random.default_rng(seed), Priorities(8, 4)
    for _ in range(100):
        table.set(
            rng.integers(8, size=16),
            rng.integers(4, size=16),
            10.0 ** rng.uniform(-9, 9, 16) * rng.integers(2, size=16),
        )
    assert_array_equal(table.row_sums, table.weights.sum(1))
    assert table.weights[table.sample(rng, 500)].all()


def test_priorities_follow_the_stated_formula():
    replay, rng = (
        filled([0] * 6, priority_exponent=0.5, batch_size=20_000),
        np.random.default_rng(0),
    )
    batch, errors = replay.sample(rng, 1.0), np.array([1, -4, 6.25])
    replay.reprioritize(batch, errors[batch.action])
    priorities = np.sqrt(np.abs(errors) + PRIORITY_FLOOR)
    batch = replay.sample(rng, 0.5)
    assert_allclose(np.bincount(batch.action) / 20_000, priorities / priorities.sum(), atol=0.01)
    assert_allclose(batch.weight, np.sqrt(priorities[0] / priorities[batch.action]), rtol=1e-5)

    replay.add(np.zeros((1, 1), np.float32), *np.zeros((4, 1), bool))
    assert replay.priorities.weights[3, 0] == priorities.max()  # Exactly, and not cut to 2.
    with pytest.raises(dx.DialacError, match="not finite"):
        replay.reprioritize(batch, np.full(20_000, np.nan))
    assert np.isfinite(replay.priorities.row_sums).all()
