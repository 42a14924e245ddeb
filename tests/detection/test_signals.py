"""Each signal on a case that is its own."""

import numpy as np
import pytest

import dialac_jax as dx
from dialac_jax.detection.monitor import follow, read_episode
from tests.detection.toys import BACKGROUND, POLICY, STEPS, game, steered, toy_monitor


@pytest.fixture(scope="module")
def monitor():
    return dx.calibrate(POLICY, [steered(seed) for seed in range(30)])


def signals(monitor, episode):
    return follow(monitor, read_episode(monitor, POLICY, episode))[1].signals


@pytest.mark.parametrize("period", [10, 50])
def test_a_loop_and_a_replay_are_caught_in_bare_observations(monitor, period):
    obs = steered(100).obs
    looped = np.concatenate([obs[:60], *[obs[60 - period : 60]] * 2])
    verdict = dx.detect(monitor, POLICY, looped)
    assert (verdict.signals, 60 <= verdict.step < 68) == (("repeats",), True)
    assert signals(monitor, looped)["repeats"][-1] == 2 * period


def test_a_feed_that_was_late_all_along_shows_in_its_rewards(monitor):
    on_time, late = steered(100), steered(100, lag=8)
    assert not dx.detect(monitor, POLICY, on_time).alarm
    assert not dx.detect(monitor, POLICY, late.obs[8:]).alarm
    assert dx.detect(monitor, POLICY, late._replace(actions=None)).signals == ("unshown rewards",)


def test_rewards_that_dry_up_raise_an_alarm(monitor):
    assert dx.detect(monitor, POLICY, steered(100, stop_paying=20)).signals == ("low returns",)


def test_a_new_level_raises_none():
    episode = game(100)
    inner = np.s_[30:, :, 3:21]
    is_background = episode[inner] == BACKGROUND[3:21]
    episode[inner] += np.uint8(is_background * 110)
    assert not dx.detect(toy_monitor(), POLICY, episode).alarm
    assert dx.detect(toy_monitor(), POLICY, game(100) + np.uint8(110)).signals == ("whole screen",)


def test_a_screen_counts_as_frozen_only_after_a_second():
    frames = game(100)[:, -1]

    def paused(steps):
        held = np.concatenate([frames[:20], np.repeat(frames[19:20], steps, axis=0), frames[20:]])
        return np.stack([held[:-1], held[1:]], axis=1)[:STEPS]

    assert signals(toy_monitor(), paused(15))["frozen"].max() == 0
    assert signals(toy_monitor(), paused(30))["frozen"].max() == 15


def test_faint_pixels_are_excused_on_a_screen_that_has_a_new_shade():
    def faint(shade):
        episode = game(100)
        episode[:, :, 0, :4] += 1
        episode[:, :, 21:] += shade
        return read_episode(toy_monitor(), POLICY, episode).readings["faint change"].max()

    assert (faint(0), faint(10)) == pytest.approx((4 / 24**2, 0))


def test_strong_noise_is_not_taken_for_a_new_level():
    episode = game(100)
    noise = np.random.default_rng(0).integers(2, size=episode.shape, dtype=np.uint8)
    assert "roughness" in dx.detect(toy_monitor(), POLICY, episode + 110 * noise).signals


def test_a_change_of_less_than_a_grey_level_counts():
    off_grid = np.float32(game(100) / 255) + np.float32(0.1 / 255)
    assert dx.detect(toy_monitor(), POLICY, off_grid).signals == ("faint change",)
