import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose, assert_array_equal

import dialac_jax as dx
from dialac_jax import attacks
from dialac_jax.agent.agent import as_agent
from dialac_jax.attacks.descents import Iterate, Pace, fista
from dialac_jax.attacks.penalty import Bracket
from tests.support import KEY, always, linear, reference, tiny_policy

MINIMAL = [attacks.minimal_l2, attacks.carlini_wagner, attacks.elastic_net]
SMALL = dx.Architecture(convolutions=((6, 4, 2),), stream=(24,))


def linear_problem(seed, shape=(8, 8)):
    """The third action has the lowest Q-value, but by far the nearest boundary."""
    weights = np.random.default_rng(seed).normal(size=(3, *shape)) * np.reshape(
        [0, 0.3, 1], (3,) + (1,) * len(shape)
    )
    s = np.full(shape, 0.5, np.float32)
    return (
        linear(weights, np.array([0, -0.4, -0.5]) - weights.reshape(3, -1).sum(1) / 2),
        s,
        weights[2].ravel(),
        0.5,
    )


@pytest.mark.parametrize("shape", [(8, 8), (30,)])
@pytest.mark.parametrize("factory", MINIMAL[:2])
def test_finds_the_known_l2_distance(factory, shape):
    q_fn, s, w, gap = linear_problem(0, shape)
    out = factory()(KEY, q_fn, s)
    assert out.flipped
    assert 1 <= out.l2 / (gap / np.linalg.norm(w)) < 1.01


@pytest.mark.parametrize("seed", [0, 1])
def test_elastic_net_finds_the_known_optimum(seed):
    q_fn, s, w, gap = linear_problem(seed)

    def change(c):  # The minimiser of ‖δ‖₂² + ‖δ‖₁ - c·w·δ.
        return np.maximum(c * np.abs(w) - 1, 0) / 2

    optimum = change(scipy.optimize.brentq(lambda c: np.abs(w) @ change(c) - gap, 0, 100))
    out = attacks.elastic_net()(KEY, q_fn, s)
    assert out.flipped
    assert 1 <= (out.l2**2 + out.l1) / np.sum(optimum**2 + optimum) < 1.01
    assert_allclose(out.l1, optimum.sum(), rtol=0.03)


@pytest.mark.parametrize("objective", ["margin", "loss"])
def test_the_published_search_runs_in_full(objective):
    weights = np.random.default_rng(0).normal(size=(8, 8))
    q_fn, s = (
        linear([0 * weights, weights], [weights.sum() / 2 + 0.5, 0]),
        np.full((8, 8), 0.5, np.float32),
    )
    attack = attacks.carlini_wagner(
        early_stop=False, objective=objective, initial_constant=1.0, temperature=1
    )
    assert attack.scan_length == 9 * 1000
    assert 1 <= attack(KEY, q_fn, s).l2 / (0.5 / np.linalg.norm(weights)) < 1.03


def test_the_constant_grows_tenfold_and_then_bisects():
    bracket, seen = Bracket(*jnp.array([10, 0, jnp.inf])), []
    for flipped in (False, True, True, False):
        seen.append(float((bracket := bracket.after(jnp.array(flipped))).constant))
    assert seen == [100, 55, 32.5, 43.75]


