import numpy as np
import pytest

import dialac_jax as dx
from dialac_jax.analysis.detection import alarm_steps
from dialac_jax.detection import DETECTORS, Detector, running_means
from dialac_jax.detection.feeds import FEED_FAULTS, FeedFault
from dialac_jax.detection.informed import Informed
from dialac_jax.detection.monitor import OURS
from dialac_jax.detection.protocol import DiagnoseSettings, Protocol
from dialac_jax.envs.resolve import pair_up
from dialac_jax.stages.conditions import condition
from tests.support import cartpole_policy, quick_config

FEW = range(3)


@pytest.fixture(scope="module")
def protocol():
    settings = DiagnoseSettings(calibration_episodes=16, false_alarm_rate=0.1, max_steps=240)
    return Protocol(
        *pair_up(dx.load_policy("Seaquest"), None), settings, 7, {OURS: DETECTORS[OURS]}
    )


@pytest.fixture(scope="module")
def quiet(protocol):
    """Which games raise no false alarm. So short a calibration can be far off its rate."""
    is_quiet = alarm_steps(protocol.scored(protocol.clean(FEW)), OURS) < 0
    assert is_quiet.sum() >= 2
    return is_quiet


@pytest.mark.slow
def test_play_is_sticky_and_a_trial_starts_from_the_state_of_its_game(protocol):
    assert protocol.env.preprocessing.sticky_probability == 0.25
    for trunk, branch in zip(protocol.clean(FEW), protocol.perturbed(None, FEW, 8), strict=True):
        before, after = (game.steps[OURS].readings["checksum"] for game in (trunk, branch))
        assert len(after) == branch.onset + 8
        assert before[branch.onset] == after[branch.onset] != before[branch.onset - 1]


@pytest.mark.slow
@pytest.mark.parametrize("fault", FEED_FAULTS)
def test_each_fault_of_a_feed_is_caught(protocol, quiet, fault):
    # A delay shows only at the next reward.
    scored = protocol.scored(protocol.with_faulty_feed(FEED_FAULTS[fault], FEW, 64))
    assert np.all((alarm_steps(scored, OURS) >= scored.onsets)[quiet])


@pytest.mark.slow
def test_the_informed_attacker_changes_pixels_and_stays_under_the_threshold(protocol, quiet):
    monitor, faint = protocol.monitors[OURS], []
    for aware_of in (monitor, monitor.replace(threshold=np.float32(1e9))):
        games = protocol.under_attack(Informed(), aware_of, FEW, 24)
        faint.append(np.mean([g.steps[OURS].readings["faint change"][-20:] for g in games]))
        is_unseen = alarm_steps(protocol.scored(games), OURS) < 0
        assert np.all(is_unseen[quiet] == (aware_of is monitor))
    assert 0 < faint[0] < faint[1] / 100


def test_the_informed_attacker_keeps_to_its_budget_on_a_vector():
    settings = DiagnoseSettings(calibration_episodes=9, false_alarm_rate=0.2)
    protocol = Protocol(*pair_up(cartpole_policy(), None), settings, 0, {OURS: DETECTORS[OURS]})
    unseen = protocol.monitors[OURS].replace(threshold=np.float32(1e9))
    (attacked,) = protocol.under_attack(Informed(epsilon=0.01), unseen, range(1), 2)
    (spared,) = protocol.perturbed(None, range(1), 2)
    change = attacked.steps[OURS].readings["vector"] - spared.steps[OURS].readings["vector"]
    assert np.abs(change[-1]).max() == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize(
    ("fault", "shown"),
    [(FeedFault("delay", 2), [9, 9, 10, 11, 12]), (FeedFault("loop", 3), [7, 8, 9, 7, 8])],
)
def test_a_fault_shows_real_frames_at_the_wrong_time(fault, shown):
    stacks = np.array([[t - 1, t] for t in range(15)])[None]
    relay = fault.relay(True, [0], stacks[:, :10])
    seen = [relay.pass_on(np.array([0]), stacks[:, t], None, None)[0] for t in range(10, 15)]
    assert np.array_equal(seen, np.transpose([[9, *shown[:-1]], shown]))


@pytest.mark.slow
def test_a_detector_of_ones_own_runs_from_a_config_and_from_the_table(tmp_path, monkeypatch):
    speed = Detector(
        fit=lambda agent, states: {},
        read=lambda reference, agent, obs: {"speed": abs(obs[1])},
        fold=running_means,
    )
    config = quick_config()
    config.diagnose.monitor, config.detectors.mine = True, speed
    config.monitor_conditions = {"noise": condition("noise", size=1000.0)}
    for name in set(DETECTORS) - {OURS}:
        monkeypatch.delitem(DETECTORS, name)
    monkeypatch.setitem(DETECTORS, "listed", speed)
    table = dx.evaluate(cartpole_policy(), config=config, workdir=tmp_path).tables["detectors"]
    assert list(table.detector) == [OURS, "listed", "mine"]
    assert table.caught.min() >= 0.5

    trace = dx.rollout(cartpole_policy(), episodes=9, keep_obs=True)
    dx.save_monitor(dx.calibrate(cartpole_policy(), trace, 0.2, detector=speed), tmp_path / "own")
    with pytest.raises(dx.DialacError, match="your own detector"):
        dx.load_monitor(tmp_path / "own")
    loaded = dx.load_monitor(tmp_path / "own", speed)
    assert dx.detect(loaded, cartpole_policy(), trace.obs[0] + 99).signals == ("speed",)
