"""The checks of the theory and the controls, on the sampled states of one episode."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dialac_jax.agent.agent import Agent
from dialac_jax.agent.layers import kernel_constants
from dialac_jax.batch_sizes import batch_sizes
from dialac_jax.batching import map_states
from dialac_jax.files import Json
from dialac_jax.geometry import theory
from dialac_jax.geometry.quantities import Probe, gradients, l2_norm, probe
from dialac_jax.perturbation import nearest_valid
from dialac_jax.play.episode import Episode
from dialac_jax.play.loop import play
from dialac_jax.play.subject import Subject
from dialac_jax.policy.network import QNetwork
from dialac_jax.policy.policy import network_agent
from dialac_jax.results.records import CORNERS, FACTORS
from dialac_jax.results.traces import Examined, Named, Pair, evenly_spaced

ASCENT_SHARE, _ASCENT_STEPS_APART, _ASCENT_SPAN = 0.1, 8, 1000
_SIMPLICES, _POINTS = 32, 3


def convexity(agent: Agent, states: np.ndarray, probed: Probe, rng: np.random.Generator) -> Named:
    """Gaps at random points between states that share their best action, over the mean Ω."""
    arrays, actions = {}, np.asarray(probed.action)
    for k in CORNERS:
        anchors = np.flatnonzero(np.bincount(actions)[actions] >= k)
        groups = np.array(
            [
                rng.choice(np.flatnonzero(actions == actions[anchor]), k, replace=False)
                for anchor in rng.permutation(anchors)[:_SIMPLICES]
            ]
        )
        gaps = np.zeros(0, np.float32)
        if len(groups) and probed.advantage.any():
            weights = np.float32(rng.dirichlet(np.ones(k), (len(groups), _POINTS)))
            rows = states[groups[:, 0]], states[groups[:, 1:]], weights
            gaps = map_states(_gap, agent, *rows, batch_size=batch_sizes().heavy)
            gaps = gaps / probed.advantage.mean()
        arrays[str(k)] = np.float32(gaps).ravel()
    return arrays


def matched_noise(agent: Agent, states: np.ndarray, l2: np.ndarray, key: Array) -> Pair:
    """Ω and G under Gaussian noise of the norm that a perturbation had at each state."""
    return pair(map_states(_noisy, agent, states, l2, np.arange(len(states)), shared=(key,)))


def clean_checks(
    subject: Subject,
    count: int,
    path: float,
    states: np.ndarray,
    key: Array,
    rng: np.random.Generator,
) -> Examined:
    """The controls on all the states, and the costlier theory on `count` of them.

    `path` is the length of steepest ascent.
    """
    agent, fresh = subject.agent, _untrained(subject, key)
    probed, untrained = map_states(probe, agent, states), map_states(probe, fresh, states)
    few = states[evenly_spaced(np.array([len(states)]), count, len(states))[0]]
    slope, active_units = map_states(slope_and_active_units, agent, states)
    return Examined(
        steps=np.array(len(states)),
        advantage=probed.advantage,
        grad_norm=probed.grad_norm,
        gaps=convexity(agent, states, probed, rng),
        untrained=pair(untrained, convexity(fresh, states, untrained, rng)),
        slope_grad_norm=slope,
        active_units=active_units,
        rescaled={
            str(factor): map_states(_scaled, agent, states, shared=(np.float32(factor),)).grad_norm
            for factor in FACTORS
        },
        ascent=map_states(theory.steepest_ascent, agent, few, np.full(len(few), path, np.float32)),
        **map_states(theory.proximity, agent, few, batch_size=batch_sizes().heavy)._asdict(),
    )


def ascent_length(subject: Subject, episode: Episode) -> float:
    """A share of the usual distance between states of this episode that are some steps apart."""
    keep = np.arange(_ASCENT_SPAN) % _ASCENT_STEPS_APART == 0
    opening = min(episode.max_steps or _ASCENT_SPAN, _ASCENT_SPAN)
    sampled = dataclasses.replace(episode, max_steps=opening, keep_obs=keep)
    (played,) = play(subject.agent, subject.env, [sampled], measure=None)
    states = subject.agent.spec.floats(played.obs).reshape(len(played.obs), -1)
    moves = np.linalg.norm(np.diff(states, axis=0), axis=1)
    return ASCENT_SHARE * float(np.median(moves[moves > 0])) if moves.any() else 0.0


def pair(probed: Probe, gaps: Named | None = None) -> Pair:
    omega, g = np.asarray(probed.advantage), np.asarray(probed.grad_norm)
    return Pair(advantage=omega, grad_norm=g, gaps=gaps or {})


def _untrained(subject: Subject, key: Array) -> Agent:
    """Our network with fresh weights. Anyone else's has the entries of each kernel shuffled."""
    agent, ours = subject.agent, subject.own_network
    if ours:
        # The mean frame stays, since training never changes it.
        fresh = {name: x for name, x in _initial(ours.network, key).items() if name != "mean_frame"}
        return agent.replace(params=network_agent(ours.network, ours.params | fresh).params)
    rng, constants = np.random.default_rng(jax.random.key_data(key).tolist()), list(agent.params)
    for i in kernel_constants(agent.program):
        kernel = np.asarray(constants[i])
        constants[i] = jnp.asarray(rng.permutation(kernel.ravel()).reshape(kernel.shape))
    return agent.replace(params=tuple(constants))


@functools.partial(jax.jit, static_argnums=0)
def _initial(network: QNetwork, key: Array) -> Json:
    return network.initial_params(key)


def _gap(agent: Agent, first: Array, others: Array, weights: Array) -> Array:
    return theory.convexity_gap(agent, jnp.concatenate([first[None], others]), weights)


def _noisy(agent: Agent, key: Array, obs: Array, l2: Array, index: Array) -> Probe:
    direction = jax.random.normal(jax.random.fold_in(key, index), obs.shape, agent.dtype)
    return probe(
        agent, nearest_valid(agent, agent.floats(obs) + l2 * direction / l2_norm(direction))
    )


def _scaled(agent: Agent, factor: Array, obs: Array) -> Probe:
    return probe(theory.rescaled(agent, factor), obs)


def slope_and_active_units(agent: Agent, obs: Array) -> tuple[Array, Array]:
    last_hidden = jnp.array(agent.activations(obs).hidden[-1:])
    return l2_norm(gradients(agent, obs).advantage), jnp.count_nonzero(last_hidden)
