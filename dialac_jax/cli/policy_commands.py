"""The commands for a user's own agent and recordings: import, info, record, calibrate, check."""

import collections
import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dialac_jax import files
from dialac_jax.agent.agent import Q_VALUES
from dialac_jax.agent.pixels import GREY_LEVELS
from dialac_jax.analysis.scores import score_lines
from dialac_jax.detection import Monitor, Verdict, calibrate, detect, load_monitor, save_monitor
from dialac_jax.detection.recordings import open_recordings
from dialac_jax.envs.resolve import pair_up
from dialac_jax.errors import DialacError, check_range
from dialac_jax.files import PathLike
from dialac_jax.play.episode import Episode
from dialac_jax.play.rollout import rollout
from dialac_jax.play.subject import subject_of
from dialac_jax.policy.file import save_policy
from dialac_jax.policy.graph import Graph
from dialac_jax.policy.history import provenance
from dialac_jax.policy.network import Architecture
from dialac_jax.policy.policy import Policy
from dialac_jax.stages.conditions import condition, fitting_states, read_conditions
from dialac_jax.terminal import progress_bar

_CHECK_GAMES = 8
_EPISODES_AT_ONCE = 16


def refuse_to_overwrite(path: PathLike) -> Path:
    if (path := Path(path).expanduser()).exists():
        raise DialacError(f"{path} exists already. Choose another name, or delete it first.")
    return path


def outline(policy: Policy) -> str:
    """A policy in a few lines."""
    facts = {
        "policy": f"{policy.name} ({policy.digest()})",
        "game": policy.game or "not recorded",
        "maps": f"{policy.obs_shape} to {'Q' if policy.outputs == Q_VALUES else 'logits'} of "
        f"{policy.actions} actions",
        "network": _layers(policy.architecture),
        "weights": f"{sum(array.size for array in policy.weights.values()):,}",
    }
    if policy.obs.is_image:
        settings = policy.preprocessing.stored().items()
        facts["frames"] = ", ".join(f"{name} {value}" for name, value in settings)
    lines = [f"{name:9}{fact}" for name, fact in facts.items()]
    return "\n".join([*lines, *provenance(policy.history)])


def _layers(design: Architecture | Graph) -> str:
    if isinstance(design, Graph):
        counts = collections.Counter(node.operator for node in design.nodes)
        return ", ".join(f"{count} {operator}" for operator, count in counts.items())
    layers = [f"conv {n} x {size}x{size} / {stride}" for n, size, stride in design.convolutions]
    layers += [f"dense {width}" for width in design.shared]
    head = f"{design.head} head"
    head += f" with hidden {', '.join(map(str, design.stream))}" if design.stream else ""
    head += f" over {len(design.support)} atoms" if design.support else ""
    return ", ".join([*layers, head, *(f"{k} {x}" for k, x in design.later_fields().items())])


def import_policy(policy: Policy, out: PathLike) -> Iterator[str]:
    """Writes our policy file. Plays first, where the game is known, so that a misread shows."""
    out = refuse_to_overwrite(out)
    yield outline(policy)
    if policy.game:
        own, chance = (
            rollout(policy, episodes=_CHECK_GAMES, epsilon=e, measure=None).scores
            for e in (0.01, 1.0)
        )
        yield from score_lines(own, chance, policy.history)
    else:
        yield "It has not been played, as its game is unknown. Give --game to check its score."
    save_policy(policy, out)
    yield f"Wrote {out}"


def record(
    policy: Policy,
    out: PathLike,
    episodes: int,
    max_steps: int,
    perturbation: str | None,
    **options: Any,
) -> list[Path]:
    """Saves what the agent saw, as one .npy file for each episode. Perturbed images are rounded."""
    check_range("episodes", episodes, 1, whole=True)
    paths = [refuse_to_overwrite(Path(out) / f"episode-{i:04}.npy") for i in range(episodes)]
    agent, env = pair_up(policy, None)
    image, max_steps = agent.spec.is_pixels, min(max_steps, env.max_steps)
    if perturbation:
        (chosen,) = read_conditions({perturbation: condition(perturbation, uint8=image)})
        options["perturbation"] = chosen.made_for(
            agent, lambda: fitting_states(subject_of(agent, env, {}), Episode(max_steps=max_steps))
        )
    with progress_bar("record", episodes * max_steps) as bar:
        for first in range(0, episodes, _EPISODES_AT_ONCE):
            batch = paths[first : first + _EPISODES_AT_ONCE]
            options |= {
                "episodes": len(batch),
                "first_episode": first,
                "max_steps": max_steps,
                "progress": bar.update,
            }
            trace = rollout(agent, env, keep_obs=True, measure=None, **options)
            for path, obs in zip(batch, trace.obs or [], strict=True):
                is_rounded, content = image and perturbation, io.BytesIO()
                np.save(content, np.rint(obs * GREY_LEVELS).astype(np.uint8) if is_rounded else obs)
                files.write_atomically(path, content.getvalue())
    return paths


def calibrate_on(policy: Policy, clean: Sequence[PathLike], false_alarm_rate: float) -> Monitor:
    return calibrate(policy, open_recordings(clean, policy.obs), false_alarm_rate)


def write_monitor(
    policy: Policy, clean: Sequence[PathLike], false_alarm_rate: float, out: PathLike
) -> Monitor:
    out = refuse_to_overwrite(out)
    monitor = calibrate_on(policy, clean, false_alarm_rate)
    save_monitor(monitor, out)
    return monitor


def check(
    policy: Policy,
    suspects: Sequence[PathLike],
    monitor: PathLike | None,
    clean: Sequence[PathLike],
    false_alarm_rate: float,
) -> dict[str, Verdict]:
    """A verdict for each suspect episode, by a saved monitor or one calibrated on `clean`."""
    recordings = open_recordings(suspects, policy.obs)
    ready = load_monitor(monitor) if monitor else calibrate_on(policy, clean, false_alarm_rate)
    return {recording.name: detect(ready, policy, recording) for recording in recordings}
