"""Agents that once looked robust, and are not."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

import dialac_jax as dx
from dialac_jax.attacks import Status
from tests.support import KEY, compilations, linear

SPEC = dx.ObsSpec((6, 6), "hw")
RNG = np.random.default_rng(0)
HIDDEN, OUT = (np.float32(RNG.normal(size=shape) / 4) for shape in ((36, 24), (24, 5)))
STATES = RNG.integers(0, 256, (48, 6, 6), np.uint8)
EPSILON = 6 / 255
ATTACKS = {
    "fgsm": dx.attacks.fgsm(EPSILON),
    "pgd": dx.attacks.pgd(EPSILON),
    "momentum": dx.attacks.momentum(EPSILON),
    "nesterov": dx.attacks.nesterov(EPSILON, steps=20),
    "carlini_wagner": dx.attacks.carlini_wagner(),
    "elastic_net": dx.attacks.elastic_net(),
    "minimal_l2": dx.attacks.minimal_l2(),
    "worst_case": dx.attacks.worst_case(EPSILON),
}
MINIMAL = ("carlini_wagner", "elastic_net", "minimal_l2")


def network(s):
    return jax.nn.relu((s.ravel() - 0.5) @ HIDDEN) @ OUT


def _troubled(params, s):
    """One program for all these faults, so that each attack compiles once."""
    root = jnp.sqrt(s[0, 0] * params["root"] + 1 - params["root"])
    s = jnp.where(params["rounds"], jnp.round(s * 15) / 15, s)
    return params["scale"] * (network(s) + 0 * root) + params["mask"]


def troubled(scale=1.0, mask=0.0, root=0.0, rounds=False):
    params = {"scale": scale, "mask": np.float32([0, 0, 0, 0, mask]), "root": root}
    return dx.Agent(_troubled, jax.tree.map(jnp.asarray, params | {"rounds": rounds}), SPEC)


def run(attack, agent, states=STATES):
    return dx.attacks.run(attack, KEY, agent, states)


@pytest.mark.parametrize("name", ATTACKS)
def test_no_fault_of_the_agent_hides_its_flips(name):
    attack = ATTACKS[name]
    plain = run(attack, troubled())
    assert plain.flipped.all() if name in MINIMAL else 0.1 < plain.flipped.mean() < 0.9
    assert_array_equal(plain.status, np.where(plain.flipped, Status.FLIPPED, Status.HELD))

    for scale in (1e-3, 1e3, 1e4):
        scaled = run(attack, troubled(scale=scale))
        assert_array_equal(scaled.flipped, plain.flipped)
        assert_allclose(np.median(scaled.l2), np.median(plain.l2), rtol=0.02)

    black = STATES.copy()
    black[:, 0, 0] = 0
    with_root, without = (run(attack, troubled(root=root), black) for root in (1.0, 0.0))
    assert np.isfinite(with_root.obs).all()
    assert with_root.flipped.sum() >= without.flipped.sum() - 2

    four_actions = run(attack, troubled(mask=-1e8))
    assert four_actions.flipped.all() if name in MINIMAL else four_actions.flipped.mean() > 0.1
    assert_array_equal(run(attack, troubled(mask=-np.inf)).flipped, four_actions.flipped)

    broken = run(attack, troubled(scale=np.nan))
    assert (broken.status == Status.NOT_FINITE).all() and not broken.flipped.any()

    rounded = run(attack, troubled(rounds=True))
    if name == "worst_case":
        assert rounded.flipped.sum() >= 0.8 * plain.flipped.sum()
    else:
        assert (rounded.status[~rounded.flipped] == Status.NO_GRADIENT).all()
        assert rounded.flipped.mean() < 0.3


def test_a_nan_pixel_on_a_device_has_its_own_status():
    states = jnp.asarray(STATES / np.float32(255)).at[3, 2, 2].set(jnp.nan)
    status = run(ATTACKS["fgsm"], troubled(), states).status
    assert_array_equal(np.flatnonzero(status == Status.NOT_FINITE), [3])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_hides_no_flips(dtype):
    def halved(s):
        hidden = (s.ravel() - 0.5).astype(dtype) @ HIDDEN.astype(dtype)
        return jax.nn.relu(hidden) @ OUT.astype(dtype)

    for name in ("fgsm", "minimal_l2", "worst_case"):
        wanted = run(ATTACKS[name], troubled()).flipped.sum()
        assert run(ATTACKS[name], halved).flipped.sum() >= wanted - 2, name


def test_g_keeps_its_ranks_where_the_softmax_saturates():
    weights, scale = np.float64(RNG.normal(size=(3, 36))), 1e4
    q = scale * STATES.reshape(48, -1) / 255 @ weights.T
    odds = np.where(q == q.max(1, keepdims=True), -np.inf, q - q.max(1, keepdims=True))
    slopes = scale * (scipy.special.softmax(odds, 1) @ weights - weights[q.argmax(1)])
    log_g = scipy.special.logsumexp(odds, 1) + np.log(np.linalg.norm(slopes, axis=1))
    g = dx.map_states(dx.probe, linear(scale * weights), STATES).grad_norm
    assert np.median(log_g) < -1000
    assert_array_equal(np.argsort(g), np.argsort(log_g))


@pytest.mark.parametrize("mask", [-np.inf, -1e8])
def test_a_masked_action_counts_nowhere(mask):
    def q_fn(s):
        return jnp.array([3.0, 1.0, mask, 2.0]) + s[0]

    assert dx.probe(q_fn, jnp.zeros(2)).advantage == 1
    assert tuple(dx.ranked_values(q_fn, jnp.zeros(2))) == (3, 2, 1, 6)
    forced = dx.probe(lambda s: jnp.array([1.0, mask]) + s[0], jnp.zeros(2))
    assert (forced.advantage, forced.loss, forced.grad_norm) == (0, 0, 0)


@pytest.mark.parametrize("make", [dx.attacks.fgsm, dx.attacks.worst_case, dx.shifts.noise])
def test_a_budget_in_grey_levels_is_refused(make):
    with pytest.raises(dx.DialacError, match="Did you mean 8/255"):
        run(make(8), troubled())
    with pytest.raises(dx.DialacError, match="Did you mean 8/255"):
        make(8)(KEY, troubled(), STATES[0])


def test_a_curve_compiles_once_and_never_falls():
    run(ATTACKS["worst_case"], troubled())
    run(ATTACKS["fgsm"], troubled())
    with compilations() as events:
        budgets = np.array([1, 2, 4, 8, 12, 16, 32]) / 255
        flips = np.array([run(dx.attacks.worst_case(e), troubled()).flipped for e in budgets])
        run(dx.attacks.fgsm(0.1), troubled())
    assert not events
    assert (flips[1:] >= flips[:-1]).all() and flips[0].mean() < 0.2 < 0.9 < flips[-1].mean()


def test_a_budget_may_be_traced_or_differ_by_entry():
    q_fn, obs = linear([[0, 0, 0], [1, -1, 1]], [1, 0]), jnp.zeros(3)
    traced = jax.jit(jax.vmap(lambda e: dx.attacks.fgsm(e)(KEY, q_fn, obs).flipped))
    assert_array_equal(traced(jnp.array([0.3, 0.4])), [False, True])
    for make in (dx.attacks.pgd, dx.attacks.worst_case):
        assert_allclose(make([0.5, 0.0, 2.0])(KEY, q_fn, obs).obs, [0.5, 0, 2])
    with pytest.raises(dx.DialacError, match="have the shape"):
        dx.attacks.fgsm([0.1, 0.2])(KEY, q_fn, obs)


@pytest.mark.parametrize("make", [dx.attacks.carlini_wagner, dx.attacks.elastic_net])
def test_confidence_is_the_lead_of_the_new_action(make):
    q_fn, obs = linear([[0, 0], [3, 4]], [1, 0]), jnp.zeros(2)
    attacked = functools.partial(dx.attacks.run, key=KEY, q_fn=q_fn, states=obs[None])
    for confidence in (0.0, 2.0):
        q = q_fn(attacked(make(confidence=confidence)).obs[0])
        assert confidence < q[1] - q[0] < 1.1 * confidence + 0.1
