"""Fits a monitor on clean episodes, so that a stated share of clean episodes raises an alarm.

Consecutive frames are dependent, so the unit is the whole episode. A third of the episodes
describes clean play. The rest set each signal's spread and the threshold, by conformal prediction.
"""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dialac_jax.agent.agent import Agent, AgentLike, agent_for
from dialac_jax.agent.spec import shape_of
from dialac_jax.batching import join_rows, map_states
from dialac_jax.detection.detector import Detector
from dialac_jax.detection.monitor import (
    DETECTORS,
    OURS,
    Monitor,
    Steps,
    digest_of,
    follow,
    read_in_chunks,
)
from dialac_jax.detection.recording import Recording, as_recordings, check_actions
from dialac_jax.errors import DialacError, check_choice, check_range

MIN_FITTING_EPISODES = 4
CLIP_STEPS = 16
FITTING_STEPS = 12_288  # The most that the clips hold together,
_FITTING_NUMBERS = 350e6  # and the most entries of their observations.
_FITTING_STATES = 3072
_COPIES_BY_CHANCE = 0.15  # Short episodes of a game with few starts do repeat each other.
# One game in which the agent gets stuck can score 30. As the threshold, that would blind every
# signal, so the threshold may go one rank down to stay under this.
_OFF_THE_SCALE = 2.0
_NOT_FINITE = (
    "The clean episodes give values that are not finite, so nothing can be calibrated on them."
)


class NothingToMonitor(DialacError):
    """The policy does not respond to its input."""


class Summary(NamedTuple):
    """Of one clean episode: each signal's mean and its peak."""

    steps: int
    means: dict[str, float]
    peaks: dict[str, float]


def calibrate(
    q_fn: AgentLike,
    clean_episodes: Any,
    false_alarm_rate: float = 0.05,
    *,
    detector: str | Detector = OURS,
) -> Monitor:
    """Learns what clean play looks like to this policy. It reads an episode at a time.

    Args:
        clean_episodes: `Recording`s, a `Trace` with its observations, or bare arrays of
            (steps, *observation shape). A dict's keys name them in messages. Whole games are
            best. A rate of 0.05 needs 23, and 60 are better.
        false_alarm_rate: the chance that a further clean episode raises an alarm at any step.
        detector: a name in `DETECTORS`, or your own.
    """
    if isinstance(detector, str):
        check_choice("detector", detector, DETECTORS)
    name, parts = (
        (detector, DETECTORS[detector]) if isinstance(detector, str) else ("own", detector)
    )
    names = list(clean_episodes) if isinstance(clean_episodes, Mapping) else None
    episodes = as_recordings(clean_episodes.values() if names is not None else clean_episodes)
    _check_alike(episodes, false_alarm_rate)
    checksums = list(map(_unpadded_checksums, names or itertools.count(), episodes))
    episodes = _distinct(episodes, checksums, false_alarm_rate)
    fitting = fitting_count(len(episodes), false_alarm_rate)
    agent = agent_for(q_fn, episodes[0].obs[:1], batched=True)
    clips = clips_of(agent, episodes[:fitting])
    outline = describe_clean_play(agent, clips, name, parts, false_alarm_rate)
    summaries = [
        summarise(outline, read_in_chunks(outline, agent, episode))
        for episode in episodes[fitting:]
    ]
    return set_threshold(outline, summaries).replace(policy_digest=digest_of(q_fn, agent))


def _episodes_needed(false_alarm_rate: float) -> int:
    check_range("false_alarm_rate", false_alarm_rate, 1e-4, 0.5)
    return math.ceil(1 / false_alarm_rate - 1e-9) - 1 + MIN_FITTING_EPISODES


