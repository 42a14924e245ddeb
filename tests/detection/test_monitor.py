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
from dialac_jax.detection.calibration import set_threshold
from dialac_jax.detection.monitor import follow, read_episode
from tests.support import KEY, always, linear, tiny_policy

STEPS, SHAPE = 64, (2, 24, 24)
POLICY = tiny_policy(None, 4, 0, dx.Architecture(((8, 4, 4), (8, 3, 1)), stream=(16,)), SHAPE)
VECTOR_Q = linear(np.random.default_rng(0).normal(size=(3, 4)))
BACKGROUND = np.kron(np.random.default_rng(0).integers(20, 120, (8, 8)), np.ones((3, 3))).astype(
    np.uint8
)


def game(seed, steps=STEPS):
    """A bright sprite that wanders over the middle of a still background."""
    frames = np.tile(BACKGROUND, (steps + 1, 1, 1))
    for frame, (y, x) in zip(
        frames, np.random.default_rng(seed).integers(4, 17, (steps + 1, 2)), strict=True
    ):
        frame[y : y + 3, x : x + 3] = 250
    return np.stack([frames[:-1], frames[1:]], axis=1)


def perturbed(perturbation, episode, onset=0):
    return np.concatenate(
        [episode[:onset] / 255, dx.attacks.run(perturbation, KEY, POLICY, episode).obs[onset:]],
        dtype=np.float32,
    )


def drifting(count, seed):
    return np.float32(
        scipy.signal.lfilter(
            [1], [1, -0.9], np.random.default_rng(seed).normal(size=(count, STEPS, 4)), axis=1
        )
    )


@pytest.fixture(scope="module")
def monitor():
    return dx.calibrate(POLICY, [game(seed) for seed in range(30)])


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
    for seed in range(25):
        order = np.random.default_rng(seed).permutation(len(readings))
        monitor = set_threshold(outline, [readings[i] for i in order[:28]])
        rates.append(np.mean([follow(monitor, readings[i])[0].alarm for i in order[28:68]]))
    assert 0.06 < np.mean(rates) < 0.14
    assert dx.detect(outline, VECTOR_Q, 5 * episodes[-1]).alarm


def test_too_few_episodes_get_the_number_needed():
    with pytest.raises(dx.DialacError, match="at least 103 clean episodes, not 30"):
        dx.calibrate(VECTOR_Q, drifting(30, 0), 0.01)


def test_past_its_length_it_cannot_tell(monitor):
    late = perturbed(SHIFTS["noise"], game(100, 2 * STEPS), onset=STEPS)
    assert dx.detect(monitor, POLICY, late)[:2] == ("could not tell", None)
    assert dx.detect(monitor, POLICY, late[:0]).status == "could not tell"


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

    def gated(s):  # Ties, dead units and no gradient at all, once s is far out.
        return VECTOR_Q(jnp.where(jnp.abs(s) < 50, s, 0))

    vector_monitor = dx.calibrate(gated, drifting(30, 0))
    tied = drifting(1, 1)[0] + 1000
    assert np.isfinite(follow(vector_monitor, read_episode(vector_monitor, gated, tied))[1]).all()
    assert dx.detect(vector_monitor, gated, tied).alarm
    assert dx.detect(dx.calibrate(VECTOR_Q, drifting(30, 0)), VECTOR_Q, tied * np.nan)[1:3] == (
        0,
        ("values that are not finite",),
    )
    with pytest.raises(dx.DialacError, match="never change"):
        dx.calibrate(always(0, 3), drifting(30, 0))


@pytest.mark.parametrize(
    "name", [name for name in detection.DETECTORS if name not in ("policy_signals", "second_order")]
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


def test_an_attacker_who_knows_the_monitor_leaves_watched_pixels_alone(monitor):
    evasive = perturbed(detection.evasive_pgd(monitor), game(100))
    assert np.abs(evasive - game(100) / 255).max() == pytest.approx(1 / 255, rel=1e-3)
    faint = [
        read_episode(monitor, POLICY, e)["faint change"].mean()
        for e in (game(100), evasive, perturbed(dx.attacks.pgd(), game(100)))
    ]
    assert faint[0] == faint[1] < faint[2]
