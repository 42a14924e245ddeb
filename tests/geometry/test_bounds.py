import dataclasses
import functools
import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import dialac_jax as dx
from dialac_jax.agent.agent import as_agent
from dialac_jax.geometry.bounds import METHODS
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
ACTIVATIONS = [
    jax.nn.relu,
    jax.nn.relu6,
    jax.nn.leaky_relu,
    lambda x: jnp.where(x >= 0, x, -0.5 * x),  # A PReLU can learn a negative slope.
    jax.nn.elu,
    jax.nn.selu,
    jax.nn.celu,
    jax.nn.softplus,
    jax.nn.sigmoid,
    jax.nn.hard_tanh,
    jnp.tanh,
    lambda x: jnp.clip(x, -0.3, 0.8),
    lambda x: jnp.round(2 * x) / 2,
]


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
    check_sound(policy, obs, epsilon, rng)


def check_sound(policy, obs, epsilon, rng):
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


def random_network(rng):
    """Two or three blocks of the covered layers, on an image of (6, 6, 2), and a random head."""

    def weights(*shape):
        return np.float32(rng.normal(size=shape) / np.sqrt(np.prod(shape[:-1])))

    def convolution():
        kernel, bias, dilation = weights(3, 2, 2, 2), weights(1, 1, 2), int(rng.integers(1, 3))
        layout = ("NHWC", "HWIO", "NHWC")
        options = {"rhs_dilation": (dilation, 1), "dimension_numbers": layout}
        return lambda x: (
            lax.conv_general_dilated(x[None], kernel, (1, 1), "SAME", **options)[0] + bias
        )

    def block():
        affine, activation = convolution(), ACTIVATIONS[rng.integers(len(ACTIVATIONS))]
        scale, mix = weights(1, 1, 2), weights(4, 2)
        shapes = [
            lambda x: activation(affine(x)),
            lambda x: x + activation(affine(x)),
            lambda x: nn.max_pool(activation(affine(x)), (2, 2), padding="SAME"),
            lambda x: nn.avg_pool(activation(affine(x) / scale), (2, 2), padding="SAME"),
            lambda x: jnp.concatenate([x[::-1], -activation(affine(x))], axis=-1) @ mix,
            lambda x: jnp.maximum(activation(affine(x)), x.transpose(1, 0, 2) * scale),
        ]
        return shapes[rng.integers(len(shapes))]

    blocks = [block() for _ in range(rng.integers(2, 4))]
    advantage, value, is_dueling = weights(72, 4), weights(2, 1), rng.random() < 0.5

    def q_fn(obs):
        x = functools.reduce(lambda x, layer: layer(x), blocks, obs)
        q = x.ravel() @ advantage
        return q - q.mean() + x.mean((0, 1)) @ value if is_dueling else q

    return as_agent(q_fn, dx.ObsSpec((6, 6, 2), "hwc"))


@pytest.mark.parametrize("seed", range(12))
def test_no_point_leaves_the_bounds_of_a_random_network_of_the_covered_layers(seed):
    rng = np.random.default_rng(seed)
    agent = random_network(rng)
    for epsilon in (0.0, 1e-3, 0.02, 0.3):
        check_sound(agent, np.float32(rng.uniform(-0.2, 1.2, (6, 6, 2)).clip(0, 1)), epsilon, rng)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_is_held_on_any_interval(activation):
    def q_fn(s):  # The second action is what a wrong slope or intercept would get wrong.
        return jnp.concatenate([activation(s), activation(s) - 0.4 * s])

    rng = np.random.default_rng(0)
    centres, radii = np.float32(rng.normal(0, 2, (300, 1))), np.float32(rng.exponential(1, 300))
    points = centres[:, None] + radii[:, None, None] * np.linspace(-1, 1, 201)[None, :, None]
    q = np.asarray(jax.vmap(jax.vmap(q_fn))(np.float32(points)))
    for method in METHODS:
        box = jax.vmap(functools.partial(dx.q_bounds, q_fn, method=method))(centres, radii)
        assert (box.low - 1e-4 <= q.min(1)).all()
        assert (q.max(1) <= box.high + 1e-4).all()
        if method == "interval":  # On the activation alone it wastes nothing.
            found = box.low[:, 0], box.high[:, 0]
            np.testing.assert_allclose(found, [q[..., 0].min(1), q[..., 0].max(1)], atol=0.03)


def test_crown_sees_through_layers_that_cancel_and_intervals_do_not():
    mix, obs = jnp.array([[1.0, 1.0], [1.0, -1.0]]), jnp.zeros(2)

    def q_fn(s):
        return jax.nn.relu(s @ mix + 5) @ (mix / 2) - jnp.array([5.0, 0])

    highs = [dx.q_bounds(q_fn, obs, 1.0, m).high for m in METHODS]
    np.testing.assert_allclose(highs, [[2, 2], [1, 1]], atol=1e-4)


