"""The one loop that plays episodes, for evaluation and for every study."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dialac_jax.attacks.driver import run_keyed
from dialac_jax.batching import map_states, stack_padded
from dialac_jax.devices import on_cpu, replicated
from dialac_jax.errors import DialacError, check_choice, check_range
from dialac_jax.geometry.quantities import probe
from dialac_jax.perturbation import Perturbation
from dialac_jax.play import seeds
from dialac_jax.play.environment import Game, Pool, check_plays, find_game
from dialac_jax.policy.policy import Policy, Preprocessing
from dialac_jax.qfunction import QFunction, as_input, as_pytree, full_precision, host_floats

Measure = Callable[[QFunction, Array], Any]

RANKS = {"second": 1, "worst": -1}  # Among the actions, from the best down.

_CPU_BATCH = 8  # Small, because the last episodes of a wave play on with the rest as padding.
_MOST_STEPS = 1_000_000
_CPU_WAVE, _ACCELERATOR_WAVE = 32, 256


class Effect(NamedTuple):
    """What a perturbation did at each step: zero where it was not `applied`."""

    applied: np.ndarray
    flipped: np.ndarray
    l1: np.ndarray
    l2: np.ndarray
    linf: np.ndarray


class Trace(NamedTuple):
    """Episodes of play. Per-step arrays are (episodes, longest), with zeros past each `steps`.

    Attributes:
        scores: the game points of each episode.
        steps: its length.
        capped: whether `max_steps` ended it, rather than the game.
        actions: the action played, which is a random one with probability ε.
        rewards: the points that followed it.
        life_lost: whether the game then reported a lost life.
        greedy: whether the action was the greedy one.
        measured: what `measure` returned for the observation that the agent saw: a `Probe`.
        effect: None without a perturbation.
        obs: with `keep_obs`, one (steps, *observation shape) array for each episode. It holds the
            emulator's own values, or floats under a perturbation.
    """

    scores: np.ndarray
    steps: np.ndarray
    capped: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    life_lost: np.ndarray
    greedy: np.ndarray
    measured: Any
    effect: Effect | None
    obs: list[np.ndarray] | None

    @property
    def mask(self) -> np.ndarray:
        """True at the steps that were played."""
        return np.arange(self.actions.shape[1]) < self.steps[:, None]


class _Plan(NamedTuple):
    """One episode's luck, drawn beforehand so that it depends on no other episode."""

    emulator_seed: int
    key_word: int
    max_steps: int
    fixed_action: np.ndarray  # -1 where the policy chooses.
    rank: np.ndarray  # Of the action that it then chooses: 0 is the best.
    perturb: np.ndarray
    keep: np.ndarray


