"""Whatever a user passes is traced as it is now, and everything else follows from the trace."""

import functools
import subprocess
import sys

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import dialac_jax as dx
from dialac_jax.agent.agent import as_agent, fingerprint
from dialac_jax.agent.layers import kernel_constants
from tests.support import KEY, ROOT, compilations, fixture_states, linear, tiny_policy

BALANCING = np.float32([[0, 0], [0, 0], [0, 1], [0, 1]])
VECTORS = np.float32(np.random.default_rng(0).normal(size=(12, 24, 4)))
IMAGE = dx.ObsSpec((12, 12, 3), "hwc")
IMAGES = np.random.default_rng(0).integers(256, size=(4, *IMAGE.shape), dtype=np.uint8)


class Convolutional(nn.Module):
    @nn.compact
    def __call__(self, obs):
        x = nn.relu(nn.LayerNorm()(nn.Conv(5, (3, 3), strides=2)(8 * obs)))
        x = nn.max_pool(nn.relu(nn.Conv(6, (3, 3))(x)), (2, 2), (2, 2))
        x = nn.relu(nn.Dense(7)(x.ravel()))
        advantages = nn.Dense(3)(nn.relu(nn.Dense(8)(x)))
        return nn.Dense(1)(nn.relu(nn.Dense(9)(x))) + advantages - advantages.mean()


def convolutional(seed=0):
    params = Convolutional().init(jax.random.key(seed), jnp.zeros(IMAGE.shape))
    return dx.Agent(Convolutional().apply, params, IMAGE)


def digest(q_fn, spec=dx.ObsSpec((4,))):
    return fingerprint(q_fn, as_agent(q_fn, spec))


@pytest.mark.parametrize("in_place", [False, True])
def test_every_entry_sees_the_current_weights(in_place):
    box = {"w": -BALANCING}

    def q_fn(s):
        return s @ box["w"]

    def look():
        return (
            dx.rollout(q_fn, "CartPole", episodes=2, max_steps=200, measure=None).scores.mean(),
            dx.map_states(dx.probe, q_fn, VECTORS[0]).q,
            dx.attacks.run(dx.attacks.minimal_l2(), KEY, q_fn, VECTORS[0] * [0, 0, 1, 0]).l2,
        )

    assert look()[0] < 12
    monitor = dx.calibrate(q_fn, VECTORS, 0.2)
    if in_place:
        box["w"][:] = BALANCING * np.float32([[0], [0], [2], [1]])
    else:
        box["w"] = BALANCING * np.float32([[0], [0], [2], [1]])
    score, q, distances = look()
    assert score == 200
    assert_allclose(q, VECTORS[0] @ box["w"], rtol=1e-5)
    assert_allclose(distances, np.abs(VECTORS[0, :, 2]) * 2 / 5**0.5, rtol=0.02)
    with pytest.raises(dx.DialacError, match="Calibrate it again"):
        dx.detect(monitor, q_fn, VECTORS[0])


def test_a_users_measure_and_perturbation_see_their_current_closures_too():
    box = {"offset": np.zeros(4, np.float32)}

    def nudged(*arguments):
        return arguments[-1] + box["offset"]

    for offset in (0.0, 0.25):
        box["offset"] = np.full(4, offset, np.float32)
        trace = dx.rollout(linear(BALANCING.T), "CartPole", max_steps=1, perturbation=nudged)
        assert_allclose(trace.effect.linf, offset, atol=1e-6)
        found = dx.map_states(nudged, linear(BALANCING.T), VECTORS[0])
        assert_allclose(found, VECTORS[0] + offset)


