"""Reads work directories of format version 1 as today's. Their files stay as they are."""

import re
from pathlib import Path

from dialac_jax.files import Arrays, Damaged, Json
from dialac_jax.play.episode import RANKS
from dialac_jax.results import records

_RENAMED = {
    r"^(clean|noise|replayed|untrained)_": r"\1/",
    r"gap_(\d+)$": r"gaps/\1",
    r"^times_(.+)_grad_norm$": r"rescaled/\1",
    r"^(applied|flipped|l1|l2|linf|lpips)$": r"effect/\1",
}
_SHIFTS = ("blur", "brightness_contrast", "dct", "noise", "mask")
_ANY_TRACE: Json = {"key": ""}  # That version kept no receipts.


def trace(path: Path, arrays: Arrays) -> Arrays:
    # It kept no checksum either, but no episode is without a step.
    if "steps" in arrays and not arrays["steps"].all():
        raise Damaged(f"{path} is damaged: it holds an episode of no steps.")
    for old, new in _RENAMED.items():
        arrays = {re.sub(old, new, name): array for name, array in arrays.items()}
    return arrays


def evaluation(stored: Json, seed: int) -> Json:
    description = stored["description"]
    is_pixels = description.get("is_pixels", len(description["obs_shape"]) > 1)
    units: list[Json] = [
        {"is_shift": unit["function"] in _SHIFTS, **unit}
        | {"example": unit["trace"] if unit["function"] and is_pixels else None}
        for unit in stored["units"]
    ]
    traces = [records.GAMES, records.RANDOM_GAMES, records.CALIBRATION]
    traces += [unit["trace"] for unit in units]
    traces += [name for name in (records.THEORY, records.FILM) if name in stored]
    if audit := stored.get("audit"):
        traces += [records.modified_trace(r, share) for r in RANKS for share in records.SHARES]
        traces += [records.modified_trace("second", records.RARELY)]
        traces += [] if audit["uncertifiable"] else [records.CERTIFIED]
    return stored | {
        "seed": seed,
        "description": description | {"is_pixels": is_pixels},
        "receipts": dict.fromkeys(traces, _ANY_TRACE),
        "units": units,
        "episodes": {unit["trace"]: unit["episodes"] for unit in units},
    }


def diagnosis(stored: Json, evaluated: records.Evaluation, config: Json) -> Json:
    """Any command rewrote config.json, so the stages' own records of their settings win."""
    trials = {trial["label"]: trial["trace"] for trial in stored["trials"]}
    used = {"seed": evaluated.seed, "evaluate": vars(evaluated.settings)}
    return stored | {
        "config": config | used | {"diagnose": stored["settings"]},
        "trials": trials,
        "receipts": dict.fromkeys(trials.values(), _ANY_TRACE),
    }


def makers(config_file: Json) -> list[Json]:
    """Its traces do not say. The last command's versions are gone once a later release ran one."""
    versions = config_file.get("versions", {"dialac_jax": "0.2"})
    return [versions | {"device": config_file.get("device", "unknown")}]