def rollout(
    policy: QFunction,
    game: str | None = None,
    *,
    episodes: int = 8,
    max_steps: int | np.ndarray | None = None,
    seed: int = 0,
    epsilon: float = 0.01,
    perturbation: Perturbation | None = None,
    start_step: int | np.ndarray = 0,
    share: float = 1.0,
    background: Perturbation | None = None,
    modify: str = "second",
    modify_share: float | np.ndarray = 0.0,
    replay: np.ndarray | None = None,
    keep_obs: bool | np.ndarray = False,
    measure: Measure | None = probe,
    purpose: str = "evaluation",
    first_episode: int = 0,
    sticky_probability: float | None = None,
    progress: Callable[[int], object] = lambda steps: None,
) -> Trace:
    """Plays each episode in an environment of its own, so short ones are never favoured.

    Args:
        policy: a `Policy`, or any function from a float observation to Q-values.
        game: in any usual spelling. By default the policy's own.
        episodes: how many. Episode i is the same however many follow it.
        max_steps: the limit in agent steps, for all episodes or for each. By default, whole games.
        seed: picks the episodes, together with `purpose`.
        epsilon: the share of random actions. Without any, episodes would repeat each other.
        perturbation: an attack or a shift. The agent acts on what it returns.
        start_step: the first step that may be perturbed, for all episodes or for each.
        share: the chance that a step from then on is perturbed.
        background: applied at every step, after `perturbation`, as a sensor's noise would be.
        modify: "second" or "worst": the action to take instead of the best.
        modify_share: the chance of that at each step, for all episodes or for each.
        replay: actions of (episodes, steps) to play, whatever the policy would do.
        keep_obs: whether to keep what the agent saw: 28 KB a step, or 113 KB as floats. An array
            of (episodes, steps) picks the steps to keep.
        measure: a function of the policy and one observation, or None to play only.
        purpose: "evaluation", "calibration", "training" or "validation". They share no episode.
        first_episode: the index of the first episode, to go on where another call stopped.
        sticky_probability: of a frame repeating the last action. By default the policy's own.
        progress: hears how many of the steps that `max_steps` allows are newly behind.
    """
    found = _game_for(policy, game)
    check_range("episodes", episodes, 1, whole=True)
    check_range("epsilon", epsilon, 0, 1)
    check_range("share", share, 0, 1)
    limits = np.broadcast_to(found.max_steps if max_steps is None else max_steps, episodes)
    starts = np.broadcast_to(start_step, episodes)
    for limit in (limits.min(), longest := limits.max().item()):
        check_range("max_steps", np.asarray(limit).item(), 1, _MOST_STEPS, whole=True)
    check_range("start_step", starts.min().item(), 0, whole=True)
    check_choice("modify", modify, RANKS)
    modified = np.broadcast_to(modify_share, episodes)
    for chance in (modified.min(), modified.max()):
        check_range("modify_share", chance.item(), 0, 1)
    if replay is not None:
        _check_replay(replay, episodes, longest, found)
    keeps = np.broadcast_to(keep_obs, (episodes, longest))
    preprocessing = getattr(policy, "preprocessing", Preprocessing())
    if sticky_probability is not None:
        preprocessing = dataclasses.replace(preprocessing, sticky_probability=sticky_probability)

    def plan(i: int) -> _Plan:
        emulator_seed, rng = seeds.stream(seed, purpose, first_episode + i)
        key_word = int(rng.integers(1 << 32))
        explore, action, perturb = rng.random((longest, 3)).T
        fixed = np.where(explore < epsilon, (action * found.actions).astype(np.int32), -1)
        fixed = fixed if replay is None else replay[i]
        rank = RANKS[modify] * (rng.spawn(1)[0].random(longest) < modified[i])
        perturb = (perturb < share) & (np.arange(longest) >= starts[i])
        return _Plan(emulator_seed, key_word, limits[i], fixed, rank, perturb, keeps[i])

    played: list[_Episode] = []
    wave = _CPU_WAVE if on_cpu() else _ACCELERATOR_WAVE
    batch_size = min(_CPU_BATCH if on_cpu() else wave, episodes)
    agent = _Agent(replicated(as_pytree(policy)), measure, perturbation, background, batch_size)
    for first in range(0, episodes, wave):
        plans = [plan(i) for i in range(first, min(first + wave, episodes))]
        pool = Pool(found, [p.emulator_seed for p in plans], longest, preprocessing)
        played += _play(pool, agent, plans, progress)
    padded = stack_padded([episode.rows for episode in played])
    return Trace(
        padded.rewards.sum(1, dtype=np.float64),
        np.array([len(episode.rows.actions) for episode in played]),
        np.array([episode.capped for episode in played]),
        *padded,
        obs=[episode.obs for episode in played] if keeps.any() else None,
    )


def _game_for(policy: QFunction, name: str | None) -> Game:
    if not (name := name or getattr(policy, "game", None)):
        raise DialacError("This policy does not record its game, so name one.")
    game = find_game(name)
    if isinstance(policy, Policy):
        check_plays(policy, game)
    elif (shape := jax.eval_shape(policy, jnp.zeros(game.obs_shape)).shape) != (game.actions,):
        raise DialacError(f"{game.name} has {game.actions} actions, but Q has shape {shape}.")
    return game


def _check_replay(actions: np.ndarray, episodes: int, steps: int, game: Game) -> None:
    if actions.ndim != 2 or len(actions) != episodes or actions.shape[1] < steps:
        raise DialacError(
            f"replay must hold {episodes} episodes of {steps} steps, not shape {actions.shape}. "
            "Give the `steps` of its trace as max_steps."
        )
    for action in (actions.min(), actions.max()):
        check_range("A replayed action", action.item(), 0, game.actions - 1, whole=True)


