"""The checks of the theory and the controls, on the sampled states of one episode."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dialac_jax.agent.agent import Agent
from dialac_jax.agent.layers import kernel_constants
from dialac_jax.batching import map_states
from dialac_jax.files import Arrays, Json
from dialac_jax.geometry import theory
from dialac_jax.geometry.quantities import Probe, gradients, l2_norm, probe
from dialac_jax.perturbation import nearest_valid
from dialac_jax.play.subject import Subject
from dialac_jax.policy.network import QNetwork
from dialac_jax.policy.policy import network_agent
from dialac_jax.results import traces
from dialac_jax.statistics.intervals import known

CORNERS = (2, 4, 8)  # A segment, and two sizes of simplex.
FACTORS = (0.1, 10, 100)
ASCENT_SHARE = 0.1  # The path's length, over the usual distance between two sampled states.
_SIMPLICES, _POINTS = 32, 3
_FLAT = 1e-5  # A gap under this share of the mean Ω is rounding.
_SMALL_BATCH = 4  # Each row holds several states, or a gradient for each action.


def convexity(
    agent: Agent, states: np.ndarray, probed: Probe, rng: np.random.Generator, prefix: str = ""
) -> Arrays:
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
            gaps = map_states(_gap, agent, *rows, batch_size=_SMALL_BATCH) / probed.advantage.mean()
        arrays[f"{prefix}gap_{k}"] = np.float32(gaps).ravel()
    return arrays


def matched_noise(agent: Agent, states: np.ndarray, l2: np.ndarray, key: Array) -> Arrays:
    """Ω and G under Gaussian noise of the norm that a perturbation had at each state."""
    probed = map_states(_noisy, agent, states, l2, np.arange(len(states)), shared=(key,))
    return pair(probed, "noise_")


def clean_checks(
    subject: Subject, states: np.ndarray, count: int, key: Array, rng: np.random.Generator
) -> Arrays:
    """The controls on all the states, and the costlier theory on `count` of them."""
    agent, fresh = subject.agent, _untrained(subject, key)
    probed = map_states(probe, agent, states)
    untrained = map_states(probe, fresh, states)
    arrays = pair(probed, "") | pair(untrained, "untrained_")
    arrays |= convexity(agent, states, probed, rng)
    arrays |= convexity(fresh, states, untrained, rng, "untrained_")
    arrays["slope_grad_norm"] = map_states(_advantage_grad_norm, agent, states)
    for factor in FACTORS:
        scaled = map_states(_scaled, agent, states, shared=(np.float32(factor),))
        arrays[f"times_{factor}_grad_norm"] = scaled.grad_norm

    few = states[traces.evenly_spaced(np.array([len(states)]), count, len(states))[0]]
    arrays |= map_states(theory.proximity, agent, few, batch_size=_SMALL_BATCH)._asdict()
    moves = np.linalg.norm(
        np.diff(agent.spec.floats(states), axis=0).reshape(-1, states[0].size), axis=1
    )
    length = ASCENT_SHARE * np.median(moves[moves > 0]) if moves.any() else 0
    arrays["ascent"] = map_states(
        theory.steepest_ascent, agent, few, np.full(len(few), length, np.float32)
    )
    return arrays


def theory_rows(arrays: Arrays) -> list[Json]:
    """What a trace of `clean_checks` says about each episode."""
    own = traces.series(arrays)
    variants = {
        "spearman": own,
        "untrained_spearman": traces.series(arrays, "untrained_"),
        "nonzero_spearman": own._replace(mask=own.mask & (own.grad_norm > 0)),
    }
    for name in ("slope", *(f"times_{factor}" for factor in FACTORS)):
        variants[f"{name}_spearman"] = own._replace(grad_norm=arrays[f"{name}_grad_norm"])
    columns = {name: traces.rank_correlations(pairs) for name, pairs in variants.items()}
    rows = []
    for i in range(len(arrays["steps"])):
        # Padding, and states where the advantage stream is dead, have no direction to compare.
        live = arrays["advantage_grad_norm"][i] > 0
        at = {name: arrays[name][i][live] for name in (*theory.Proximity._fields, "ascent")}
        growth = at["ascent"][:, -1] / at["ascent"][:, 0]
        with np.errstate(invalid="ignore", divide="ignore"):
            tightness = known(at["distance"] / at["bound"])
        row = {name: column[i].item() for name, column in columns.items()} | {
            "identity_error": _over(np.max, at["identity_error"]),
            "unevenness": _over(np.median, at["unevenness"]),
            "tightness": _over(np.median, tightness),
            "relative_distance": _over(np.median, at["distance"] / at["advantage_grad_norm"]),
            "ascent_growth": _over(np.median, growth),
            "ascent_rising_share": _over(np.mean, growth > 1 + _FLAT),
        }
        gaps = convexity_cells(arrays, i) | convexity_cells(arrays, i, "untrained_")
        rows.append({"episode": i} | row | gaps)
    return rows


def control_cells(arrays: Arrays) -> list[Json]:
    """The controls that a condition's trace holds, for each episode. Others are None."""
    columns = {
        f"{name}_spearman": traces.rank_correlations(traces.series(arrays, f"{name}_")).tolist()
        if f"{name}_advantage" in arrays
        else [None] * len(arrays["steps"])
        for name in ("noise", "replayed")
    }
    return [
        {name: column[i] for name, column in columns.items()} | convexity_cells(arrays, i)
        for i in range(len(arrays["steps"]))
    ]


def convexity_cells(arrays: Arrays, episode: int, prefix: str = "") -> Json:
    """The mean gap, and the share of points under the chord. Points on it count for neither."""
    cells: Json = {}
    for k in CORNERS:
        name = f"{prefix}gap_{k}"
        gaps = arrays[name][episode] if name in arrays else np.zeros(0)
        gaps = gaps[np.abs(gaps) > _FLAT]
        cells |= {name: _over(np.mean, gaps), f"{prefix}convex_{k}": _over(np.mean, gaps > 0)}
    return cells


def _over(reduce: Callable[[np.ndarray], Any], values: np.ndarray) -> float | None:
    return float(reduce(values)) if len(values) else None


def pair(probed: Probe, prefix: str) -> Arrays:
    return {f"{prefix}{name}": getattr(probed, name) for name in ("advantage", "grad_norm")}


def _untrained(subject: Subject, key: Array) -> Agent:
    """Our network with fresh weights. Anyone else's has the entries of each kernel shuffled."""
    agent, ours = subject.agent, subject.policy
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


def _advantage_grad_norm(agent: Agent, obs: Array) -> Array:
    return l2_norm(gradients(agent, obs).advantage)
