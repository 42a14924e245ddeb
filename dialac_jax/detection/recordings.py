"""Recorded episodes in .npy and .npz files, whichever way round their axes are."""

import dataclasses
import functools
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from dialac_jax.agent.spec import ObsSpec
from dialac_jax.errors import DialacError, unknown
from dialac_jax.files import PathLike

MAX_NPZ_BYTES = 8 << 30  # A .npz array must be read whole. A .npy file of any size is streamed.
_SUFFIXES = (".npy", ".npz")
_OBSERVATION_KEYS = ("obs", "observations", "observation", "states", "frames")


@dataclasses.dataclass(frozen=True)
class RecordedEpisode:
    """One episode. Slicing it gives observations as the policy takes them, and reads only those."""

    name: str
    steps: int
    obs: ObsSpec
    layout: str  # "as seen", "channels last" or "frames"
    source: Callable[[], np.ndarray]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.steps, *self.obs.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.steps

    def __getitem__(self, steps: slice) -> np.ndarray:
        stored, chosen = self.source(), np.arange(len(self))[steps]
        if self.layout == "frames":  # As in the emulator, the first frame fills the first stack.
            chosen = np.maximum(chosen[:, None] + np.arange(1 - self.shape[1], 1), 0)
        obs = np.asarray(stored[chosen])
        obs = np.moveaxis(obs, -1, 1) if self.layout == "channels last" else obs
        obs = obs.reshape(-1, *self.obs.shape)
        try:
            self.obs.check(obs, batched=True)
        except DialacError as error:
            raise DialacError(f"{self.name}: {error}") from None
        has_grey_levels = obs.dtype == np.uint8 and self.obs.is_pixels
        return np.ascontiguousarray(obs, None if has_grey_levels else np.float32)


def open_recordings(paths: Sequence[PathLike], obs: ObsSpec) -> list[RecordedEpisode]:
    """The episodes in some files, and in the files of some folders."""
    recordings = []
    for path in (file for given in paths for file in _files(Path(given).expanduser())):
        try:
            for name, source in _arrays(path):
                recordings += _episodes(name, source, obs)
        except DialacError:
            raise
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise DialacError(
                f"{path} is truncated, or is not an array of numbers saved by NumPy."
            ) from error
    return recordings


def _files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise unknown("recording", str(path), map(str, path.parent.glob("*")))
    found = [file for file in sorted(path.glob("[!.]*")) if file.suffix.lower() in _SUFFIXES]
    if not found:
        raise DialacError(f"{path} holds no .npy or .npz file.")
    return found


def _arrays(path: Path) -> Iterator[tuple[str, Callable[[], np.ndarray]]]:
    content = np.load(path, mmap_mode="r")
    if isinstance(content, np.ndarray):
        # Mapping the file anew for each slice keeps the pages already read out of our memory.
        yield str(path), lambda: np.load(path, mmap_mode="r")
        return
    with content:
        keys = [key for key in content.files if key.lower() in _OBSERVATION_KEYS] or content.files
        if (size := sum(member.file_size for member in content.zip.infolist())) > MAX_NPZ_BYTES:
            raise DialacError(
                f"{path} unpacks to {size:,} bytes, over the limit of {MAX_NPZ_BYTES:,}. "
                "Save it as .npy."
            )
        for key in keys:
            yield (
                str(path) if len(keys) == 1 else f"{path}:{key}",
                functools.partial(np.asarray, content[key]),
            )


def _one_of(source: Callable[[], np.ndarray], episode: int) -> np.ndarray:
    return source()[episode]


def _episodes(name: str, source: Callable[[], np.ndarray], obs: ObsSpec) -> list[RecordedEpisode]:
    shape, dtype = source().shape, source().dtype
    layouts = {obs.shape: "as seen"}
    if obs.layout == "chw":
        stack, *frame = obs.shape
        frames = {tuple(form): "frames" for form in (frame, (1, *frame), (*frame, 1))}
        layouts |= {(*frame, stack): "channels last"} | frames
        if shape == obs.shape:
            raise DialacError(
                f"{name} has shape {shape}: one stack, or {stack} single frames? "
                "Save it with a leading axis of steps."
            )
    if dtype.kind not in "uif" or (dtype == np.float16 and obs.is_pixels):
        raise DialacError(
            f"{name} holds {dtype}, which cannot carry observations exactly. "
            "Save it as uint8 or float32."
        )
    if layout := layouts.get(shape[1:]):
        return [RecordedEpisode(name, shape[0], obs, layout, source)]
    if layout := layouts.get(shape[2:]):
        return [
            RecordedEpisode(
                f"{name}[{i}]",
                shape[1],
                obs,
                layout,
                functools.partial(_one_of, source, i),
            )
            for i in range(shape[0])
        ]
    wanted = ", ".join(str(("steps", *form)).replace("'", "") for form in layouts)
    raise DialacError(
        f"{name} has shape {shape}, and this policy needs one of {wanted}. In a .npz, "
        "name that array obs."
    )