class _Row(NamedTuple):
    """One step of the episodes still playing, or all the steps of one episode."""

    actions: np.ndarray
    rewards: np.ndarray
    life_lost: np.ndarray
    greedy: np.ndarray
    measured: Any
    effect: Effect | None


class _Episode(NamedTuple):
    rows: _Row
    capped: bool
    obs: np.ndarray


@dataclasses.dataclass(frozen=True)
class _Agent:
    policy: QFunction
    measure: Measure | None
    perturbation: Perturbation | None
    background: Perturbation | None
    batch_size: int

    def see(
        self, obs: np.ndarray, applied: np.ndarray, key_data: np.ndarray
    ) -> tuple[np.ndarray, Effect | None]:
        seen, effect = self._perturb(obs, applied, key_data)
        if self.background:
            seen = np.asarray(
                run_keyed(self.background, ~key_data, self.policy, seen, self.batch_size).obs
            )
        return seen, effect

    def _perturb(
        self, obs: np.ndarray, applied: np.ndarray, key_data: np.ndarray
    ) -> tuple[np.ndarray, Effect | None]:
        if self.perturbation is None:
            return obs, None
        seen = host_floats(obs)
        effect = Effect(applied, np.zeros_like(applied), *np.zeros((3, len(obs)), np.float32))
        if applied.any():
            out = run_keyed(
                self.perturbation, key_data[applied], self.policy, obs[applied], self.batch_size
            )
            for whole, part in zip((seen, *effect[1:]), out, strict=True):
                whole[applied] = part
        return seen, effect

    def decide(self, seen: np.ndarray) -> tuple[np.ndarray, Any]:
        """Each state's actions from the best down, and what was measured there."""
        q, measured = map_states(
            _looker(self.measure), self.policy, seen, batch_size=self.batch_size
        )
        if np.isnan(q).any():
            raise DialacError("The policy gave Q-values that are NaN, so it has no greedy action.")
        return np.argsort(-q, axis=1, kind="stable"), measured


@functools.lru_cache(maxsize=64)
def _looker(measure: Measure | None) -> Measure:
    """Cached so that `jit` meets the same function again."""

    @full_precision
    def look(policy: QFunction, obs: Array) -> tuple[Array, Any]:
        return policy(as_input(policy, obs)), measure(policy, obs) if measure else None

    return look


def _play(
    pool: Pool, agent: _Agent, plans: list[_Plan], progress: Callable[[int], object]
) -> list[_Episode]:
    """Plays one episode in each environment. One that has ended is never stepped again."""
    _, key_word, max_steps, fixed, rank, perturb, keep = map(np.array, zip(*plans, strict=True))
    live, obs, capped = np.arange(len(plans)), pool.first_obs, np.zeros(len(plans), bool)
    rows: list[_Row] = []
    owners, kept = [], [[] for _ in plans]  # type: ignore[var-annotated]
    while len(live):
        t = len(rows)
        key_data = np.stack([key_word[live], np.full(len(live), t)], axis=1).astype(np.uint32)
        seen, effect = agent.see(obs, perturb[live, t], key_data)
        ranked, measured = agent.decide(seen)
        chosen = ranked[np.arange(len(live)), rank[live, t]]
        actions = np.where(fixed[live, t] < 0, chosen, fixed[live, t]).astype(np.int32)
        pool.send(actions, live)
        for i in np.flatnonzero(keep[live, t]):
            kept[live[i]].append(seen[i].copy())
        step = pool.receive()
        outcome = np.array(step.reward), step.life_lost, actions == ranked[:, 0]
        rows.append(_Row(actions, *outcome, measured, effect))
        owners.append(live)
        capped[live] = ~step.game_over & (t + 1 >= max_steps[live])
        ended = step.game_over | capped[live]
        progress(int(np.where(ended, max_steps[live] - t, 1).sum()))
        live, obs = live[~ended], step.obs[~ended]
    owner = np.concatenate(owners)
    joined = jax.tree.map(lambda *parts: np.concatenate(parts), *rows)
    return [
        _Episode(
            jax.tree.map(operator.itemgetter(owner == i), joined),
            bool(capped[i]),
            np.array(kept.pop(0), seen.dtype).reshape(-1, *seen.shape[1:]),
        )
        for i in range(len(plans))
    ]
