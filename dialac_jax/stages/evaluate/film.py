"""The trace behind the report's animation: one stretch of play, clean and perturbed."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from dialac_jax.agent.agent import Agent
from dialac_jax.agent.pixels import to_uint8
from dialac_jax.files import Arrays
from dialac_jax.geometry.quantities import gradients, probe
from dialac_jax.play.loop import play
from dialac_jax.stages.conditions import CLEAN, Condition
from dialac_jax.stages.evaluate.jobs import Advance, ComputeJob, Jobs

FILM, PERTURBED = "film", "perturbed"
_LATEST_START = 400  # Past a game's opening, where little happens.
_COLOURS = 3


def film_job(maker: Jobs, c: Condition) -> ComputeJob:
    """Both sides are the first episode, and part ways at the film's first step."""
    length = maker.settings.film_steps

    def compute(advance: Advance) -> Arrays:
        start = min(_LATEST_START, int(maker.workdir.trace(CLEAN)["steps"][0]) // 2)
        timing = {"max_steps": start + length, "start_step": start}
        episodes = maker.episodes(1, **timing)
        episodes += maker.episodes(1, **timing, perturbation=maker.perturbation(c))
        shot = Partial(_shot, _shades(maker))
        arrays = {"start": np.array(start)}
        for side, played in zip(
            (CLEAN, PERTURBED), play(maker.agent, maker.env, episodes, shot), strict=True
        ):
            arrays |= {f"{side}/{name}": x[start:] for name, x in played.moves.measured.items()}
        return arrays

    return ComputeJob(
        FILM, "the animation", maker.condition_inputs(c) | {"steps": length}, 1, compute
    )


def _shades(maker: Jobs) -> np.ndarray:
    """How bright each channel is drawn: a stack's newest, or a shade for each kind of thing."""
    channels = len(maker.agent.spec.planes(np.empty(maker.agent.spec.shape)))
    if maker.env.stack > 1:
        return np.eye(channels, dtype=np.float32)[-1]
    if channels == _COLOURS:
        return np.ones(channels, np.float32)
    return np.linspace(1, 0.4, channels, dtype=np.float32)


def _shot(shades: Array, agent: Agent, obs: Array) -> dict[str, Array]:
    probed, planes = probe(agent, obs), agent.spec.planes
    saliency = jnp.abs(planes(gradients(agent, obs).loss)).sum(0)
    return {
        "frame": to_uint8(jnp.max(planes(agent.floats(obs)) * shades[:, None, None], axis=0)),
        "saliency": to_uint8(saliency / jnp.maximum(saliency.max(), 1e-30)),
        "advantage": probed.advantage,
        "grad_norm": probed.grad_norm,
    }
