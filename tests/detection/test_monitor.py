from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.signal
import scipy.special
from jax import lax

import dialac_jax as dx
from dialac_jax import detection
from dialac_jax.detection.baselines import second_order
from dialac_jax.detection.calibration import Summary, set_threshold, summarise
from dialac_jax.detection.monitor import follow, read_episode
from tests.detection.toys import (
    POLICY,
    SHAPE,
    STEPS,
    VECTOR_Q,
    drifting,
    game,
    perturbed,
    toy_monitor,
)
from tests.support import always, compilations


@pytest.fixture(scope="module")
def monitor():
    return toy_monitor()


SHIFTS = {
    "blur": dx.shifts.blur(uint8=True),
    "noise": dx.shifts.noise(uint8=True),
    "brighter": dx.shifts.brightness_contrast(uint8=True),
}


@pytest.mark.parametrize("perturbation", [*SHIFTS.values(), dx.attacks.fgsm(uint8=True)])
def test_it_alarms_soon_after_the_onset_and_says_why(monitor, perturbation):
    assert dx.detect(monitor, POLICY, game(100)).status == "clean"
    verdict = dx.detect(monitor, POLICY, perturbed(perturbation, game(100), onset=30))
    assert verdict.alarm
    assert 30 <= verdict.step < 38
    assert {"faint change", "unfamiliar"} & set(verdict.signals)


def test_the_pure_pair_under_scan_and_vmap_agrees_with_detect(monitor):
    episodes = np.stack([perturbed(SHIFTS["blur"], game(100), onset) for onset in (10, 40, STEPS)])

    def watch(monitor, policy, episode):
        state = detection.init(monitor, policy)
        return lax.scan(
            lambda state, obs: detection.update(monitor, policy, state, obs), state, episode
        )[0].alarm_step

    steps = jax.jit(jax.vmap(watch, (None, None, 0)))(monitor, POLICY, episodes)
    assert (
        steps.tolist()
        == [dx.detect(monitor, POLICY, episode).step or -1 for episode in episodes]
        == [10, 40, -1]
    )


def test_the_false_alarm_rate_holds_on_dependent_steps():
    episodes = drifting(300, 0)
    outline = dx.calibrate(VECTOR_Q, episodes[:30], 0.1)
    readings, rates = [read_episode(outline, VECTOR_Q, episode) for episode in episodes[30:]], []
    summaries = [summarise(outline, [steps]) for steps in readings]
    for seed in range(25):
        order = np.random.default_rng(seed).permutation(len(readings))
        monitor = set_threshold(outline, [summaries[i] for i in order[:39]])
        rates.append(np.mean([follow(monitor, readings[i])[0].alarm for i in order[39:79]]))
    assert 0.04 < np.mean(rates) < 0.125
    assert dx.detect(outline, VECTOR_Q, 5 * episodes[-1]).alarm


def test_too_few_episodes_get_the_number_needed():
    with pytest.raises(dx.DialacError, match="at least 103 clean episodes, not 30"):
        dx.calibrate(VECTOR_Q, drifting(30, 0), 0.01)


@pytest.mark.parametrize("fault", ["static", "nan", "blur"])
def test_it_never_stops_watching(monitor, fault):
    clean, onset = np.float32(game(100, 10 * STEPS) / 255), 9 * STEPS
    late = {
        "static": np.random.default_rng(0).integers(256, size=clean.shape) / 255,
        "nan": clean * np.nan,
        "blur": perturbed(SHIFTS["blur"], game(100, 10 * STEPS)),
    }
    assert monitor.steps == STEPS
    assert dx.detect(monitor, POLICY, clean).status == "clean"
    suspect = jnp.concatenate([clean[:onset], late[fault][onset:]])
    assert onset <= dx.detect(monitor, POLICY, suspect).step < onset + 16


def test_an_empty_episode_is_not_called_clean(monitor):
    assert dx.detect(monitor, POLICY, game(0)[:0]).status == "could not tell"


