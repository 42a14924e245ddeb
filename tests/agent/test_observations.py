"""Scales, layouts, bounds and number types."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.ndimage
from numpy.testing import assert_allclose, assert_array_equal

import dialac_jax as dx
from tests.support import KEY, always, cartpole_policy, fixture_states, linear, tiny_policy

WEIGHTS = np.random.default_rng(0).normal(size=(3, 4))
STATES = np.float32(np.random.default_rng(1).normal(size=(5, 4)))
PERTURBATIONS = {
    "pgd": dx.attacks.pgd(0.5),
    "minimal_l2": dx.attacks.minimal_l2(),
    "carlini_wagner": dx.attacks.carlini_wagner(),
    "noise": dx.shifts.noise(0.5),
}


def seeing(spec):
    return dx.Agent(lambda params, s: jnp.stack([s.mean(), 0]) / 100, obs=spec)


def test_floats_up_to_255_are_refused_where_they_show_and_nan_where_they_do_not():
    policy, states = tiny_policy(), fixture_states().astype(np.float32)
    for state in (states[0], jnp.asarray(states[0])):
        for entry in (
            dx.probe,
            functools.partial(dx.certified, epsilon=1 / 255),
            dx.Policy.__call__,
        ):
            with pytest.raises(dx.DialacError, match="float32 from 0 to 255"):
                entry(policy, state)
    p = jax.jit(jax.vmap(dx.probe, (None, 0)))(policy, states)
    assert np.isnan([p.advantage, p.grad_norm, p.loss]).all()
    assert np.isnan(jax.vmap(policy)(states)).all()
    certify = jax.vmap(dx.certified, (None, 0, None))
    assert certify(policy, states / 255, 1e-7).all()
    assert not certify(policy, states, 1e-7).any()
    assert np.isfinite(dx.probe(policy, jnp.asarray(states[0] / 255) + 0.01).grad_norm)


def test_an_agent_that_takes_0_to_255_keeps_those_units():
    agent, image = seeing(dx.ObsSpec((4, 4), "hw", 0, 255)), np.full((4, 4), 200, np.uint8)
    assert dx.probe(agent, image).q[0] == pytest.approx(2)
    assert_allclose(dx.attacks.fgsm(8)(KEY, agent, image).obs, 192)
    with pytest.raises(dx.DialacError, match="no default"):
        dx.attacks.fgsm()(KEY, agent, image)


@pytest.mark.parametrize(
    "shift", [dx.shifts.blur(1.0), dx.shifts.dct(30), dx.shifts.mask(np.eye(10) / 10)]
)
def test_shifts_follow_the_layout_and_are_refused_where_it_is_unknown(shift):
    image = np.random.default_rng(0).random((10, 10, 4), np.float32)
    last = shift(KEY, seeing(dx.ObsSpec((10, 10, 4), "hwc")), image).obs
    first = shift(KEY, seeing(dx.ObsSpec((4, 10, 10), "chw")), image.transpose(2, 0, 1)).obs
    assert_allclose(last, first.transpose(1, 2, 0), atol=1e-6)
    with pytest.raises(dx.DialacError, match=r"layout of \(10, 10, 4\) is unknown|does not fit"):
        shift(KEY, always(0, 2), image)


def test_a_blur_with_channels_last_matches_scipy():
    image = np.random.default_rng(0).random((10, 10, 4), np.float32)
    blurred = dx.shifts.blur(1.0)(KEY, seeing(dx.ObsSpec((10, 10, 4), "hwc")), image).obs
    assert_allclose(blurred, scipy.ndimage.gaussian_filter(image, (1, 1, 0)), atol=1e-6)


@pytest.mark.parametrize("factory", [dx.attacks.fgsm, dx.attacks.pgd, dx.attacks.nesterov])
def test_a_budget_holds_for_a_state_outside_the_bounds(factory):
    table, attack = jnp.full((4, 8), -3.0), factory(0.01)
    with pytest.raises(dx.DialacError, match="give their bounds"):
        attack(KEY, lambda s: s[0], table)
    assert np.isnan(jax.jit(lambda s: attack(KEY, lambda s: s[0], s).linf)(table))
    assert np.isfinite(dx.probe(lambda s: s[0], table).grad_norm)
    for spec in (dx.ObsSpec((4, 8), "vector"), dx.ObsSpec((4, 8), "vector", -1, 1)):
        assert attack(KEY, seeing(spec), table).linf <= 0.01 + 1e-6


@pytest.mark.parametrize(
    ("space", "layout", "is_pixels"),
    [
        (((4, 84, 84), 0, 255, np.uint8), "chw", True),
        (((96, 96, 3), 0, 255, np.uint8), "hwc", True),
        (((10, 10, 10), 0, 1, np.float32), None, True),
        (((10, 5), 0, 1, np.float32), "hw", True),
        (((5, 5), -np.inf, np.inf, np.float32), "vector", False),
        (((128,), 0, 255, np.uint8), "vector", False),
    ],
)
def test_a_space_gives_the_spec(space, layout, is_pixels):
    spec = dx.ObsSpec.of_space(*space)
    assert (spec.layout, spec.is_pixels) == (layout, is_pixels)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (((4, 4), "chw"), "3 axes"),
        (((4, 4, 4), "whc"), "Unknown layout"),
        (((4,), None, [0, 0]), "array of shape"),
        (((4,), None, 1, 0), "at most"),
    ],
)
def test_a_spec_that_makes_no_sense_is_refused(arguments, message):
    with pytest.raises(dx.DialacError, match=message):
        dx.ObsSpec(*arguments)


def test_a_dict_observation_is_refused():
    parts = {"image": STATES, "goal": STATES}
    for attempt in (
        lambda: dx.probe(lambda s: s["goal"], parts),
        lambda: dx.map_states(dx.probe, lambda s: s["goal"], parts),
        lambda: dx.attacks.run(dx.attacks.fgsm(0.1), KEY, cartpole_policy(), parts),
        lambda: dx.calibrate(lambda s: s["goal"], [parts] * 30),
    ):
        with pytest.raises(dx.DialacError, match="not a dict"):
            attempt()


def test_keys_of_any_kind_work_and_a_result_stays_its_states_own():
    noise, q_fn = PERTURBATIONS["noise"], linear(WEIGHTS)
    for key in (jax.random.key(0, impl="rbg"), jax.random.PRNGKey(0)):
        whole, single = (dx.attacks.run(noise, key, q_fn, STATES, batch_size=n).obs for n in (8, 1))
        assert_array_equal(whole, single)
        assert noise(key, q_fn, STATES[0]).linf == pytest.approx(0.5)
    usual = dx.rollout(cartpole_policy(), episodes=2, perturbation=noise)
    with jax.default_prng_impl("rbg"):
        assert_array_equal(
            dx.rollout(cartpole_policy(), episodes=2, perturbation=noise).actions, usual.actions
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", PERTURBATIONS)
def test_double_precision_gives_the_same_results(name):
    run = functools.partial(dx.attacks.run, PERTURBATIONS[name], KEY)
    q_fn, policy = linear(WEIGHTS), cartpole_policy()
    expected = [run(q_fn, STATES), run(policy, STATES)]
    with jax.enable_x64():
        found = [run(q_fn, np.float64(STATES)), run(policy, np.float64(STATES))]
    assert [out.obs.dtype for out in found] == [np.float64, np.float32]
    for new, old in zip(found, expected, strict=True):
        assert_allclose(new.l2, old.l2, rtol=0.05)


@pytest.mark.slow
def test_play_bounds_and_the_monitor_work_in_double_precision():
    policy = cartpole_policy()
    with jax.enable_x64():
        trace = dx.rollout(policy, episodes=9, perturbation=PERTURBATIONS["pgd"], keep_obs=True)
        monitor = dx.calibrate(policy, trace.obs, 0.2)
        assert dx.detect(monitor, policy, 1000 * trace.obs[0]).alarm
        assert dx.certified(policy, STATES[0], 1e-6)


@pytest.mark.parametrize("name", ["pgd", "minimal_l2"])
def test_bfloat16_weights_and_outputs_work(name):
    weights = jnp.asarray(WEIGHTS, jnp.bfloat16)
    halved = jax.tree.map(lambda x: x.astype(jnp.bfloat16), cartpole_policy())
    for q_fn in (lambda s: weights @ s.astype(jnp.bfloat16), halved):
        out = dx.attacks.run(PERTURBATIONS[name], KEY, q_fn, STATES)
        assert out.flipped.any()
        assert dx.map_states(dx.probe, q_fn, STATES).q.dtype == out.l2.dtype == np.float32
