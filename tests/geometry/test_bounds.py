import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dialac_jax as dx
from dialac_jax.geometry.bounds import METHODS, Affine, Layers
from dialac_jax.geometry.quantities import margin
from dialac_jax.training.settings import SMALL_NETWORK
from tests.support import KEY, TINY, TINY_MLP, tiny_policy

IMAGE = (2, 40, 40)
NETWORKS = {
    "small": (SMALL_NETWORK, IMAGE),
    "prior": (dataclasses.replace(SMALL_NETWORK, head="plain"), IMAGE),
    "nature": (dx.Architecture(), IMAGE),
    "uneven streams": (dataclasses.replace(TINY, stream=(8, 8), value_stream=()), IMAGE),
    "vector": (dataclasses.replace(TINY_MLP, stream=(8,), centred=True, gain=2.0), (5,)),
}
LINEAR = dx.Architecture(convolutions=(), stream=(), centred=True, gain=3.0)


def network(name, seed=0):
    return tiny_policy(None, 4, seed, *NETWORKS[name])


@jax.jit
def all_bounds(policy, obs, action, epsilon):
    return [
        (dx.q_bounds(policy, obs, epsilon, m), dx.worst_margin(policy, obs, action, epsilon, m))
        for m in METHODS
    ]


@jax.jit
def attacked(policy, obs, epsilon, starts):
    """Q at random corners of the ball, and where each Q-value and margin is pushed furthest."""
    action = jnp.argmax(policy(obs))
    aims = jnp.concatenate([jnp.eye(4), -jnp.eye(4), jnp.eye(4) - jnp.eye(4)[action, None]])

    def push(aim, point):
        def inside(x):
            return jnp.clip(jnp.clip(x, obs - epsilon, obs + epsilon), *policy.bounds)

        def step(x, _):
            q, pullback = jax.vjp(policy, x)
            return inside(x + epsilon / 2 * jnp.sign(pullback(aim)[0])), q

        return jax.lax.scan(step, inside(point), length=7)[1]

    return jax.vmap(push)(aims, obs[None] + epsilon * starts).reshape(-1, 4)


@pytest.mark.parametrize("name", NETWORKS)
@settings(max_examples=12)
@given(seed=st.integers(0, 1000), epsilon=st.sampled_from([0.0, 1e-5, 1e-4, 1 / 255, 0.1]))
def test_no_sampled_or_attacked_point_falls_outside(name, seed, epsilon):
    policy, rng = network(name, seed % 2), np.random.default_rng(seed)
    obs = np.float32(rng.uniform(-0.2, 1.2, policy.obs_shape).clip(0, 1))
    q = np.asarray(attacked(policy, obs, epsilon, rng.choice([-1.0, 1.0], (12, *obs.shape))))
    action, slack = int(np.argmax(policy(obs))), 2e-5 * float(np.abs(q).max()) + 1e-5
    lead = (np.delete(q, action, axis=1).max(1) - q[:, action]).max()
    for box, worst in all_bounds(policy, obs, action, epsilon):
        assert (box.low - slack <= q.min(0)).all()
        assert (q.max(0) <= box.high + slack).all()
        assert lead <= worst + slack
        if epsilon == 0:
            np.testing.assert_allclose([*box], [q[0], q[0]], atol=slack)
            assert worst == pytest.approx(lead, abs=slack)


@pytest.mark.parametrize("head", ["plain", "dueling"])
def test_they_are_exact_on_a_linear_network(head):
    policy = tiny_policy(None, 4, 0, dataclasses.replace(LINEAR, head=head), (3,))
    obs = np.float32([0.3, -2, 1])
    q = jax.vmap(policy)(obs + np.float32(list(itertools.product([-0.5, 0.5], repeat=3))))
    lead = jax.vmap(margin, (0, None))(q, jnp.array(1)).max()
    for box, worst in all_bounds(policy, obs, 1, 0.5):
        np.testing.assert_allclose([*box], [q.min(0), q.max(0)], atol=1e-5)
        assert worst == pytest.approx(float(lead), abs=1e-5)


def with_layers(*trunk):
    last = Affine(jnp.eye(2), jnp.zeros(2))

    def q_fn(obs):
        return functools.reduce(lambda x, layer: layer(x), (*trunk, last), obs)

    q_fn.layers = Layers(trunk, [last])
    return q_fn


def test_crown_sees_through_layers_that_cancel_and_intervals_do_not():
    mix = jnp.array([[1.0, 1.0], [1.0, -1.0]])
    q_fn, obs = with_layers(Affine(mix, jnp.zeros(2)), Affine(mix / 2, jnp.zeros(2))), jnp.zeros(2)
    assert [dx.q_bounds(q_fn, obs, 1.0, m).high.tolist() for m in METHODS] == [[2, 2], [1, 1]]


def test_a_certificate_ends_at_the_boundary_and_the_ball_at_the_limits():
    q_fn, states = with_layers(), np.float32([[1, 0]])
    assert [bool(dx.certified(q_fn, states[0], e)) for e in (0.49, 0.51)] == [True, False]
    q_fn.bounds = np.float32([0.9, 0]), np.float32([1, 1])
    assert dx.map_states(dx.certified, q_fn, states, np.float32([0.8])).all()
    assert not dx.attacks.run(dx.attacks.fgsm(0.8), KEY, q_fn, states).flipped.any()


def test_what_cannot_be_bounded_is_refused_by_name():
    categorical = tiny_policy(None, 2, 0, dataclasses.replace(TINY_MLP, support=(0.0, 1.0)), (2,))
    for q_fn, epsilon, named in (
        (categorical, 0.1, "softmax of the categorical head"),
        (with_layers(jnp.tanh), 0.1, "tanh"),
        (lambda s: s, 0.1, "`layers`"),
        (with_layers(), -0.1, "epsilon must be at least 0"),
    ):
        with pytest.raises(dx.DialacError, match=named):
            dx.certified(q_fn, np.zeros(2), epsilon)