def test_one_long_episode_among_short_ones_keeps_the_rate():
    long = [np.concatenate(part) for part in np.split(drifting(400, 1), 40)]
    short = list(drifting(33, 0))
    monitor = dx.calibrate(VECTOR_Q, [*short, long[0]])
    assert monitor.steps == STEPS
    assert sum(dx.detect(monitor, VECTOR_Q, episode).alarm for episode in long[1:]) <= 5


def test_padded_episodes_are_refused_and_copies_count_once():
    episodes = drifting(30, 0)
    padded = np.pad(episodes, ((0, 0), (0, 9), (0, 0)))
    with pytest.raises(dx.DialacError, match="ends in 9 steps of zeros"):
        dx.calibrate(VECTOR_Q, padded)
    with pytest.raises(dx.DialacError, match=r"not 15\. 15 more are copies"):
        dx.calibrate(VECTOR_Q, [*episodes[:15], *episodes[:15, :40]])
    once, twice = (dx.calibrate(VECTOR_Q, x) for x in (episodes, [*episodes, *episodes]))
    assert (once.threshold, once.spread) == (twice.threshold, twice.spread)


def test_a_signal_with_a_long_tail_leaves_the_others_keen():
    outline = dx.calibrate(VECTOR_Q, drifting(30, 0))
    rises = np.random.default_rng(0).uniform(1, 2, (40, 2))
    rises[:4, 0] = 300, 400, 500, 600
    summaries = [Summary(STEPS, {"a": 0, "b": 0}, {"a": a, "b": b}) for a, b in rises]
    monitor = set_threshold(outline, summaries)
    assert monitor.threshold * monitor.spread["b"] == pytest.approx(2, abs=0.1)


def test_two_games_that_are_off_the_scale_blind_no_other_signal():
    outline = dx.calibrate(VECTOR_Q, drifting(30, 0))
    rises = np.random.default_rng(0).uniform(1, 2, (40, 3))
    rises[0, 0], rises[1, 1] = 600, 80
    summaries = [
        Summary(STEPS, dict.fromkeys("abc", 0), dict(zip("abc", x, strict=True))) for x in rises
    ]
    monitor = set_threshold(outline, summaries)
    limits = [monitor.threshold * monitor.spread[name] for name in "abc"]
    assert limits == pytest.approx([1200, 160, 4], rel=0.05)


def test_update_refuses_other_weights_and_compiles_once(monitor):
    state, (first, second, *_) = detection.init(monitor, POLICY), game(100)
    state, _ = detection.update(monitor, POLICY, state, first)
    with compilations() as compiled, mock.patch("dialac_jax.detection.monitor.fingerprint", None):
        detection.update(monitor, POLICY, state, second)
    assert not compiled
    with pytest.raises(dx.DialacError, match="another policy"):
        detection.update(monitor, jax.tree.map(lambda p: p * 1.01, POLICY), state, second)


def test_a_saved_monitor_works_and_refuses_another_policy(monitor, tmp_path):
    dx.save_monitor(monitor, tmp_path / "monitor")
    loaded, suspect = (
        dx.load_monitor(tmp_path / "monitor"),
        perturbed(SHIFTS["blur"], game(100), 20),
    )
    assert dx.detect(loaded, POLICY, suspect) == dx.detect(monitor, POLICY, suspect)
    sticky = POLICY.replace(preprocessing=type(POLICY.preprocessing)(sticky_probability=0.25))
    for other in (jax.tree.map(lambda p: p * 1.01, POLICY), sticky, POLICY.__call__):
        with pytest.raises(dx.DialacError, match="another policy"):
            dx.detect(loaded, other, suspect)


