import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dialac_jax as dx
from dialac_jax.agent import straight_through
from dialac_jax.agent.agent import as_agent
from dialac_jax.attacks import Status
from tests.attacks.test_fragile_agents import EPSILON, SPEC, STATES, network, run
from tests.support import KEY, linear

RNG = np.random.default_rng(1)
WEIGHTS, BIAS = RNG.normal(size=(12, 20)) * RNG.uniform(0.2, 3, (12, 1)), RNG.normal(size=12) * 3
VECTORS = np.float32(RNG.normal(size=(64, 20)))


def whole(s):
    return (s * 255).astype(jnp.uint8)


def in_a_library(s):
    return jax.pure_callback(lambda x: np.round(x * 15) / 15, s, s, vmap_method="expand_dims")


FLAT_STEPS = {
    "round": lambda s: jnp.round(s * 15) / 15,
    "floor": lambda s: jnp.floor(s * 16) / 16,
    "stop_gradient": jax.lax.stop_gradient,
    "a user's own": lambda s: s + jax.lax.stop_gradient(jnp.round(s * 15) / 15 - s),
    "cast": lambda s: whole(s) / 255,
    "shifts": lambda s: (whole(s) >> 4 << 4) / 255,
    "division": lambda s: whole(s) // 16 * 16 / 255,
    "mask": lambda s: (whole(s) & 0xF0) / 255,
    "threshold": lambda s: (s > 0.5).astype(jnp.float32),
    "choice": lambda s: jnp.where(s < 0.5, 0.0, 1.0),
    "callback": in_a_library,
}


@pytest.mark.parametrize("name", FLAT_STEPS)
def test_gradients_pass_through_flat_steps_and_values_stay(name):
    step, weights = FLAT_STEPS[name], np.float32(WEIGHTS[:2, :4])
    agent, obs = as_agent(lambda s: weights @ step(s), dx.ObsSpec((4,))), jnp.linspace(0.1, 0.9, 4)

    def twice(obs):
        return (straight_through.preferences(agent, obs),) * 2

    slopes, values = jax.jit(jax.jacrev(twice, has_aux=True))(obs)
    assert_allclose(values, agent(obs), rtol=1e-6)
    assert_allclose(slopes, weights, rtol=1e-5)


@pytest.mark.parametrize("norm, dual, epsilon", [("linf", 1, 0.1), ("l2", 2, 0.4)])
def test_it_flips_exactly_the_states_of_a_linear_agent_that_can_be(norm, dual, epsilon):
    q = VECTORS @ WEIGHTS.T + BIAS
    slopes = np.linalg.norm(WEIGHTS - WEIGHTS[q.argmax(1), None], dual, axis=2)
    can_be = (q + epsilon * slopes > q.max(1, keepdims=True)).any(1)
    out = run(dx.attacks.worst_case(epsilon, norm=norm), linear(WEIGHTS, BIAS), VECTORS)
    assert 0.2 < can_be.mean() < 0.8
    assert_array_equal(out.flipped, can_be)
    assert getattr(out, norm).max() <= epsilon * 1.0001
    if norm == "linf":  # These are certified, so they were skipped.
        assert not out.linf[~can_be].any() and (out.status[~can_be] == Status.HELD).all()


def test_it_finds_the_lowest_action_within_reach():
    # Actions 1 and 2 can be made to win. Action 3 is lower still, and cannot.
    q_fn = linear([[0, 0], [1, 0], [0, 4], [0.1, 0.1]], [0, -0.1, -2, -5])
    out = dx.attacks.worst_case(1.0, aim="lowest")(KEY, q_fn, jnp.zeros(2))
    assert out.regret == 2


@pytest.mark.slow
def test_no_certified_state_is_flipped_at_the_edge_of_its_certificate():
    def lying(s):  # It has no bounds, so the attack cannot skip a state.
        return network(s) * jnp.cos(0 * s[0, 0])

    proved = dx.map_states(dx.certified, network, STATES, np.full(len(STATES), np.float32(EPSILON)))
    flipped = run(dx.attacks.worst_case(EPSILON), lying).flipped
    assert proved.any() and flipped.any() and not (proved & flipped).any()


