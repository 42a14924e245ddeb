"""Recorded episodes in .npy and .npz files, whichever way round their axes are."""

import dataclasses
import functools
import io
import itertools
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dialac_jax import files
from dialac_jax.agent.spec import ObsSpec
from dialac_jax.detection.recording import Recording, as_recording
from dialac_jax.errors import DialacError, unknown
from dialac_jax.files import PathLike

MAX_NPZ_BYTES = 8 << 30  # A .npz array must be read whole. A .npy file of any size is streamed.
ORIGIN = "origin"  # The entry in which `dialac record` says how it played an episode.
_SUFFIXES = (".npy", ".npz")
_UNREADABLE = (ValueError, EOFError, zipfile.BadZipFile, zlib.error)

# The names of a .npz file's arrays. The first that it has is read, but every kind of end counts.
_OBS = ("obs", "observations", "observation", "states", "frames")
_ACTIONS, _REWARDS = ("actions", "action", "acts"), ("rewards", "reward", "rews")
_ENDS = (
    *("dones", "done", "terminals", "terminal", "timeouts"),
    *("terminated", "terminateds", "terminations", "truncated", "truncateds", "truncations"),
)
_STARTS = ("episode_starts", "is_first")
_MOST_SIDE_BY_SIDE = 64


class _SavedArray(NamedTuple):
    """One array of observations, and whatever its file says of each of them."""

    name: str
    read: Callable[[], np.ndarray]
    shape: tuple[int, ...]
    dtype: np.dtype
    columns: dict[str, np.ndarray]

    def at(self, index: Any, name: str) -> "_SavedArray":
        def picked(column: np.ndarray) -> np.ndarray:
            if column.shape[:2] == self.shape[:2]:
                return column[index]
            if column.ndim == 1 and 1 in self.shape[:2]:
                return column
            raise DialacError(
                f"{self.name} has observations for {self.shape[:2]} steps, and beside them an "
                f"array of shape {column.shape}."
            )

        shape = np.broadcast_to(0, self.shape)[index].shape
        columns = {key: picked(column) for key, column in self.columns.items()}
        return _SavedArray(name, lambda: self.read()[index], shape, self.dtype, columns)

    def column(self, names: Sequence[str]) -> np.ndarray | None:
        return next((self.columns[name] for name in names if name in self.columns), None)


@dataclasses.dataclass(frozen=True)
class StoredObservations:
    """Slicing it gives observations as the policy takes them, and reads only those."""

    stored: _SavedArray
    rows: range
    obs: ObsSpec
    layout: str  # "as seen", "channels last" or "frames"

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.obs.shape

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, steps: slice) -> np.ndarray:
        rows = np.array(self.rows[steps], int)
        if self.layout == "frames":  # As in the emulator, the first frame fills the first stack.
            rows = np.maximum(rows[:, None] + np.arange(1 - self.shape[1], 1), self.rows.start)
        try:
            obs = np.asarray(self.stored.read()[rows])
        except _UNREADABLE as error:
            raise _unreadable(self.stored.name) from error
        obs = np.moveaxis(obs, -1, 1) if self.layout == "channels last" else obs
        obs = obs.reshape(-1, *self.obs.shape)
        try:
            self.obs.check(obs, batched=True)
        except DialacError as error:
            raise DialacError(f"{self.stored.name}: {error}") from None
        has_grey_levels = obs.dtype == np.uint8 and self.obs.is_pixels
        return np.ascontiguousarray(obs, None if has_grey_levels else np.float32)


def open_recordings(paths: Sequence[PathLike], obs: ObsSpec) -> dict[str, Recording]:
    """The episodes in some files and folders, by name. Observations are read when needed."""
    recordings: dict[str, Recording] = {}
    for path in (file for given in paths for file in _files(Path(given).expanduser())):
        try:
            found = [pair for stored in _arrays(path) for pair in _episodes(stored, obs)]
        except DialacError:
            raise
        except _UNREADABLE as error:
            raise _unreadable(path) from error
        if not found:
            raise DialacError(f"{path} holds no episode.")
        recordings.update(found)
    return recordings


def save_recording(path: Path, recording: Recording, is_over: bool, origin: str) -> None:
    dones, content = np.zeros(recording.steps, bool), io.BytesIO()
    dones[-1] = is_over
    np.savez_compressed(content, **recording._asdict(), dones=dones, **{ORIGIN: origin})  # type: ignore[arg-type]
    files.write_atomically(path, content.getvalue())


def origin_of(path: Path) -> str | None:
    try:
        with np.load(path) as content:
            return str(content[ORIGIN])
    except (*_UNREADABLE, KeyError, TypeError):
        return None


def _unreadable(name: object) -> DialacError:
    return DialacError(f"{name} is truncated, or is not an array of numbers saved by NumPy.")


def _files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise unknown("recording", str(path), map(str, path.parent.glob("*")))
    found = [
        file
        for file in sorted(path.rglob("*"))
        if file.suffix.lower() in _SUFFIXES
        and not any(part.startswith(".") for part in file.relative_to(path).parts)
    ]
    if not found:
        raise DialacError(f"{path} holds no .npy or .npz file.")
    return found


