import dataclasses
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dialac_jax as dx
from dialac_jax.agent.preprocessing import Preprocessing
from dialac_jax.envs.envpool import library
from dialac_jax.envs.resolve import find_game
from dialac_jax.play import acting, seeds
from tests.support import always, cartpole_policy, reference, tiny_policy


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("JamesBond", "Jamesbond"),
        ("jamesbond", "Jamesbond"),
        ("time_pilot", "TimePilot"),
        (" Time Pilot", "TimePilot"),
        ("ALE/TimePilot-v5", "TimePilot"),
        ("TimePilotNoFrameskip-v4", "TimePilot"),
        ("Ms. Pac-Man", "MsPacman"),
        ("cartpole", "CartPole-v1"),
        ("CartPole-v0", "CartPole-v0"),
    ],
)
def test_games_as_people_type_them(typed, name):
    assert find_game(typed).name == name


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: find_game("TimePilt"), "Did you mean 'TimePilot'"),
        (lambda: find_game("Pendulum"), "discrete"),
        (lambda: dx.rollout(tiny_policy(), "SpaceInvaders"), "plays Pong"),
        (lambda: dx.rollout(always(0, 3), "Pong"), "6 actions"),
        (lambda: dx.rollout(always(0, 3)), "name one"),
        (lambda: dx.rollout(tiny_policy(), max_steps=0), "max_steps"),
        (lambda: dx.rollout(lambda s: s[:2] * jnp.nan, "CartPole"), "NaN"),
    ],
)
def test_refusals(attempt, message):
    with pytest.raises(dx.DialacError, match=message):
        attempt()


def test_the_call_after_the_end_only_resets():
    pool = find_game("Pong").open([7, 7], max_steps=3)
    assert [pool.step(np.zeros(2, int)).out_of_time.all() for _ in range(3)] == [False, False, True]
    reset = pool.step(np.array([2, 3]))
    assert_array_equal(reset.obs[0], reset.obs[1])
    assert not reset.reward.any()
    assert not reset.ended.any()
    trace = dx.rollout(always(0, 2), "CartPole", episodes=4, epsilon=0, measure=None)
    assert_array_equal(trace.scores, trace.steps)  # A point a step, and no step without one.


def test_runs_and_purposes_share_no_seed():
    drawn = [
        seeds.stream(seed, purpose, i).emulator_seed
        for seed in range(4)
        for purpose in seeds.PURPOSES
        for i in range(64)
    ]
    assert len(set(drawn)) == len(drawn)
    assert max(drawn) < 2**31
    starts = [
        dx.rollout(
            always(0, 2), "CartPole", seed=seed, max_steps=1, keep_obs=True, measure=None
        ).obs
        for seed in (0, 1)
    ]
    assert len(np.unique(np.concatenate(starts).reshape(16, 4), axis=0)) == 16


def test_scores_are_game_points_whether_or_not_envpool_clips():
    trace = dx.rollout(
        always(0, 6), "SpaceInvaders", episodes=1, max_steps=300, epsilon=1, measure=None
    )
    seed = seeds.stream(0, "evaluation", 0).emulator_seed
    clipping = library().make_gymnasium("SpaceInvaders-v5", seed=[seed], reward_clip=True)
    clipping.reset()
    steps = [clipping.step(action[None]) for action in trace.actions[0]]
    assert (
        trace.scores[0]
        == sum(step[4]["reward"][0] for step in steps)
        > sum(step[1][0] for step in steps)
        > 0
    )


def test_a_lost_life_a_lost_game_and_the_time_limit_differ():
    pool, steps = find_game("Breakout").open([0], max_steps=2000), []
    while not steps or not steps[-1].ended:
        steps.append(pool.step(np.ones(1, int)))
    assert sum(step.life_lost[0] for step in steps) == 5
    assert (steps[-1].game_over, steps[-1].out_of_time) == (True, False)
    assert not pool.step(np.ones(1, int)).life_lost


def test_a_policy_that_never_fires_is_capped_and_flagged():
    idle, firing = (
        dx.rollout(always(a, 4), "Breakout", episodes=1, max_steps=400, epsilon=0, measure=None)
        for a in (0, 1)
    )
    assert (idle.steps, idle.capped) == (400, True)
    assert firing.steps < 400
    assert not firing.capped


def test_an_episode_depends_on_nothing_but_its_seed_and_index():
    def play(**options):
        return dx.rollout(
            tiny_policy(), max_steps=25, epsilon=0.3, perturbation=noise, keep_obs=True, **options
        )

    noise = dx.shifts.noise()
    first, later = play(episodes=10), play(episodes=8, first_episode=2)
    assert_array_equal(first.obs[2:], later.obs)
    jax.tree.map(lambda a, b: assert_array_equal(a[2:], b), first.measured, later.measured)
    assert not np.array_equal(first.actions[0], first.actions[1])


def test_sticky_actions_are_off_unless_the_policy_or_caller_asks():
    def frames(policy, **options):
        return dx.rollout(
            policy, episodes=1, max_steps=60, epsilon=1, keep_obs=True, measure=None, **options
        ).obs

    plain, sticky = (
        tiny_policy(),
        tiny_policy().replace(preprocessing=Preprocessing(sticky_probability=0.5)),
    )
    assert_array_equal(frames(plain), frames(sticky, sticky_probability=0.0))
    assert not np.array_equal(frames(plain), frames(sticky))