def test_degenerate_states_are_neither_nan_nor_a_silent_pass(monitor):
    stills = [dx.detect(monitor, POLICY, np.repeat(s[None], STEPS, axis=0)) for s in game(100)[:8]]
    assert all(verdict.alarm for verdict in stills)
    assert any(verdict.signals == ("frozen",) for verdict in stills)
    assert dx.detect(monitor, POLICY, np.zeros_like(game(0))).alarm

    def gated(s):  # Ties, dead units and no gradient at all, once s is far out.
        return VECTOR_Q(jnp.where(jnp.abs(s) < 50, s, 0))

    vector_monitor = dx.calibrate(gated, drifting(30, 0))
    tied = drifting(1, 1)[0] + 1000
    assert np.isfinite(
        follow(vector_monitor, read_episode(vector_monitor, gated, tied))[1].scores
    ).all()
    assert dx.detect(vector_monitor, gated, tied).alarm
    assert dx.detect(dx.calibrate(VECTOR_Q, drifting(30, 0)), VECTOR_Q, tied * np.nan)[1:3] == (
        0,
        ("values that are not finite",),
    )
    with pytest.raises(dx.DialacError, match="never change"):
        dx.calibrate(always(0, 3), drifting(30, 0))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [name for name in detection.DETECTORS if name not in ("all_signals", "second_order", "ad3")],
)
def test_each_baseline_notices_a_gross_change(name):
    monitor = dx.calibrate(POLICY, [game(seed, 96) for seed in range(80)], 0.2, detector=name)
    static = np.random.default_rng(0).integers(0, 256, (96, *SHAPE), dtype=np.uint8)
    assert dx.detect(monitor, POLICY, static).alarm
    alarms = [dx.detect(monitor, POLICY, game(seed, 96)).alarm for seed in range(100, 250)]
    # The threshold and the count are both samples. Together they have a deviation of 0.06.
    assert np.mean(alarms) == pytest.approx(0.2, abs=0.14)


def test_the_second_order_test_measures_curvature():
    def softplus(x):
        return np.logaddexp(0, x)

    # J = softplus(400 s - 1), and η = 1e-4 / ‖∇J‖ along s.
    slope = 400 * scipy.special.expit(-1)
    expected = softplus(400 * 1e-4 / slope - 1) - softplus(-1) - 1e-4
    with jax.enable_x64():
        found = second_order(lambda s: jnp.stack([1.0, 400 * s[0]]), jnp.zeros(1))
    assert found == pytest.approx(expected, rel=1e-4)


def test_it_names_the_kinds_that_it_was_shown_and_no_others(monitor):
    kinds = detection.learn_kinds(
        monitor,
        POLICY,
        {name: [perturbed(shift, game(s)) for s in (50, 51)] for name, shift in SHIFTS.items()},
    )
    for name, shift in (SHIFTS | {"unknown": dx.shifts.noise(0.1)}).items():
        assert detection.name_kind(kinds, monitor, POLICY, perturbed(shift, game(100))) == name


def test_ad3_measures_the_divergence_of_action_pairs():
    monitor = dx.calibrate(VECTOR_Q, drifting(30, 0), detector="ad3")
    stuck = np.repeat(drifting(1, 1)[0, :1], 2000, axis=0)
    action = int(np.argmax(VECTOR_Q(stuck[0])))
    state, followed = follow(monitor, read_episode(monitor, VECTOR_Q, stuck))
    expected = -np.log(monitor.reference["pairs"][action, action])
    assert followed.signals["action pairs"][-1] == pytest.approx(expected, rel=1e-3)
    assert state.alarm


@pytest.mark.slow
@pytest.mark.parametrize("detector", ["all_signals", "policy_signals"])
def test_an_attacker_who_knows_the_monitor_leaves_watched_pixels_alone(detector):
    def dappled(seed):
        levels = np.random.default_rng(seed).integers(3, size=(STEPS, 2, 8, 8), dtype=np.uint8)
        episode = game(seed)
        episode[..., 8:16, 8:16] += levels
        return episode

    monitor = dx.calibrate(POLICY, list(map(dappled, range(9))), 0.2, detector=detector)
    clean = dappled(0)
    evasive = perturbed(detection.evasive_pgd(monitor), clean)
    assert np.abs(evasive - clean / 255).max() == pytest.approx(1 / 255, rel=1e-3)
    faint = [
        read_episode(monitor, POLICY, e).readings["faint change"].mean()
        for e in (clean, evasive, perturbed(dx.attacks.pgd(), clean))
    ]
    assert faint[1] <= faint[0] < faint[2]