def test_a_users_code_inside_our_attacks_and_shifts_is_current_too():
    box, q_fn = {}, linear(BALANCING.T)

    def aim(target, q):
        return box["sign"] * q[1]

    @functools.wraps(dx.probe)
    def borrowed_name(agent, obs):
        return box["sign"] * obs[2]

    attack = dx.attacks.fgsm(0.5, aim=dx.attacks.Aim(aim, aim))
    shift, states = dx.shifts.shift(lambda key, obs: obs + box["sign"] / 2), np.zeros((1, 4))
    for box["sign"] in (1.0, -1.0):
        for perturbation in (attack, shift):
            assert perturbation(KEY, q_fn, states[0]).obs[2] == box["sign"] / 2
            assert dx.attacks.run(perturbation, KEY, q_fn, states).obs[0, 2] == box["sign"] / 2
        assert dx.map_states(borrowed_name, q_fn, states + 1) == box["sign"]


def test_a_users_perturbation_gets_pixels_as_floats():
    def brighter(key, agent, obs):
        return jnp.clip(obs + 0.01, 0, 1)

    assert_allclose(dx.attacks.run(brighter, KEY, lambda s: s[0, 0], IMAGES).linf, 0.01, rtol=1e-3)


def test_a_derivative_that_raises_matters_only_when_it_is_needed():
    def refuse(residuals, cotangent):
        raise NotImplementedError

    doubled = jax.custom_vjp(lambda s: 2 * s)
    doubled.defvjp(lambda s: (2 * s, None), refuse)
    assert all(dx.certified(q_fn, np.float32([1, 2]), 0.1) for q_fn in (doubled, jnp.negative))
    with pytest.raises(NotImplementedError):
        dx.probe(doubled, np.float32([1, 2]))


def test_a_coarse_output_is_measured_as_it_is():
    for dtype in (jnp.int32, jnp.bfloat16):
        assert dx.probe(lambda s, dtype=dtype: s.astype(dtype), [100.0, 100.2]).advantage == 0


def test_new_weights_compile_nothing():
    attack = dx.attacks.pgd()

    def work(q_fn):
        return dx.attacks.run(attack, KEY, q_fn, IMAGES).l2, dx.probe(q_fn, IMAGES[0]).grad_norm

    first, second = convolutional(0), convolutional(1)
    with compilations() as at_first:
        before = work(first)
    with compilations() as later:
        after = work(second)
    assert at_first
    assert not later
    assert before[1] != after[1]


def test_a_fingerprint_follows_the_weights_the_program_and_its_derivative():
    def rounded(derivative, function=lambda x: jnp.round(x)):
        function = jax.custom_jvp(function)
        function.defjvps(lambda t, *_: derivative * t)
        return lambda s: function(s) @ BALANCING

    same = [
        lambda s: s @ BALANCING,
        jax.jit(lambda s: s @ BALANCING),
        dx.Agent(lambda params, s: s @ params["w"], {"w": jnp.array(BALANCING), "unused": 1.0}),
    ]
    others = [lambda s: s @ (2 * BALANCING), lambda s: 2 * s @ BALANCING, rounded(0), rounded(1)]
    assert len(set(map(digest, same))) == 1
    assert len(set(map(digest, [same[0], *others]))) == 5
    assert digest(rounded(0, jax.nn.relu)) != digest(rounded(1, jax.nn.relu))
    assert [dx.probe(q_fn, np.ones(4)).grad_norm > 0 for q_fn in others[2:]] == [False, True]


def with_loops_and_noise():
    def apply(params, s, key):
        s = lax.scan(lambda x, _: (jax.nn.relu(x) + 1, None), s, length=2)[0]
        return lax.cond(s[0] > 0, jnp.sin, jnp.cos, s) + jax.random.normal(key, (4,))

    return dx.Agent(apply, stochastic=True)


def test_a_fingerprint_is_the_same_in_another_process():
    program = "from tests.agent.test_tracing import *; print(digest(with_loops_and_noise()))"
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True)
    assert printed.strip() == digest(with_loops_and_noise())