def test_a_certificate_ends_at_the_boundary_and_the_ball_at_the_limits():
    def q_fn(s):
        return s

    states = np.float32([[1, 0]])
    assert [bool(dx.certified(q_fn, states[0], e)) for e in (0.49, 0.51)] == [True, False]
    assert not dx.certified(q_fn, states[0], jnp.array(-1.0))
    q_fn.bounds = np.float32([0.9, 0]), np.float32([1, 1])
    assert dx.map_states(dx.certified, q_fn, states, np.float32([0.8])).all()
    assert not dx.attacks.run(dx.attacks.fgsm(0.8), KEY, q_fn, states).flipped.any()


def test_a_masked_action_is_no_rival():
    def q_fn(s):
        return jnp.where(np.array([True, True, False]), s, -jnp.inf)

    assert [bool(dx.certified(q_fn, np.float32([1, 0, 9]), e)) for e in (0.4, 0.6)] == [True, False]


@pytest.mark.parametrize(
    "q_fn",
    [
        lambda s: jnp.where(s[2:] > 0, s[:2], -1e9),
        lambda s: 2 * jnp.where(s[2:] > 0, s[:2], -1e9),
        lambda s: jnp.where(s[2:] > 0, s[:2], jnp.finfo(s.dtype).min),
        lambda s: jnp.where(s[2:] > 0, s[:2], -jnp.inf),
        lambda s: s[:2] + (1 - s[2:]) * -1e9,
        lambda s: s[:2] - 1e9 * (1 - (s[2:] > 0).astype(s.dtype)) + jnp.array([0, 3.0]),
        lambda s: s.at[1].set(-1e9).at[0].add(s[2]),
        lambda s: jnp.clip(s[:2], 0, jnp.inf),
        lambda s: (s[:2] / 6).astype(jnp.int32),
    ],
)
def test_huge_masks_and_coarse_outputs_hide_nothing(q_fn):
    rng = np.random.default_rng(0)
    for state in np.float32([[5, 1, 0, 1], [5, 1, 1, 1], [1, 6.005, 1, 1], [5, 1, -1, 1]]):
        for epsilon in (0.0, 0.01):
            points = state + np.float32(epsilon * rng.choice([-1, 0, 1], (64, 4)))
            q = np.asarray(jax.vmap(q_fn)(points), np.float32)
            for method in METHODS:
                box = jax.device_get(dx.q_bounds(q_fn, state, epsilon, method))
                assert ((box.low - 1e-5 <= q) & (q <= box.high + 1e-5)).all()
            holds = (q.argmax(1) == jnp.argmax(q_fn(jnp.asarray(state)))).all()
            assert holds or not dx.certified(q_fn, state, epsilon)
    assert dx.certified(q_fn, np.float32([13, 1, 1, 1]), 0.0)


def logaddexp(x, y):
    return -x


LAYER_NORM = nn.LayerNorm()


@pytest.mark.parametrize(
    ("q_fn", "named"),
    [
        (
            tiny_policy(None, 2, 0, dataclasses.replace(TINY_MLP, support=(0.0, 1.0)), (2,)),
            "softmax of the categorical head",
        ),
        (dx.Agent(LAYER_NORM.apply, LAYER_NORM.init(KEY, np.zeros(2))), "LayerNorm"),
        (jax.nn.silu, "'mul' of two values .* in silu"),
        (jnp.sin, "'sin'"),
        (lambda s: 1 / s, "'div' by a value"),
        (lambda s: s[jnp.argsort(s)], "'sort'"),
        (lambda s: s.astype(jnp.uint8) + 200, "whole numbers"),
        (lambda s: 2 * s.astype(jnp.bfloat16), "bfloat16"),
        (dx.Agent(lambda params, s, key: s, stochastic=True), "stochastic"),
    ],
)
def test_what_cannot_be_bounded_is_refused_by_name(q_fn, named):
    with pytest.raises(dx.DialacError, match=named):
        dx.certified(q_fn, np.zeros(2), 0.1)


def test_a_function_is_not_trusted_for_its_name():
    falling = jax.custom_jvp(logaddexp)
    falling.defjvps(lambda t, *_: -t, None)
    box = dx.q_bounds(lambda s: falling(s, 0.0), np.zeros(2), 1.0)
    np.testing.assert_allclose(box, [[-1, -1], [1, 1]], atol=1e-5)


def test_a_negative_radius_and_an_unknown_action_are_refused():
    with pytest.raises(dx.DialacError, match="epsilon must be at least 0"):
        dx.certified(lambda s: s, np.zeros(2), -0.1)
    with pytest.raises(dx.DialacError, match="action must be from 0 to 1"):
        dx.worst_margin(lambda s: s, np.zeros(2), 2, 0.1)
