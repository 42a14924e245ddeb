"""The trace behind the report's player: one stretch of play, clean and perturbed."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array

from dialac_jax.agent.agent import Agent
from dialac_jax.agent.pixels import to_uint8
from dialac_jax.batching import map_states
from dialac_jax.geometry.quantities import gradients, probe
from dialac_jax.play.loop import play
from dialac_jax.play.subject import Subject
from dialac_jax.play.trace import Played
from dialac_jax.results.traces import Film, Shots
from dialac_jax.stages.evaluate.recipes import Computing, Sample
from dialac_jax.stages.treatment import Treatment
from dialac_jax.workers import Advance

_LATEST_START = 400  # Past a game's opening, where little happens.
_COLOURS = 3


@dataclasses.dataclass(frozen=True)
class Filming(Computing):
    sample: Sample
    treatment: Treatment
    steps: int
    share: float
    threat: str

    def compute(self, indices: range, advance: Advance) -> Film:
        subject, whole = self.sample.subject, self.sample.episode(0)
        assert whole.known_actions is not None
        start = min(_LATEST_START, len(whole.known_actions) // 2)
        filmed = np.arange(start + self.steps) >= start
        clean = dataclasses.replace(whole, max_steps=len(filmed), keep_obs=filmed)
        perturbed = dataclasses.replace(
            clean,
            known_actions=whole.known_actions[:start],
            start_step=start,
            perturbation=self.treatment.perturbation,
            share=self.share,
            threat=self.threat,
        )
        # Measuring afterwards spares the opening, and one program then serves every film.
        before, after = play(
            subject.agent, subject.env, [clean, perturbed], None, lambda _: advance(0)
        )
        actions = after.moves.actions
        replay = dataclasses.replace(
            clean, replay=actions, known_actions=actions, max_steps=len(actions)
        )
        (replayed,) = play(subject.agent, subject.env, [replay], None)

        def shots(side: Played) -> Shots:
            frames, shades = subject.agent.spec.floats(side.obs), _shades(subject)
            measured = map_states(_shot, subject.agent, frames, shared=(shades,))
            return Shots(played=side.moves.actions[start:], **measured)

        return Film(np.array(start), shots(before), shots(after), shots(replayed).action)


def _shades(subject: Subject) -> np.ndarray:
    """How bright each channel is drawn: a stack's newest, or a shade for each kind of thing."""
    channels = len(subject.agent.spec.planes(np.empty(subject.agent.spec.shape)))
    if subject.env.stack > 1:
        return np.eye(channels, dtype=np.float32)[-1]
    if channels == _COLOURS:
        return np.ones(channels, np.float32)
    return np.linspace(1, 0.4, channels, dtype=np.float32)


def _shot(agent: Agent, shades: Array, obs: Array) -> dict[str, Array]:
    probed, planes = probe(agent, obs), agent.spec.planes
    saliency = jnp.abs(planes(gradients(agent, obs).loss)).sum(0)
    return {
        "frame": to_uint8(jnp.max(planes(agent.floats(obs)) * shades[:, None, None], axis=0)),
        "saliency": to_uint8(saliency / jnp.maximum(saliency.max(), 1e-30)),
        "action": probed.action,
        "advantage": probed.advantage,
        "grad_norm": probed.grad_norm,
    }
