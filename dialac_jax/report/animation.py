"""Play as a GIF: the saliency over each frame and Ω and G beneath it, clean beside perturbed."""

import io
from typing import Any

import matplotlib
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from dialac_jax.agent.pixels import GREY_LEVELS
from dialac_jax.report.figures import BLUE, ORANGE
from dialac_jax.results.records import CLEAN
from dialac_jax.results.traces import Film

_MILLISECONDS = 120
_GLOW = np.array(matplotlib.colors.to_rgb("#F0E442"))
_CURVES = ("advantage", "Ω", BLUE), ("grad_norm", "G", ORANGE)


def animation(film: Film, label: str) -> bytes:
    figure = Figure((5.6, 4.7), dpi=100, layout="constrained")
    canvas: Any = FigureCanvasAgg(figure)
    grid = figure.subplots(3, 2, height_ratios=(3.4, 1, 1), sharey="row")
    length = min(len(film.clean.frame), len(film.perturbed.frame))
    steps, screens, lines = film.start + np.arange(length), [], []
    for (screen, *plots), side, title in zip(
        grid.T, (film.clean, film.perturbed), (CLEAN, label), strict=True
    ):
        pictures = _overlay(side.frame, side.saliency)
        screens.append(
            (screen.imshow(pictures[0], interpolation="nearest", animated=True), pictures)
        )
        screen.set(title=title, xticks=[], yticks=[])
        for ax, (name, symbol, colour) in zip(plots, _CURVES, strict=True):
            values = getattr(side, name)[:length]
            ax.plot(steps, values, color=colour, alpha=0.2)
            lines.append((ax.plot([], [], color=colour, animated=True)[0], values))
            ax.set(ylabel=symbol, xlabel="step")
            ax.label_outer()

    # Only what moves is drawn again, which is some twenty times faster.
    canvas.draw()
    background, frames = canvas.copy_from_bbox(figure.bbox), []
    for t in range(length):
        canvas.restore_region(background)
        for image, pictures in screens:
            image.set_data(pictures[t])
            figure.draw_artist(image)
        for line, values in lines:
            line.set_data(steps[: t + 1], values[: t + 1])
            figure.draw_artist(line)
        frames.append(Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB"))
    palette = frames[-1].quantize(128, Image.Quantize.MAXCOVERAGE)
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    options: Any = {"duration": _MILLISECONDS, "loop": 0, "optimize": False}
    first.save(content := io.BytesIO(), "GIF", save_all=True, append_images=rest, **options)
    return content.getvalue()


def _overlay(frames: np.ndarray, saliency: np.ndarray) -> np.ndarray:
    grey, weight = (x[..., None] / GREY_LEVELS for x in (frames, saliency))
    return np.uint8(GREY_LEVELS * (grey * (1 - weight) + _GLOW * weight))  # type: ignore[return-value]
