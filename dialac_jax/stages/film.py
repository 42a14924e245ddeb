"""The trace behind the report's animation: one stretch of play, clean and perturbed."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from dialac_jax.geometry.quantities import gradients, probe
from dialac_jax.qfunction import QFunction, as_float, to_uint8
from dialac_jax.stages.conditions import CLEAN, Condition
from dialac_jax.stages.jobs import Advance, Job, Jobs
from dialac_jax.stages.workdir import Arrays

FILM, PERTURBED = "film", "perturbed"
_LATEST_START = 400  # Past a game's opening, where little happens.


def film_job(maker: Jobs, c: Condition) -> Job:
    """Both sides are the first episode, and part ways at the film's first step."""
    length = maker.settings.film_steps

    def compute(advance: Advance) -> Arrays:
        start = min(_LATEST_START, int(maker.workdir.trace(CLEAN)["steps"][0]) // 2)
        arrays = {"start": np.array(start)}
        for side, perturbation in ((CLEAN, None), (PERTURBED, maker.perturbation(c))):
            trace = maker.play(
                episodes=1,
                max_steps=start + length,
                perturbation=perturbation,
                start_step=start,
                measure=_shot,
            )
            arrays |= {f"{side}/{name}": x[0, start:] for name, x in trace.measured.items()}
            advance(1)
        return arrays

    return Job(FILM, "the animation", maker.condition_inputs(c) | {"steps": length}, 2, compute)


def _shot(q_fn: QFunction, obs: Array) -> dict[str, Array]:
    probed, saliency = probe(q_fn, obs), jnp.abs(gradients(q_fn, obs).loss).sum(0)
    return {
        "frame": to_uint8(as_float(obs[-1])),
        "saliency": to_uint8(saliency / jnp.maximum(saliency.max(), 1e-30)),
        "advantage": probed.advantage,
        "grad_norm": probed.grad_norm,
    }