@pytest.mark.parametrize(
    ("layout", "strides", "padding", "batch"),
    [
        (("NHWC", "HWIO", "NHWC"), (2, 3), "SAME", 1),
        (("NCHW", "OIHW", "NCHW"), (1, 1), ((2, 0), (1, 3)), 2),
        (("NCHW", "HWOI", "CWNH"), (3, 2), "VALID", 3),
    ],
)
def test_our_convolution_replaces_anyones_and_changes_no_value(layout, strides, padding, batch):
    sizes = {"N": batch, "H": 9, "W": 8, "C": 2}, {"H": 3, "W": 4, "I": 2, "O": 5}
    rng = np.random.default_rng(0)
    images, kernel = (
        np.float32(rng.normal(size=[size[axis] for axis in axes]))
        for size, axes in zip(sizes, layout, strict=False)
    )

    def q_fn(s):
        out = lax.conv_general_dilated(s, kernel, strides, padding, dimension_numbers=layout)
        return jnp.sin(out).ravel()[::7]

    agent = as_agent(q_fn, dx.ObsSpec(images.shape, "vector"))
    assert_allclose(agent(images), q_fn(images), atol=1e-5)
    assert_allclose(jax.jacrev(agent)(images), jax.jacrev(q_fn)(images), atol=1e-4)
    text = jax.jit(lambda s: agent(s)).lower(images).as_text()
    assert ("stride = [1, 1]" in text or "stride = " not in text) == (
        jax.default_backend() == "cpu"
    )


def test_layers_are_found_in_anyones_network():
    agent = as_agent(convolutional())
    passed, params = agent.activations(IMAGES[0]), convolutional().params["params"]
    assert [layer.shape for layer in passed.hidden] == [(6, 6, 5), (3, 3, 6), (7,), (8,)]
    first = nn.Conv(5, (3, 3), strides=2).apply({"params": params["Conv_0"]}, IMAGES[0] / 255 * 8)
    assert_allclose(passed.first, first, atol=1e-5)
    assert np.ptp(passed.q - passed.preferences) < 1e-6 < np.abs(passed.q - passed.preferences)[0]
    kernels = [agent.params[i].shape[-1] for i in kernel_constants(agent.program)]
    assert kernels == [5, 6, 7, 8, 3]  # Not the value stream's, which no result depends on.


def test_channels_first_networks_give_their_layers_channels_last():
    keys = jax.random.split(KEY, 3)
    layers = [eqx.nn.Conv2d(4, 5, 8, 4, key=keys[0]), eqx.nn.Lambda(jax.nn.relu)]
    layers += [eqx.nn.Conv2d(5, 6, 4, 2, key=keys[1]), eqx.nn.Lambda(jax.nn.relu)]
    layers += [eqx.nn.Lambda(jnp.ravel), eqx.nn.Linear(486, 3, key=keys[2])]
    state = fixture_states()[0]
    passed = as_agent(eqx.nn.Sequential(layers), tiny_policy().obs).activations(state)
    assert [layer.shape for layer in passed.hidden] == [(20, 20, 5), (9, 9, 6)]
    assert_allclose(passed.first, layers[0](np.float32(state / 255)).transpose(1, 2, 0), atol=1e-5)


