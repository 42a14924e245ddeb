import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dialac_jax as dx
from tests.detection.toys import POLICY, game, perturbed, toy_monitor
from tests.support import compilations


def balance(s):
    return jnp.array([-1, 1]) * (s[2] + s[3])


def cartpole():
    return gymnasium.make("CartPole-v1", max_episode_steps=80)


def test_it_gives_the_policys_actions_and_the_verdict_of_detect():
    monitor, episode = toy_monitor(), perturbed(dx.shifts.blur(uint8=True), game(100), 30)
    watcher = dx.Watcher(monitor, POLICY)
    actions, verdicts = zip(*map(watcher.step, episode), strict=True)
    assert list(actions) == jax.vmap(POLICY)(episode).argmax(1).tolist()
    assert set(verdicts[:30]) == {dx.Verdict("clean")}
    assert set(verdicts[30:]) == {dx.detect(monitor, POLICY, episode)}
    with compilations() as compiled:
        watcher.reset()
        arrays = len(jax.live_arrays())
        assert not any(watcher.step(obs, 0.0).verdict.alarm for obs in episode[:30])
        assert len(jax.live_arrays()) <= arrays + 1
    assert not compiled
    with pytest.raises(dx.DialacError, match="another policy"):
        dx.Watcher(monitor, jax.tree.map(lambda p: p * 1.01, POLICY))


def test_the_wrapper_reports_a_late_feed_in_info():
    monitor = dx.calibrate(balance, dx.rollout(balance, cartpole, episodes=30, keep_obs=True))

    def last_verdict(env):
        env, is_over = dx.Monitored(env, monitor, balance), False
        obs, info = env.reset(seed=1)
        while not is_over:
            assert info["action"] == np.argmax(balance(obs))
            obs, _, terminated, truncated, info = env.step(info["action"])
            is_over = terminated or truncated
        return info["verdict"]

    assert last_verdict(cartpole()).status == "clean"
    assert "dynamics" in last_verdict(gymnasium.wrappers.DelayObservation(cartpole(), 2)).signals