def fitting_count(episodes: int, false_alarm_rate: float, why: str = "") -> int:
    """How many of the episodes describe clean play. Refuses too few for the rate."""
    if episodes < (needed := _episodes_needed(false_alarm_rate)):
        raise DialacError(
            f"A false-alarm rate of {false_alarm_rate:g} needs at least {needed} clean episodes, "
            f"not {episodes}.{why}"
        )
    for_threshold = needed - MIN_FITTING_EPISODES
    return max(MIN_FITTING_EPISODES, min(episodes // 3, episodes - for_threshold))


def _check_alike(episodes: list[Recording], false_alarm_rate: float) -> None:
    fitting_count(len(episodes), false_alarm_rate)
    if len({shape_of(each.obs)[1:] for each in episodes}) > 1 or min(e.steps for e in episodes) < 1:
        raise DialacError(
            "Each clean episode must be an array of (steps, *observation shape), "
            "with one step or more."
        )
    for field in ("actions", "rewards"):
        if 0 < (count := sum(getattr(e, field) is not None for e in episodes)) < len(episodes):
            raise DialacError(
                f"Only {count} of the {len(episodes)} clean episodes have {field}. "
                "Give them for all or for none."
            )


def _unpadded_checksums(name: object, episode: Recording) -> np.ndarray:
    sums = episode.checksums()
    blank = np.argmax(sums[::-1] != sums[-1])
    if blank > 1 and not np.any(episode.obs[episode.steps - 1 :]):
        raise DialacError(
            f"The clean episode {name} ends in {blank} steps of zeros, which look like padding. "
            "Cut each episode to its own length."
        )
    return sums


def _distinct(
    episodes: list[Recording], checksums: list[np.ndarray], false_alarm_rate: float
) -> list[Recording]:
    """Without any that is a copy of another, or of its start."""
    # In sorted order, whatever starts another episode comes right before one that it starts.
    played = [sums.tobytes() for sums in checksums]
    order = sorted(range(len(episodes)), key=lambda i: (played[i], -i))
    copies = {i for i, then in itertools.pairwise(order) if played[then].startswith(played[i])}
    if len(copies) <= _COPIES_BY_CHANCE * len(episodes):
        return episodes
    why = f" {len(copies)} more are copies of these. Record them with another seed."
    fitting_count(len(episodes) - len(copies), false_alarm_rate, why)
    return [episode for i, episode in enumerate(episodes) if i not in copies]


def clips_of(agent: Agent, episodes: Sequence[Recording]) -> list[Recording]:
    """Short runs of steps, evenly spaced, in memory."""
    most = min(FITTING_STEPS, _FITTING_NUMBERS / math.prod(agent.spec.shape))
    for episode in episodes:
        check_actions(episode.actions, agent.actions)
    starts = [(each, t) for each in episodes for t in range(0, each.steps, CLIP_STEPS)]
    count = min(len(starts), math.ceil(most / CLIP_STEPS))
    chosen = (starts[i] for i in np.linspace(0, len(starts) - 1, count).round().astype(int))
    parts = (episode.part(t, t + CLIP_STEPS) for episode, t in chosen)
    clips = [part._replace(obs=np.array(part.obs)) for part in parts]
    if len({clip.obs.dtype == np.uint8 for clip in clips}) > 1:
        return [clip._replace(obs=agent.spec.floats(clip.obs)) for clip in clips]
    return clips


def describe_clean_play(
    agent: Agent, clips: Sequence[Recording], name: str, parts: Detector, false_alarm_rate: float
) -> Monitor:
    """A monitor that can take readings, but has no threshold and names no policy yet."""
    stride = -(-sum(clip.steps for clip in clips) // _FITTING_STATES)
    states = np.concatenate([clip.obs[::stride] for clip in clips])
    if states.dtype != np.uint8 and not all(np.isfinite(clip.obs).all() for clip in clips):
        raise DialacError(_NOT_FINITE)
    agent.spec.check(states, batched=True)
    q = map_states(Agent.__call__, agent, states[:: -(-len(states) // 256)])
    if np.all(q == q[0]):
        raise NothingToMonitor(
            "The Q-values never change in the clean episodes, so no change could be told from them."
        )
    reference = parts.fit(agent, states)
    if parts.history:
        reference |= parts.history.fit(agent, clips)
    return Monitor(
        reference=jax.tree.map(jnp.asarray, reference),
        usual={},
        spread={},
        threshold=jnp.array(jnp.inf),
        detector=name,
        parts=parts,
        obs=agent.spec,
        steps=0,
        false_alarm_rate=false_alarm_rate,
        policy_digest=None,
    )


def summarise(outline: Monitor, chunks: Iterable[Steps]) -> Summary:
    state, parts = None, []
    for steps in chunks:
        state, followed = follow(outline, steps, state)
        if np.isposinf(followed.scores).any():
            raise DialacError(_NOT_FINITE)
        parts.append(followed.signals)
    signals = join_rows(parts)
    assert state is not None
    return Summary(int(state.step), jax.tree.map(np.mean, signals), jax.tree.map(np.max, signals))


def set_threshold(
    outline: Monitor, summaries: Sequence[Summary], without: Sequence[str] = ()
) -> Monitor:
    """Completes a monitor from episodes that did not describe clean play.

    A signal's spread is its highest peak in them. An episode is scored against the spreads that
    the others give, and the threshold is a rank among those scores which a further episode exceeds
    with the chosen probability at most. So a signal that a rare screen sets off widens its own
    spread, and leaves the other signals as keen as they were.

    Args:
        without: signals to silence, to learn what they are worth.
    """
    names = sorted(summaries[0].peaks)
    usual = np.mean([[each.means[name] for name in names] for each in summaries], axis=0)
    rises = np.array([[each.peaks[name] for name in names] for each in summaries]) - usual
    least = np.array([np.inf if x in without else outline.parts.least_spread(x) for x in names])
    scores = np.sort([0, *_scores_against_others(rises, least)])
    rank = math.ceil((len(rises) + 1) * (1 - outline.false_alarm_rate) - 1e-9)
    # Games repeat screens, so peaks tie. The hair keeps rounding from breaking a tie into an alarm.
    threshold = max(scores[rank - 1], min(scores[rank], _OFF_THE_SCALE), 0) + 1e-3
    spread = np.maximum(rises.max(0), least / min(threshold, 1))
    lengths = [each.steps for each in summaries]
    return outline.replace(
        usual=dict(zip(names, jnp.float32(usual), strict=True)),
        spread=dict(zip(names, jnp.float32(spread), strict=True)),
        threshold=jnp.float32(threshold),
        # A few long episodes among short ones say too little of the late steps.
        steps=int(min(np.quantile(lengths, 0.9, method="lower"), 2 * np.median(lengths))),
    )


def _scores_against_others(rises: np.ndarray, least: np.ndarray) -> np.ndarray:
    """From (episodes, signals): each episode's largest ratio to the others' highest rise."""
    second, highest = np.sort(np.vstack([np.zeros_like(least), rises]), axis=0)[-2:]
    return np.max(rises / np.maximum(np.where(rises == highest, second, highest), least), axis=1)
