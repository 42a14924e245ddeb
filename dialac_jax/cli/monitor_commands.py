"""The work of `dialac record` and `dialac check`."""

import dataclasses
from pathlib import Path

import numpy as np

from dialac_jax.agent.agent import AgentLike
from dialac_jax.agent.pixels import GREY_LEVELS
from dialac_jax.cli.policy_commands import refuse_to_overwrite
from dialac_jax.detection import Monitor, Recording, Verdict, detect
from dialac_jax.detection.monitor import watched_agent
from dialac_jax.detection.recording_files import origin_of, save_recording
from dialac_jax.errors import DialacError, check_range
from dialac_jax.files import PathLike
from dialac_jax.play.episode import Episode
from dialac_jax.play.loop import play
from dialac_jax.play.subject import Subject
from dialac_jax.provenance import digest
from dialac_jax.stages.conditions import condition, fitting_states, read_conditions
from dialac_jax.terminal import progress_bar

_EPISODES_AT_ONCE = 8
_FITTING_STEPS = 700


def record(
    subject: Subject, out: PathLike, episodes: int, usual: Episode, perturbation: str | None
) -> int:
    """Saves each episode that is not there yet as a .npz file, and returns how many those were."""
    check_range("episodes", episodes, 1, whole=True)
    agent, env = subject.agent, subject.env
    limit = min(usual.max_steps or env.max_steps, env.max_steps)
    origin = digest([subject.identity, usual.seed, limit, perturbation, usual.start_step])
    paths = [Path(out).expanduser() / f"episode-{i:04}.npz" for i in range(episodes)]
    due = [i for i, path in enumerate(paths) if not path.exists() or origin_of(path) != origin]
    for i in due:
        refuse_to_overwrite(paths[i])
    usual, is_rounded = dataclasses.replace(usual, max_steps=limit, keep_obs=True), False
    if perturbation:
        is_rounded = agent.spec.is_pixels
        (chosen,) = read_conditions({perturbation: condition(perturbation, uint8=is_rounded)})
        fitting = Episode(max_steps=min(limit, _FITTING_STEPS))
        made = chosen.made_for(agent, lambda: fitting_states(subject, fitting))
        usual = dataclasses.replace(usual, perturbation=made)
    with progress_bar("record", len(due) * limit) as bar:
        for first in range(0, len(due), _EPISODES_AT_ONCE):
            wave = [dataclasses.replace(usual, index=i) for i in due[first:][:_EPISODES_AT_ONCE]]
            for episode, moves, capped, obs in play(agent, env, wave, None, bar.update):
                seen = np.rint(obs * GREY_LEVELS).astype(np.uint8) if is_rounded else obs
                recording = Recording(seen, moves.actions, moves.rewards)
                save_recording(paths[episode.index], recording, not capped, origin)
    return len(due)


def verdicts_on(
    monitor: Monitor, q_fn: AgentLike, suspects: dict[str, Recording]
) -> dict[str, Verdict]:
    def judged(name: str, recording: Recording) -> Verdict:
        try:
            return detect(monitor, q_fn, recording)
        except DialacError as error:
            raise DialacError(error if name in str(error) else f"{name}: {error}") from None

    watched_agent(monitor, q_fn)  # The wrong policy is no fault of any one recording.
    return {name: judged(name, recording) for name, recording in suspects.items()}
