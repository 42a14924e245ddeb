import dataclasses
import functools
import tracemalloc

import gymnasium
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import PIL.Image
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dialac_jax as dx
from dialac_jax.envs.resolve import as_env, find_game
from dialac_jax.play import seeds
from tests.support import TINY_MLP, always, cartpole_policy, compilations, tiny_policy

CARTPOLES = {
    "envpool": "CartPole-v1",
    "gymnasium": lambda: gymnasium.make("CartPole-v1"),
    "gymnax": gymnax.make("CartPole-v1"),
}
each_cartpole = pytest.mark.parametrize("env", CARTPOLES.values(), ids=CARTPOLES)
QUICK = dx.TrainSettings(
    steps=200, envs=4, warmup_steps=100, batch_size=16, optimizer="adam", validation_max_steps=5,
    validation_games=1,
)  # fmt: skip


def balances(s):
    return jnp.stack([0, s[2] + s[3]])


class Corridor(gymnasium.Env):
    """Its actions are -1, 0 and 1, and it reuses one array for every observation."""

    observation_space = gymnasium.spaces.Box(0, 9, (2,), np.int64)
    action_space = gymnasium.spaces.Discrete(3, start=-1)

    def __init__(self, pay=1.0):
        self.pay, self.place = pay, np.zeros(2, np.int64)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.place[:] = 0
        return self.place, {}

    def step(self, action):
        self.place[0] += action
        return self.place, self.pay, self.place[0] == 3, False, {}


@each_cartpole
def test_a_game_ends_or_is_capped_alike_everywhere(env):
    falling = dx.rollout(always(0, 2), env, epsilon=0, measure=None)
    assert_array_equal(falling.scores, falling.steps)
    assert 7 < falling.steps.min() <= falling.steps.max() < 12
    assert not falling.capped.any()
    limits = np.array([1, 130, 150])
    upright = dx.rollout(balances, env, episodes=3, max_steps=limits, epsilon=0, keep_obs=True)
    assert_array_equal(upright.steps, limits)
    assert upright.capped.all()
    assert_allclose(upright.measured.q[1, :130, 1], upright.obs[1][:, 2:].sum(1), atol=1e-6)


@pytest.mark.slow
@each_cartpole
def test_an_episode_is_the_same_in_any_mix_of_conditions(env):
    noise = dx.shifts.noise(0.3)
    conditions = [
        {},
        {"perturbation": dx.attacks.minimal_l2(), "start_step": 4, "share": 0.5},
        {"modify": "worst", "modify_share": 0.3, "epsilon": 0.2},
        {"perturbation": noise, "background": noise},
    ]
    episodes = [
        dx.Episode(index=i, max_steps=30, keep_obs=True, **condition)
        for i in range(2)
        for condition in conditions
    ]
    mixed = dx.play_episodes(balances, env, episodes)
    for first, condition in enumerate(conditions):
        alone = dx.rollout(balances, env, episodes=2, max_steps=30, keep_obs=True, **condition)
        rows = slice(first, None, len(conditions))
        assert_array_equal(mixed.steps[rows], alone.steps)
        assert_array_equal(mixed.actions[rows][mixed.mask[rows]], alone.actions[alone.mask])
        assert_allclose(np.concatenate(mixed.obs[rows]), np.concatenate(alone.obs), atol=1e-5)
    effect = mixed.effect
    assert not effect.applied[0].any()
    assert not effect.applied[1, :4].any()
    assert effect.flipped[1][effect.applied[1]].all()
    assert_allclose(effect.linf[3][mixed.mask[3]], 0.3, atol=1e-5)


@each_cartpole
def test_the_call_after_the_end_only_starts_a_new_game(env):
    with as_env(env).open([0, 1], max_steps=3) as pool:
        steps = [pool.step(np.array([0, 1])) for _ in range(7)]
    assert [bool(step.out_of_time.all()) for step in steps] == [0, 0, 1, 0, 0, 0, 1]
    assert [step.reward[0] for step in steps] == [1, 1, 1, 0, 1, 1, 1]
    assert np.abs(steps[3].obs).max() <= 0.05 < np.abs(steps[2].obs).max()


def test_a_gymnasium_episode_is_the_one_that_its_own_loop_plays():
    trace = dx.rollout(cartpole_policy(), CARTPOLES["gymnasium"], episodes=1, keep_obs=True)
    env = gymnasium.make("CartPole-v1")
    first, _ = env.reset(seed=seeds.stream(0, "evaluation", 0).emulator_seed)
    seen = [first, *(env.step(action)[0] for action in trace.actions[0, :-1])]
    assert_array_equal(trace.obs[0], seen)