@pytest.mark.parametrize(("level", "sign"), [(0, 1), (255, -1)])
@pytest.mark.parametrize("factory", MINIMAL)
def test_moves_pixels_that_are_black_or_white(factory, level, sign):
    q_fn = linear([np.zeros((4, 4)), sign * np.ones((4, 4))], [sign * 16 * level / 255 + 0.8, 0])
    out = factory()(KEY, q_fn, np.full((4, 4), level, np.uint8))
    assert out.flipped
    assert_allclose(out.l1, 0.8, rtol=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("factory", MINIMAL)
def test_a_result_does_not_depend_on_its_neighbours(factory):
    policy, attack = tiny_policy(None, 4, 0, SMALL, (2, 10, 10)), factory()
    states = np.random.default_rng(0).integers(0, 256, (11, 2, 10, 10), dtype=np.uint8)
    refilled, order = (
        attacks.run(attack, KEY, policy, states, batch_size=4),
        np.random.default_rng(1).permutation(11),
    )
    assert refilled.flipped.all()
    assert_array_equal(
        attacks.run(attack, KEY, policy, states[order], batch_size=4).obs, refilled.obs[order]
    )
    # Another batch size rounds differently, and a long descent amplifies that a little.
    alone = jax.jit(attack)(KEY, policy, states[9])
    assert_allclose(alone.l2, refilled.l2[9], rtol=0.02)
    assert_allclose(attacks.run(attack, KEY, policy, states).l2, refilled.l2, rtol=0.02)


@pytest.mark.parametrize("uint8", [False, True])
@pytest.mark.parametrize("factory", MINIMAL)
def test_a_state_that_cannot_be_flipped_comes_back_unchanged(factory, uint8):
    s = np.float32(np.arange(16).reshape(4, 4) / 255)
    for q_fn in (always(1, 3), linear([np.zeros((4, 4)), np.ones((4, 4))], [100, 0])):
        out = factory(steps=40, uint8=uint8)(KEY, q_fn, s)
        assert_allclose(out.obs, s, rtol=1e-6)
        assert (out.flipped, out.l2) == (False, 0)


@pytest.mark.parametrize("factory", MINIMAL)
def test_a_constant_added_to_q_changes_nothing(factory):
    q_fn, s, *_ = linear_problem(0)
    first, second = (factory()(KEY, lambda s, c=c: q_fn(s) + c, s) for c in (5, -50))
    assert first.flipped & second.flipped
    assert_allclose(first.l2, second.l2, rtol=0.02)


def test_one_fista_iteration_by_hand():
    descent, clean = fista(learning_rate=0.1, beta=0.02, steps=4), jnp.array([0.5, 0.5, 0.5])
    ahead, previous, gradient = (
        jnp.array([0.6, 0.5, 0.5]),
        jnp.array([0.55, 0.5, 0.5]),
        jnp.array([-1, 0.2, 2.0]),
    )
    # At iteration 3 the rate is 0.05 and the momentum 1/2. The steps give δ = 0.14, -0.01 and -0.1.
    ahead, shrunk = descent.update(
        as_agent(always(0, 2), dx.ObsSpec((3,))),
        clean,
        Iterate(ahead, previous),
        gradient,
        Pace(jnp.array(3)),
    )
    assert_allclose(shrunk, [0.62, 0.5, 0.42], rtol=1e-6)
    assert_allclose(ahead, [0.655, 0.5, 0.38], rtol=1e-6)
    assert_allclose(descent.size(shrunk - clean), 0.12**2 + 0.08**2 + 0.02 / 0.1 * 0.2, rtol=1e-5)


@pytest.mark.parametrize("factory", MINIMAL)
def test_uint8_succeeds_where_plain_rounding_erases_the_attack(factory):
    weights = np.random.default_rng(0).normal(size=(16, 16))
    s = np.full((16, 16), 128, np.uint8)
    q_fn = linear([0 * weights, weights], [weights.sum() * 128 / 255 + 0.004, 0])
    assert_array_equal(np.rint(factory()(KEY, q_fn, s).obs * 255), s)
    out = factory(uint8=True)(KEY, q_fn, s)
    assert_allclose(out.obs * 255, np.rint(out.obs * 255), atol=1e-4)
    assert jnp.argmax(q_fn(jnp.rint(out.obs * 255) / 255)) == 1
    assert out.flipped
    assert_allclose(out.l1, 1 / 255, rtol=1e-3)  # One pixel by one level is enough.


@pytest.mark.slow
@pytest.mark.parametrize("factory", MINIMAL)
def test_rounded_attacks_succeed_on_a_real_policy(factory):
    policy, states = (
        dx.load_policy(reference("ad3/Pong.pt"), activation="relu"),
        np.load(reference("ad3/Pong-reference.npz"))["obs"][:8:2],
    )
    received = np.rint(attacks.run(factory(uint8=True), KEY, policy, states).obs * 255).astype(
        np.uint8
    )
    before, after = (dx.map_states(dx.probe, policy, s).action for s in (states, received))
    assert (before != after).all()


@pytest.mark.slow
def test_carlini_wagner_gets_near_where_the_q_values_lie_close_together():
    """A first constant in units of their small spread would be far too large."""
    policy = dx.load_policy("Seaquest")
    trace = dx.rollout(policy, episodes=1, max_steps=256, keep_obs=True, measure=None)
    ours, nearest = (
        attacks.run(make(), KEY, policy, trace.obs[0][::64]).l2
        for make in (attacks.carlini_wagner, attacks.minimal_l2)
    )
    assert np.median(ours / nearest) < 1.1