def _arrays(path: Path) -> Iterator[_SavedArray]:
    content = np.load(path, mmap_mode="r")
    if isinstance(content, np.ndarray):
        # Mapping the file anew for each slice keeps the pages already read out of our memory.
        read = functools.partial(np.load, path, mmap_mode="r")
        yield _SavedArray(str(path), read, content.shape, content.dtype, {})
        return
    with content:
        if (size := sum(member.file_size for member in content.zip.infolist())) > MAX_NPZ_BYTES:
            raise DialacError(
                f"{path} unpacks to {size:,} bytes, over the limit of {MAX_NPZ_BYTES:,}. "
                "Save it as .npy."
            )
        keys = {key.lower(): key for key in content.files}
        beside = keys.keys() & {*_ACTIONS, *_REWARDS, *_ENDS, *_STARTS}
        columns = {name: content[keys[name]] for name in beside}
        named = [keys[name] for name in _OBS if name in keys][:1]
        chosen = named or [key for key in content.files if key.lower() not in beside]
        for key in chosen:
            name = str(path) if len(chosen) == 1 else f"{path}:{key}"
            read = functools.partial(_unpacked, path, key, path.stat().st_mtime_ns)
            yield _SavedArray(name, read, *_header(content.zip, key), columns)


def _header(archive: zipfile.ZipFile, key: str) -> tuple[tuple[int, ...], np.dtype]:
    if f"{key}.npy" not in archive.namelist():
        raise _unreadable(archive.filename)
    with archive.open(f"{key}.npy") as member:
        np.lib.format.read_magic(member)
        shape, _, dtype = np.lib.format.read_array_header_1_0(member)
    return shape, dtype


@functools.lru_cache(maxsize=1)
def _unpacked(path: Path, key: str, modified: int) -> np.ndarray:
    with np.load(path) as content:
        return content[key]


def _episodes(stored: _SavedArray, obs: ObsSpec) -> Iterator[tuple[str, Recording]]:
    name, shape, layouts = stored.name, stored.shape, _layouts(obs)
    if obs.layout == "chw" and shape == obs.shape:
        raise DialacError(
            f"{name} has shape {shape}: one stack, or {shape[0]} single frames? "
            "Save it with a leading axis of steps."
        )
    if stored.dtype.kind not in "uif" or (stored.dtype == np.float16 and obs.is_pixels):
        raise DialacError(
            f"{name} holds {stored.dtype}, which cannot carry observations exactly. "
            "Save it as uint8 or float32."
        )
    if shape[1:] in layouts:
        yield from _split_at_ends(stored, obs, layouts[shape[1:]])
    elif shape[2:] not in layouts:
        wanted = ", ".join(str(("steps", *form)).replace("'", "") for form in layouts)
        raise DialacError(
            f"{name} has shape {shape}, and this policy needs one of {wanted}. In a .npz, "
            "name that array obs."
        )
    elif shape[1] == 1:  # As a vector environment of one copy gives them.
        yield from _episodes(stored.at(np.s_[:, 0], name), obs)
    elif shape[1] <= min(_MOST_SIDE_BY_SIDE, shape[0] // 8):
        raise DialacError(
            f"{name} has shape {shape}: {shape[0]} episodes of {shape[1]} steps, or {shape[1]} "
            "environments side by side? Save each episode or environment in a file of its own."
        )
    else:
        for i in range(shape[0]):
            yield from _episodes(stored.at(i, f"{name}[{i}]"), obs)


def _layouts(obs: ObsSpec) -> dict[tuple[int, ...], str]:
    if obs.layout != "chw":
        return {obs.shape: "as seen"}
    stack, *frame = obs.shape
    frames = {tuple(form): "frames" for form in (frame, (1, *frame), (*frame, 1))}
    return frames | {(*frame, stack): "channels last", obs.shape: "as seen"}


def _split_at_ends(
    stored: _SavedArray, obs: ObsSpec, layout: str
) -> Iterator[tuple[str, Recording]]:
    steps, edges = stored.shape[0], {0}
    for name, column in stored.columns.items():
        if column.size not in (steps, steps - 1):
            raise DialacError(
                f"{stored.name} has {steps} observations, but its {name} has shape {column.shape}."
            )
        if name in (*_ENDS, *_STARTS):
            edges |= set(np.flatnonzero(column) + (name in _ENDS))
    # An observation after the last end is that episode's final one.
    if any(column.size < steps for column in stored.columns.values()):
        edges -= {steps - 1} - {0}
    spans = list(itertools.pairwise(sorted(edges | {steps}))) or [(0, 0)]
    for start, stop in spans:
        name = stored.name if len(spans) == 1 else f"{stored.name}[{start}:{stop}]"
        columns = (stored.column(names) for names in (_ACTIONS, _REWARDS))
        actions, rewards = (None if x is None else x.ravel()[start:stop] for x in columns)
        observations = StoredObservations(stored, range(start, stop), obs, layout)
        try:
            yield name, as_recording(Recording(observations, actions, rewards))
        except DialacError as error:
            raise DialacError(f"{name}: {error}") from None