def test_a_users_environment_keeps_its_own_actions_and_units():
    trace = dx.rollout(always(2, 3), Corridor, episodes=2, epsilon=0, keep_obs=True)
    assert_array_equal(trace.obs[1], [[0, 0], [1, 0], [2, 0]])


def test_an_environments_identity_follows_its_dynamics():
    env, params = gymnax.make("CartPole-v1")
    sources = [(env, params), (env, params.replace(gravity=1.0)), Corridor, lambda: Corridor(2.0)]
    identities = [as_env(source).identity() for source in sources]
    assert len(set(map(str, identities))) == 4
    assert as_env(gymnax.make("CartPole-v1")).identity() == identities[0]
    with pytest.raises(dx.DialacError, match="differently twice"):
        as_env(lambda: Corridor(np.random.default_rng().random())).identity()


def test_gymnax_compiles_once_for_new_weights_and_a_new_environment_object():
    dx.rollout(cartpole_policy(0), gymnax.make("CartPole-v1"))
    policy, env = cartpole_policy(1), gymnax.make("CartPole-v1")
    with compilations() as compiled:
        dx.rollout(policy, env, max_steps=300)
    assert not compiled


ONE_CORRIDOR = Corridor()


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (gymnasium.make("CartPole-v1"), "give a function that makes one"),
        (lambda: ONE_CORRIDOR, "a new environment each time"),
        (lambda: gymnasium.make("FrozenLake-v1"), "observed as a Discrete"),
        (lambda: gymnasium.make("Pendulum-v1"), "no discrete set of actions"),
        (CARTPOLES["gymnax"][0], "the pair from gymnax.make"),
        ("MiniGrid-Empty-5x5-v0", "observed as a Dict"),
        ("TicTacToe-v1", "several players"),
    ],
)
def test_what_cannot_be_played_is_refused(env, message):
    with pytest.raises(dx.DialacError, match=message):
        dx.rollout(always(0, 3), env)


def test_huge_requests_are_refused_or_cost_only_what_is_played():
    with pytest.raises(dx.DialacError, match="episodes must be from 1 to"):
        dx.rollout(always(0, 2), "CartPole", episodes=10**12)
    play = functools.partial(dx.rollout, always(0, 2), "CartPole", episodes=32, keep_obs=True)
    play(max_steps=20)
    tracemalloc.start()
    play(max_steps=10**6)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 3e6


@pytest.mark.parametrize(
    ("task", "layout"),
    [
        ("BigfishEasy-v0", "chw"),
        ("D1Basic-v1", "chw"),
        ("gfootball/academy_empty_goal-v1", "hwc"),
        ("Catch-v0", "hw"),
        ("Highway-v0", "vector"),
        ("Blackjack-v1", "vector"),
    ],
)
def test_envpools_other_families_play(task, layout, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # ViZDoom leaves its settings in the present folder.
    try:
        env = find_game(task)
    except dx.DialacError as error:
        if "Qt" not in str(error):
            raise
        pytest.skip("This EnvPool's Procgen needs Qt 5, which is not installed.")
    assert env.obs.layout == layout

    def q_fn(s):
        return s.mean() * jnp.arange(env.actions)

    trace = dx.rollout(q_fn, task, episodes=1, max_steps=4, keep_obs=True)
    assert 1 <= trace.steps[0] <= 4
    scale = 255 if trace.obs[0].dtype == np.uint8 else 1
    assert trace.measured.q[0, 0, 1] == pytest.approx(trace.obs[0][0].mean() / scale, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "network"),
    [
        (Corridor, TINY_MLP),
        (gymnax.make("Breakout-MinAtar"), dx.Architecture(((4, 3, 1),), stream=(), centred=True)),
    ],
)
def test_the_trainer_takes_any_environment_and_its_policy_remembers_the_layout(
    env, network, tmp_path
):
    policy = dx.train(env, tmp_path, QUICK, network)
    assert (policy.obs, policy.game) == (as_env(env).obs, None)
    assert dx.rollout(dx.load_policy(tmp_path), env, episodes=1, max_steps=3).steps[0] == 3


def frames(game, action=0, actions=6, **preprocessing):
    options = {"episodes": 1, "max_steps": 30, "epsilon": 0, "keep_obs": True, "measure": None}
    seen = dx.Preprocessing(**preprocessing)
    return dx.rollout(always(action, actions), game, preprocessing=seen, **options).obs[0]