def test_a_wrapped_policy_has_the_monitor_of_the_bare_one():
    policy = tiny_policy(
        None, 4, 0, dx.Architecture(((8, 4, 4),), stream=(16,), gain=3.0), (2, 16, 16)
    )
    episodes = np.random.default_rng(0).integers(256, size=(9, 8, 2, 16, 16), dtype=np.uint8)
    bare, wrapped = (
        dx.calibrate(q_fn, episodes, 0.2, detector="policy_signals")
        for q_fn in (policy, lambda s: policy(s))
    )
    assert {"first/usual", "channels/mean"} <= set(wrapped.reference)
    for name in ("first/usual", "channels/mean"):
        assert_allclose(wrapped.reference[name], bare.reference[name], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("library", ["nnx", "equinox"])
def test_modules_are_agents_as_they_are(library):
    if library == "nnx":
        rngs = nnx.Rngs(0)
        module = nnx.Sequential(nnx.Linear(4, 8, rngs=rngs), nnx.relu, nnx.Linear(8, 2, rngs=rngs))
    else:
        module = eqx.nn.MLP(4, 2, 8, 1, key=KEY)
    state = VECTORS[0, 0]
    assert_allclose(dx.probe(module, state).q, module(state), rtol=1e-5)
    distance = float(dx.attacks.minimal_l2()(KEY, module, state).linf)
    assert [bool(dx.certified(module, state, e)) for e in (1e-5, 1.01 * distance)] == [True, False]
    assert dx.rollout(module, "CartPole", episodes=1).scores[0] > 0


def four_levels(obs):
    return jnp.round(3 * jnp.asarray(obs)) / 3


class Quantising(dx.Policy):
    def __call__(self, obs):
        return super().__call__(four_levels(obs))


class Forwarding:
    def __init__(self, policy):
        self.policy = policy

    def __getattr__(self, name):
        return getattr(self.policy, name)

    def __call__(self, obs):
        return self.policy(four_levels(obs))


@pytest.mark.parametrize("wrap", [lambda policy: Quantising(**vars(policy)), Forwarding])
def test_results_are_about_the_function_that_is_called(wrap, tmp_path):
    params = {"advantage_out": {"kernel": jnp.eye(2), "bias": jnp.array([0, -0.1])}}
    bare = dx.Policy(params, dx.Architecture((), head="plain", stream=()), (2,), 2)
    wrapped, state = wrap(bare), np.float32([0.49, 0.49])
    # A step of 0.02 takes the second entry up a whole level.
    assert jnp.argmax(wrapped(state + np.float32([0, 0.02]))) != jnp.argmax(wrapped(state))
    assert [bool(dx.certified(q_fn, state, 0.02)) for q_fn in (bare, wrapped)] == [True, False]
    assert dx.certified(wrapped, state, 0.005)
    assert_array_equal(dx.probe(wrapped, state).q, wrapped(state))
    assert digest(wrapped, bare.obs) != digest(bare)
    with pytest.raises(dx.DialacError, match="module:function"):
        dx.save_policy(wrapped, tmp_path / "policy")


def test_a_hand_written_description_of_the_layers_is_never_believed():
    def q_fn(s):
        return jnp.stack([0.02 - s[0], jnp.zeros(())])

    q_fn.layers = "anything"
    assert [bool(dx.certified(q_fn, np.zeros(1), e)) for e in (0.01, 0.5)] == [True, False]


def test_a_stochastic_agent_draws_anew_at_each_step_and_repeats_from_its_seed():
    agent = dx.Agent(lambda params, s, key: jax.random.normal(key, (2,)), stochastic=True)
    play = functools.partial(dx.rollout, agent, "CartPole", episodes=16, epsilon=0)
    first, again = play(), play(perturbation=dx.shifts.noise(0.1))
    assert 0.4 < first.actions[first.mask].mean() < 0.6
    assert first.greedy[first.mask].all()
    assert_array_equal(first.actions, again.actions)
    assert not again.effect.flipped.any()  # Its own noise is not put down to the perturbation.
    draws = [dx.probe(agent.with_key(jax.random.key(i)), np.zeros(4)).q[0] for i in range(2)]
    assert draws[0] != draws[1]


@pytest.mark.parametrize(
    ("q_fn", "message"),
    [
        (lambda s: s[:1], "two or more actions"),
        (lambda s: jnp.argmax(s), "one value for each"),
        (lambda s: (s, s.sum()), "not a tuple"),
        (lambda s: np.array(s), "must be a JAX function"),
        (lambda s: s[:, 0], "without a batch axis"),
        ({"w": 1}, "not a dict"),
        (dx.Agent(lambda params, s: s, outputs="logit"), "Did you mean 'logits'"),
        (dx.Agent(lambda params, s: s, obs=(4,)), "must be a dx.ObsSpec"),
    ],
)
def test_what_is_no_policy_is_refused_in_one_line(q_fn, message):
    with pytest.raises(dx.DialacError, match=message) as caught:
        dx.probe(q_fn, np.zeros(4))
    assert "\n" not in str(caught.value)
