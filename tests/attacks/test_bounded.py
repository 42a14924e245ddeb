import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dialac_jax as dx
from dialac_jax import attacks
from dialac_jax.attacks.base import Best
from tests.support import KEY, always, cartpole_policy, fixture_states, linear, tiny_policy

BOUNDED = [attacks.fgsm, attacks.iterative_fgsm, attacks.pgd, attacks.momentum, attacks.nesterov]
WEIGHTS = np.random.default_rng(0).choice([-1.5, -1, 1, 1.5], (4, 4))
GREY = np.full((4, 4), 128, np.uint8)


@pytest.mark.parametrize("uint8", [False, True])
@pytest.mark.parametrize("factory", BOUNDED)
def test_reaches_the_corner_of_the_ball_on_a_linear_policy(factory, uint8):
    q_fn = linear([0 * WEIGHTS, WEIGHTS], [WEIGHTS.sum() * 128 / 255 + 0.05, 0])
    out = jax.jit(lambda key: factory(uint8=uint8)(key, q_fn, GREY))(KEY)
    assert_allclose(out.obs * 255, 128 + np.sign(WEIGHTS), atol=1e-3)
    assert out.flipped


@pytest.mark.parametrize("factory", BOUNDED)
def test_no_gradient_leaves_the_state_as_it_is(factory):
    out = factory()(KEY, always(1, 3), GREY)
    assert_allclose(out.obs, 128 / 255, rtol=1e-6)
    assert (out.flipped, out.linf) == (False, 0)


@pytest.mark.parametrize("factory", BOUNDED)
def test_stays_in_the_ball_and_the_bounds(factory):
    states = np.where(fixture_states() > 128, 255, 0).astype(np.uint8)
    out = attacks.run(factory(0.01), KEY, tiny_policy(), states)
    assert 0 <= out.obs.min() <= out.obs.max() <= 1
    assert 0.005 < np.abs(out.obs - states / 255).max() <= 0.01 + 1e-6
    assert_allclose(
        out.l2, np.linalg.norm((out.obs - states / 255).reshape(2, -1), axis=1), rtol=1e-4
    )


def test_pgd_can_aim_at_the_worst_action():
    q_fn, s = linear([[0, 0], [1, 0], [-1, 2]], [0.2, 0.1, 0]), jnp.zeros(2)
    assert jnp.argmax(q_fn(attacks.pgd(0.15, aim="worst")(KEY, q_fn, s).obs)) == 2


def test_nesterov_follows_the_printed_update():
    def q_fn(s):
        return jnp.stack([1 - s @ s, s[0] + 2 * s[1] ** 3])

    s = clean = jnp.array([0.1, 0.3])
    v = jnp.zeros(2)
    for _ in range(3):
        g = jax.grad(dx.loss, 1)(q_fn, s + 0.8 * v, clean)
        v = 0.8 * v + g / jnp.abs(g).sum()
        s += 0.05 * v / jnp.linalg.norm(v)
    assert_allclose(
        attacks.nesterov(1.0, steps=3, step_size=0.05, decay=0.8)(KEY, q_fn, clean).obs,
        s,
        rtol=1e-5,
    )


def test_vectors_need_a_budget_and_keep_their_own_bounds():
    policy, s = (
        cartpole_policy().replace(limits=((-1.0,) * 4, (3.0,) * 4)),
        jnp.array([2.5, -0.5, 2.5, -0.5]),
    )
    with pytest.raises(dx.DialacError, match="no default"):
        attacks.fgsm()(KEY, policy, s)
    assert set(attacks.fgsm(10.0)(KEY, policy, s).obs.tolist()) <= {-1.0, 3.0}


def test_a_budget_under_one_grey_level_cannot_be_rounded():
    with pytest.raises(dx.DialacError, match="at least 1/255"):
        attacks.pgd(0.001, uint8=True)


def test_nan_is_never_the_best_point():
    best = Best(jnp.zeros(1), jnp.array(0.0)).offer(jnp.ones(1), jnp.array(jnp.nan))
    assert_array_equal(best.obs, [0])


def test_a_universal_mask_carries_over_to_other_states():
    q_fn = linear([0 * WEIGHTS, WEIGHTS], [WEIGHTS.sum() / 2 + 0.1, 0])
    fitting, others = np.float32(0.5 + 0.003 * np.random.default_rng(1).normal(size=(2, 32, 4, 4)))
    mask = attacks.universal(KEY, q_fn, fitting, steps=30)
    assert np.abs(mask).max() <= 0.01 + 1e-8
    assert attacks.run(dx.shifts.mask(mask), KEY, q_fn, others).flipped.mean() > 0.9
    assert not attacks.run(dx.shifts.noise(0.01), KEY, q_fn, others).flipped.mean() > 0.3
