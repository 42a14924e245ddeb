"""Reads a policy from a bundled name or a file, whichever library wrote it."""

import dataclasses
import json
from pathlib import Path

import numpy as np

from dialac_jax.errors import DialacError, check_range, unknown
from dialac_jax.files import PathLike
from dialac_jax.names import game_key
from dialac_jax.policy.file import assemble, describe, read_policy_file
from dialac_jax.policy.foreign.containers import open_container
from dialac_jax.policy.foreign.formats import Found, recognise
from dialac_jax.policy.foreign.wiring import wire
from dialac_jax.policy.policy import Policy

BUNDLED_FOLDER = Path(__file__).parent / "bundled"


@dataclasses.dataclass(frozen=True)
class ImportOptions:
    """What another library's file may not record. None takes the file's or its library's own.

    Attributes:
        input_scale: the value of a white pixel at the network's input: 1 or 255.
        quantiles: the outputs for each action of a quantile head, laid out (actions, quantiles).
        support: (lowest value, highest value, atoms) of a categorical head.
        strides: of the convolutions, where they are not the Nature network's.
    """

    input_scale: float | None = None
    quantiles: int | None = None
    support: tuple[float, float, int] | None = None
    strides: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        if self.input_scale is not None:
            check_range("input_scale", self.input_scale, 1, 255)
        if self.quantiles is not None:
            check_range("quantiles", self.quantiles, 1, whole=True)
        if self.support is not None:
            if np.shape(self.support) != (3,):
                raise DialacError(f"support must be (lowest, highest, atoms), not {self.support}.")
            check_range("the number of atoms", self.support[2], 2, 10_000, whole=True)
        for stride in self.strides or ():
            check_range("strides", stride, 1, whole=True)


def bundled_policies() -> dict[str, Path]:
    """A game's name gives its Duel agent, and a suffix such as `-prior` another of its agents."""
    return {path.stem: path for path in sorted(BUNDLED_FOLDER.glob("*.safetensors"))}


def find_bundled(name: str) -> Path | None:
    return {game_key(key): path for key, path in bundled_policies().items()}.get(game_key(name))


def read_policy(source: PathLike, options: ImportOptions = ImportOptions()) -> Policy:
    path = locate_policy(source)
    try:
        container = open_container(path)
        if container.kind != "ours":
            return _imported(path, recognise(container), options)
    except DialacError as error:
        reason = str(error).removeprefix(f"{path}").lstrip(": ").rstrip(".")
        raise DialacError(f"Cannot load {path}: {reason}.") from error
    except OSError as error:
        raise DialacError(f"Cannot load {path}: {error.strerror or 'it is damaged'}.") from error
    except Exception as error:  # Damaged bytes can make a parser raise anything at all.
        cause = f"{type(error).__name__}: {error}".splitlines()[0][:120]
        raise DialacError(f"Cannot load {path}: it is truncated or damaged ({cause}).") from error
    if options != ImportOptions():
        raise DialacError(f"{path} records its own network, so it takes no import options.")
    return read_policy_file(path)


def locate_policy(source: PathLike) -> Path:
    path = Path(source).expanduser()
    if path.is_file():
        return path
    if (path / "policy.safetensors").is_file():  # A work directory.
        return path / "policy.safetensors"
    if bundled := find_bundled(str(source)):
        return bundled
    if path.suffix or len(path.parts) > 1:
        siblings = [str(other) for other in path.parent.glob("*") if other.is_file()]
        raise unknown("policy file", str(source), siblings)
    raise unknown("policy", str(source), bundled_policies())


def _imported(path: Path, found: Found, options: ImportOptions) -> Policy:
    given = {
        name: value for name, value in dataclasses.asdict(options).items() if value is not None
    }
    changes = {name: value for name, value in given.items() if name != "strides"}
    if options.support:
        changes["support"] = tuple(np.linspace(*options.support).tolist())
    wired = wire(dataclasses.replace(found, **changes), options.strides)
    entry = {
        "event": "import",
        "library": found.library,
        "file": path.name,
        "options": given,
        "notes": found.notes,
    }
    history = json.dumps([entry])
    outline = Policy(
        {}, wired.architecture, wired.obs_shape, wired.actions, found.game, history_json=history
    )
    return assemble(
        path, {name: np.float32(array) for name, array in wired.weights.items()}, describe(outline)
    )