@pytest.mark.slow
def test_it_searches_without_gradients_where_they_are_hidden():
    @jax.custom_jvp
    def hidden(s):
        return jnp.sin(s) / jnp.sinc(s / np.pi)

    hidden.defjvps(lambda tangent, out, s: 0 * tangent)
    reachable = run(dx.attacks.worst_case(EPSILON), network).flipped.sum()
    out = run(dx.attacks.worst_case(EPSILON), lambda s: network(hidden(s)))
    assert out.flipped.sum() >= 0.7 * reachable > 5
    assert (out.status[~out.flipped] == Status.NO_GRADIENT).all()


@pytest.mark.slow
def test_it_averages_over_a_stochastic_agents_draws():
    def noisy(params, s, key):  # One draw's gradient is mostly noise.
        slopes = 1 + 4 * jax.random.normal(key, s.shape)
        return jnp.array([50.0, slopes @ s])

    agent = dx.Agent(noisy, obs=dx.ObsSpec((100,)), stochastic=True)
    states = np.zeros((16, 100), np.float32)
    ours, plain = (
        run(make(1.0), agent, states) for make in (dx.attacks.worst_case, dx.attacks.pgd)
    )
    assert ours.obs.sum(1).mean() > 50 > 40 > plain.obs.sum(1).mean()
    assert ours.flipped.sum() >= plain.flipped.sum() + 4


def test_a_transferred_attack_follows_its_source_and_is_judged_by_its_victim():
    source, obs = linear([[0, 0], [1, -1]], [1, 0]), jnp.zeros(2)
    attack = dx.attacks.transfer(dx.attacks.fgsm(1.0), source)
    alike, opposed = (attack(KEY, linear([[0, 0], [w, 0]], [1, 0]), obs) for w in (2, -2))
    assert_array_equal([alike.obs, opposed.obs], [[1, -1]] * 2)
    assert alike.flipped and not opposed.flipped


@pytest.mark.parametrize("name", dx.defences.BY_NAME)
def test_a_defence_is_an_agent_that_sees_a_changed_input(name):
    def pixels(params, s):
        return s.ravel()

    defended = dx.defences.BY_NAME[name](dx.Agent(pixels, obs=SPEC, name="mine"))
    seen, clean = defended(STATES[0]).reshape(6, 6), STATES[0] / 255
    assert defended.name == f"mine+{name}" and defended.stochastic == (name == "smoothing")
    if name == "smoothing":
        assert_allclose(np.std(seen - clean), 4 / 255, rtol=0.3)
    elif name == "bit_depth":
        assert_allclose(seen, np.round(clean * 15) / 15, atol=1e-6)
    else:
        shift = dx.shifts.dct(75) if name == "jpeg" else dx.shifts.blur(kind="median")
        assert_allclose(seen, shift(KEY, dx.Agent(pixels, obs=SPEC), STATES[0]).obs, atol=1e-6)


def test_the_greedy_worst_case_takes_the_lowest_action_that_bounds_allow():
    agent = as_agent(linear([[0], [1], [1]], [0, -1, -3]), dx.ObsSpec((1,)))
    taken = [dx.greedy_worst_case(agent, e)(jnp.zeros(1)).argmax() for e in (0.5, 1.5, 3.5)]
    assert taken == [0, 1, 2]


def states_of_play(policy, count):
    (episode,) = dx.rollout(
        policy, episodes=1, max_steps=1000, seed=1234, keep_obs=True, measure=None
    ).obs
    return episode[np.linspace(50, len(episode) - 1, count).astype(int)]


@pytest.mark.slow
def test_it_flips_a_robust_agent_as_often_as_autoattack():
    policy = dx.load_policy("RoadRunner-robust")
    states = states_of_play(policy, 96)
    assert run(dx.attacks.worst_case(1.5 / 255), policy, states).flipped.sum() >= 39


@pytest.mark.slow
def test_four_bits_stop_only_a_plain_attack_which_says_so():
    agent = dx.defences.bit_depth(dx.load_policy("RoadRunner-vanilla"))
    states = states_of_play(agent, 4)
    assert run(dx.attacks.worst_case(2 / 255), agent, states).flipped.all()
    assert (run(dx.attacks.fgsm(2 / 255), agent, states).status == Status.NO_GRADIENT).all()
