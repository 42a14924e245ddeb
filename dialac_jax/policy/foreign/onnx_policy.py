"""Fits an ONNX model to an environment: its batch axis, its layout, its scale and its output."""

import dataclasses
from pathlib import Path

import jax
import numpy as np

from dialac_jax.agent.pixels import GREY_LEVELS
from dialac_jax.agent.preprocessing import Preprocessing
from dialac_jax.agent.spec import VECTOR, ObsSpec
from dialac_jax.errors import DialacError
from dialac_jax.policy.foreign import onnx_file
from dialac_jax.policy.foreign.found import Imported
from dialac_jax.policy.foreign.onnx_file import Source
from dialac_jax.policy.foreign.options import ImportOptions, Setting
from dialac_jax.policy.graph import INPUT, Node

_RECORDED = ("activation", "quantiles", "support", "strides")


def import_onnx(path: Path, options: ImportOptions, setting: Setting | None) -> Imported:
    if needless := options.given.keys() & _RECORDED:
        raise DialacError(
            f"an ONNX model records its whole network, so it takes no {needless.pop()}"
        )
    model, notes = onnx_file.open_model(path), []
    source, output = onnx_file.source_of(model), onnx_file.choose_output(model, options.output)
    shape, has_batch = _observation_shape(source, setting)
    obs, frames = _as_it_is(shape, setting), Preprocessing()

    is_transposed = bool(setting and (setting.obs.layout, obs.layout) == ("chw", "hwc"))
    if is_transposed:
        obs = ObsSpec((shape[2], *shape[:2]), "chw")
    if setting and setting.is_atari and obs.layout == "chw":
        stack, height, width = obs.shape
        if stack == 3:
            raise DialacError("it reads three channels, and our Atari frames are grey")
        frames = dataclasses.replace(frames, stack=stack, size=(height, width))
        notes.append("It is taken to have seen EnvPool's usual frames, oldest first.")
    nodes = _leading_to(onnx_file.model_input(model), is_transposed, has_batch)

    is_actor = bool(options.actor)
    if logits := onnx_file.before_final_softmax(model, output):
        output, is_actor = logits, True
        notes.append("It ends in a softmax, so it is an actor, and is read by its logits.")
    elif options.actor is None:
        notes.append("Its outputs are taken to be Q-values. Give actor if they are logits.")

    example = jax.ShapeDtypeStruct(obs.shape, np.float32)
    graph, weights, result = onnx_file.read_graph(model, output, example, nodes)
    if result.dtype != np.float32 or result.size < 2 or result.size != max(result.shape):
        raise DialacError(
            f"its output is {result.dtype} of shape {result.shape}. Export the part that gives a "
            "Q-value or a logit for each action"
        )
    white = _white(source, options) if obs.is_pixels else 1.0
    return Imported("ONNX", graph, weights, obs, result.size, frames, is_actor, notes, white=white)


def _leading_to(model_input: str, is_transposed: bool, has_batch: bool) -> list[Node]:
    """The nodes that make the model's input of an observation."""
    nodes = [Node("Transpose", (INPUT,), ("hwc",), (("perm", (1, 2, 0)),))] if is_transposed else []
    source, axes = "hwc" if is_transposed else INPUT, (0,) if has_batch else ()
    return [*nodes, Node("Unsqueeze", (source,), (model_input,), (("axes", axes),))]


def _observation_shape(source: Source, setting: Setting | None) -> tuple[tuple[int, ...], bool]:
    """And whether the model has a batch axis before it."""
    sides = source.sides
    is_the_tasks = bool(setting and sides == setting.obs.shape)
    has_batch = len(sides) > 1 and sides[0] in (None, 1) and not is_the_tasks
    own = sides[1:] if has_batch else sides
    if not has_batch and not is_the_tasks and len(sides) not in (1, 3):
        raise DialacError(f"its input has shape {sides}. Export it with a batch of one")
    if None in own:
        if not (setting and len(own) == len(setting.obs.shape)):
            raise DialacError(f"its input of shape {sides} leaves a side open, so name the game")
        own = tuple(side or usual for side, usual in zip(own, setting.obs.shape, strict=True))
    return tuple(side for side in own if side), has_batch


def _as_it_is(shape: tuple[int, ...], setting: Setting | None) -> ObsSpec:
    if setting and setting.obs.shape == shape:
        return setting.obs
    return ObsSpec.of_space(shape, 0, 1, np.float32) if len(shape) == 3 else ObsSpec(shape, VECTOR)


def _white(source: Source, options: ImportOptions) -> float:
    if options.input_scale is None and not source.is_bytes:
        raise DialacError(
            "it does not record the scale of its pixels. Give input_scale (--input-scale): 1 if "
            "white is 1, or 255 if it is 255"
        )
    return options.input_scale or GREY_LEVELS