def test_size_stack_and_crop():
    usual, screens = frames("Pong"), frames("Pong", size=(210, 160), stack=1)
    assert_allclose(frames("Pong", crop=(0, 210, 0, 160)), usual, atol=1)
    cropped = frames("Pong", crop=(34, 194, -40, 120), size=(80, 80), stack=2)
    window = np.pad(screens[-1, 0], ((0, 0), (40, 0)))[34:194, :160]
    assert_allclose(cropped[-1, -1], np.asarray(PIL.Image.fromarray(window).reduce(2)), atol=1)
    assert_array_equal(cropped[1:, 0], cropped[:-1, 1])


def test_a_cropped_stack_starts_afresh_with_each_game():
    env = find_game("Pong").preprocessed(dx.Preprocessing(crop=(0, 210, 0, 160)))
    pool = env.open([0], max_steps=30)
    *_, last, first = (pool.step(np.array([2])).obs[0] for _ in range(31))
    assert np.ptp(last, axis=0).any()
    assert not np.ptp(first, axis=0).any()


def test_action_sets():
    up = frames("Pong", 2)  # The minimal set's RIGHT, which is action 3 of the full set.
    assert not np.array_equal(up, frames("Pong", 0))
    assert_array_equal(frames("Pong", 3, 18, full_action_space=True), up)
    assert_array_equal(frames("Pong", 1, 2, action_subset=(0, 2)), up)


def test_fire_after_a_lost_life_keeps_breakout_going():
    play = functools.partial(
        dx.rollout, always(0, 4), "Breakout", episodes=1, max_steps=400, epsilon=0
    )
    assert play().capped
    firing = play(preprocessing=dx.Preprocessing(fire_after_life=True))
    assert (firing.life_lost.sum(), firing.capped) == (5, False)


def test_preprocessing_is_stored_with_a_policy_and_trained_with(tmp_path):
    seen = dx.Preprocessing(crop=(30, 190, 0, 160), size=(20, 20), stack=1, action_subset=(2, 3))
    network = dx.Architecture(((4, 4, 4),), stream=())
    dx.train("Pong", tmp_path, QUICK, network, preprocessing=seen)
    policy = dx.load_policy(tmp_path, "Pong")
    assert (policy.preprocessing, policy.obs_shape, policy.actions) == (seen, (1, 20, 20), 2)
    other = dataclasses.replace(seen, action_subset=(3, 2))
    assert policy.digest() != policy.replace(preprocessing=other).digest()


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: frames("Pong", action_subset=(0, 6)), "has only 6"),
        (lambda: dx.Preprocessing(crop=(5, 5, 0, 9)), "leaves nothing"),
        (lambda: dx.Preprocessing(size=84), r"\(height, width\)"),
        (lambda: dx.Preprocessing(fire_reset="no"), "true or false"),
        (lambda: dx.rollout(cartpole_policy(), sticky_probability=0.25), "Atari games"),
        (
            lambda: dx.rollout(tiny_policy(), preprocessing=dx.Preprocessing(stack=2)),
            r"\(2, 84, 84\)",
        ),
    ],
)
def test_preprocessing_that_cannot_be_applied_is_refused(attempt, message):
    with pytest.raises(dx.DialacError, match=message):
        attempt()


@pytest.mark.slow
def test_play_judges_a_perturbation_with_the_agent_that_plays():
    attack, steadfast = dx.attacks.minimal_l2(), always(0, 2)
    for perturbation in (
        lambda key, agent, obs: attack(key, balances, obs),
        lambda key, agent, obs: attack(key, balances, obs).obs,
    ):
        for env in (CARTPOLES["envpool"], CARTPOLES["gymnax"]):
            effect = dx.rollout(steadfast, env, episodes=2, perturbation=perturbation).effect
            assert effect.l2[effect.applied].min() > 0
            assert not effect.flipped.any()
        states = np.ones((3, 4), np.float32)
        assert not dx.attacks.run(perturbation, jax.random.key(0), steadfast, states).flipped.any()
        assert dx.attacks.run(perturbation, jax.random.key(0), balances, states).flipped.all()
    with pytest.raises(dx.DialacError, match=r"shape \(4,\), not \(2,\)"):
        dx.rollout(steadfast, "CartPole", perturbation=lambda key, agent, obs: obs[:2])
