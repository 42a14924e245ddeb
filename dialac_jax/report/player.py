"""The films as data for player.js."""

import math
from typing import Any

from PIL import Image

from dialac_jax.analysis.films import Reel
from dialac_jax.files import Json
from dialac_jax.report.embedding import picture_source

_TALLEST_STRIP = 16_000  # WebP's limit is 16,383 pixels.
_LARGEST_EXACT = 32  # Compression would smear a frame of fewer pixels a side, and save little.
_FRAME_QUALITY, _SALIENCY_QUALITY = 70, 25


def player_data(reels: list[Reel]) -> Json:
    """Clean play is the same in every reel, so it is given once."""
    first = reels[0].film
    height, width = first.clean.frame.shape[1:]
    return {
        "start": int(first.start),
        "width": width,
        "height": height,
        "framesPerStrip": _TALLEST_STRIP // height,
        "clean": _side(first.clean),
        "perturbed": [
            _side(film.perturbed)
            | {"before": _list(film.unperturbed_action), "sharedFrames": shared}
            for _, film, shared in reels
        ],
    }


def _side(shots: Any) -> Json:
    def short(values: Any) -> list[float | None]:
        return [float(f"{x:.3g}") if math.isfinite(x) else None for x in values.tolist()]

    return {
        "frames": _strips(shots.frame, _FRAME_QUALITY),
        "saliency": _strips(shots.saliency, _SALIENCY_QUALITY),
        "advantage": short(shots.advantage),
        "gradNorm": short(shots.grad_norm),
        "action": _list(shots.action),
    }


def _list(values: Any) -> list[int] | None:
    return None if values is None else values.tolist()


def _strips(frames: Any, quality: int) -> list[str]:
    """Frames one below the other, in as few pictures as hold them."""
    height, width = frames.shape[1:]
    count, is_small = _TALLEST_STRIP // height, max(height, width) <= _LARGEST_EXACT
    strips = (frames[at : at + count].reshape(-1, width) for at in range(0, len(frames), count))
    return [picture_source(Image.fromarray(x), None if is_small else quality) for x in strips]