def test_long_episodes_count_as_much_as_short_ones():
    def balances(s):
        return jnp.stack([0, s[2] + s[3]])

    limits = np.tile([3, 150], 20)  # More than one wave of environments.
    trace = dx.rollout(balances, "CartPole", episodes=40, max_steps=limits, epsilon=0, measure=None)
    assert_array_equal(trace.steps, limits)
    assert trace.scores.mean() == 76.5
    assert_array_equal(trace.mask.sum(1), limits)


def test_the_agent_acts_on_what_it_sees_from_the_start_step_on():
    policy, attack = cartpole_policy(), dx.attacks.minimal_l2()
    trace = dx.rollout(
        policy, episodes=24, epsilon=0, perturbation=attack, start_step=3, share=0.5, keep_obs=True
    )
    effect = trace.effect
    assert not effect.applied[:, :3].any()
    assert 0.4 < effect.applied[:, 3:][trace.mask[:, 3:]].mean() < 0.6
    assert_array_equal(effect.flipped, effect.l2 > 0)
    assert effect.flipped[effect.applied].mean() > 0.9
    seen = dx.map_states(dx.probe, policy, np.concatenate(trace.obs))
    assert_array_equal(seen.action, trace.actions[trace.mask])
    assert_allclose(seen.grad_norm, trace.measured.grad_norm[trace.mask], rtol=1e-4)


@pytest.mark.parametrize(("game", "least"), [("Pong", 19), ("Freeway", 31)])
@pytest.mark.slow
def test_published_agents_reach_their_scores(game, least):
    trace = dx.rollout(
        dx.load_policy(reference(f"ad3/{game}.pt"), activation="relu"),
        game,
        episodes=8,
        measure=None,
    )
    assert trace.scores.mean() >= least
    assert not trace.capped.any()


@pytest.mark.parametrize(("modify", "action"), [("second", 4), ("worst", 1)])
def test_an_action_is_modified_at_each_episodes_own_share_of_steps(modify, action):
    trace = dx.rollout(
        lambda obs: jnp.array([2.0, -1, 9, 0, 3, 1]),
        "Pong",
        episodes=3,
        max_steps=300,
        epsilon=0,
        modify=modify,
        modify_share=np.array([0, 0.3, 1]),
        measure=None,
    )
    assert set(trace.actions.ravel()) == {2, action}
    np.testing.assert_allclose((trace.actions == action).mean(1), [0, 0.3, 1], atol=0.07)
    np.testing.assert_array_equal(trace.greedy, trace.actions == 2)


def test_replayed_actions_visit_the_same_states_without_the_perturbation():
    policy = cartpole_policy()
    shifted = dx.rollout(policy, perturbation=dx.shifts.mask([0, 0, 0, 3.0]), keep_obs=True)
    clean = dx.rollout(policy, replay=shifted.actions, max_steps=shifted.steps, keep_obs=True)
    seen, real = np.concatenate(shifted.obs), np.concatenate(clean.obs)
    np.testing.assert_allclose(seen - real, np.tile([0, 0, 0, 3.0], (len(seen), 1)), atol=1e-5)
    with pytest.raises(dx.DialacError, match="an action for each of 500 steps"):
        dx.rollout(policy, replay=shifted.actions)


def test_known_actions_spare_the_network_and_change_nothing_that_is_seen():
    policy, shift = cartpole_policy(), dx.shifts.mask([0, 0, 0, 0.3])
    episode = dx.Episode(max_steps=9, perturbation=shift, start_step=6, keep_obs=True)
    first = dx.play_episodes(policy, None, [episode], measure=None)
    known = dataclasses.replace(episode, known_actions=first.actions[0, :8])
    with mock.patch.object(acting, "map_rows", wraps=acting.map_rows) as calls:
        again = dx.play_episodes(policy, None, [known], measure=None)
    assert calls.call_count == 3
    assert_array_equal(again.actions, first.actions)
    assert_array_equal(again.obs, first.obs)


@pytest.mark.parametrize(
    ("known", "message"), [([0, 2], "An action in known_actions"), ([[0, 1]], "one episode's")]
)
def test_known_actions_must_be_the_games(known, message):
    episode = dx.Episode(max_steps=9, known_actions=np.array(known))
    with pytest.raises(dx.DialacError, match=message):
        dx.play_episodes(cartpole_policy(), None, [episode])


def test_on_an_accelerator_conditions_share_a_call_and_play_as_they_would_alone(monkeypatch):
    conditions = dx.attacks.fgsm(0.1), dx.attacks.pgd(0.2, steps=2), dx.attacks.fgsm(0.3)
    episodes = [
        dx.Episode(index=i, max_steps=20, perturbation=perturbation, start_step=3 * i)
        for count, perturbation in zip((2, 3, 1), conditions, strict=True)
        for i in range(count)
    ]
    alone = dx.play_episodes(cartpole_policy(), None, episodes)
    monkeypatch.setenv("DIALAC_BATCH_SIZES", "accelerator")
    with mock.patch.object(acting, "_fused", wraps=acting._fused) as fused:
        joined = dx.play_episodes(cartpole_policy(), None, episodes)
    assert [len(call.args[1]) for call in fused.call_args_list[:2]] == [2, 1]
    assert_array_equal(joined.actions, alone.actions)
    assert_allclose(joined.effect.linf, alone.effect.linf, atol=1e-6)
    assert_allclose(joined.measured.grad_norm, alone.measured.grad_norm, rtol=1e-4, atol=1e-7)
