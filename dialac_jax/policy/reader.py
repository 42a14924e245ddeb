"""Reads a policy from a bundled name or a file, whichever library wrote it."""

import contextlib
import dataclasses
import json
from pathlib import Path

import numpy as np

from dialac_jax.agent.agent import LOGITS, Q_VALUES
from dialac_jax.errors import DialacError, unknown
from dialac_jax.files import PathLike
from dialac_jax.names import game_key
from dialac_jax.policy.file import assemble, describe, read_policy_file
from dialac_jax.policy.foreign import exporting, flax_trees, stable_baselines, state_dicts
from dialac_jax.policy.foreign.containers import Container, is_onnx, open_container
from dialac_jax.policy.foreign.found import Found, Imported
from dialac_jax.policy.foreign.options import ImportOptions, Setting
from dialac_jax.policy.foreign.wiring import wire
from dialac_jax.policy.policy import Policy, fields_for
from dialac_jax.policy.scaling import Scaling

BUNDLED_FOLDER = Path(__file__).parent / "bundled"
_ALL_ATARI_ACTIONS, _RAM_BYTES = 18, 128


def bundled_policies() -> dict[str, Path]:
    """A game's name gives its Duel agent, and a suffix such as `-prior` another of its agents."""
    return {path.stem: path for path in sorted(BUNDLED_FOLDER.glob("*.safetensors"))}


def find_bundled(name: str) -> Path | None:
    """A last number is a training seed. A name without one is seed 0, so `-{seed}` names all."""
    known = {game_key(key): path for key, path in bundled_policies().items()}
    return known.get(game_key(name.removesuffix("-0")))


def read_policy(
    source: PathLike, options: ImportOptions = ImportOptions(), setting: Setting | None = None
) -> Policy:
    path = locate_policy(source)
    try:
        container = open_container(path)
        if container.kind != "ours":
            return _as_policy(path, _imported(path, container, options, setting), options, setting)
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


def files_of(path: Path) -> list[Path]:
    """All that hold a policy's weights. A file that cannot be read is left to say so later."""
    with contextlib.suppress(Exception):
        if is_onnx(path):
            from dialac_jax.policy.foreign.onnx_file import external_files

            return [path, *external_files(path)]
    return [path]


def locate_policy(source: PathLike) -> Path:
    path = Path(source).expanduser()
    if path.is_file():
        return path
    if (path / "policy.safetensors").is_file():  # A work directory.
        return path / "policy.safetensors"
    if bundled := find_bundled(str(source)):
        return bundled
    if path.is_dir():  # Another library's checkpoint may be a folder, which is then named.
        return path
    if path.suffix or len(path.parts) > 1:
        siblings = [str(other) for other in path.parent.glob("*") if other.is_file()]
        raise unknown("policy file", str(source), siblings)
    raise unknown("policy", str(source), bundled_policies())


def _imported(
    path: Path, container: Container, options: ImportOptions, setting: Setting | None
) -> Imported:
    if container.kind == "onnx":
        from dialac_jax.policy.foreign.onnx_policy import import_onnx  # Only this needs `onnx`.

        return import_onnx(path, options, setting)
    if options.output:
        raise DialacError("output names a part of an ONNX model, and this is none")
    given = options.given
    if options.support:
        given["support"] = tuple(np.linspace(*options.support).tolist())
    found = _recognised(path, container, setting)
    changes = {name: value for name, value in given.items() if hasattr(found, name)}
    settled = {*changes, *["scaling"] * bool(options.vecnormalize)}
    assumed = {name: note for name, note in found.assumed.items() if name not in settled}
    return wire(dataclasses.replace(found, **changes, assumed=assumed), options.strides)


def _recognised(path: Path, container: Container, setting: Setting | None) -> Found:
    kind, content = container.kind, container.content
    if kind == "sb3":
        return stable_baselines.recognise(content, container.settings, path)
    if kind == "msgpack":
        return flax_trees.from_msgpack(content, path)
    if kind == "pickle":
        return flax_trees.from_pickle(content)
    if kind == "safetensors" and flax_trees.is_pqn(content):
        return flax_trees.from_pqn(content, path)
    if kind == "safetensors":
        reason = "it is a safetensors file, which does not record the order of its layers"
        raise exporting.export_instead(reason, exporting.PYTORCH)
    return state_dicts.recognise(content, path, setting)


def _as_policy(
    path: Path, imported: Imported, options: ImportOptions, setting: Setting | None
) -> Policy:
    frames, notes, obs = imported.frames, list(imported.notes), imported.obs
    if imported.library == "Dopamine" and imported.actions > _ALL_ATARI_ACTIONS:
        raise DialacError(
            "Dopamine does not record its kind of head. Give support=(-10, 10, 51) for its C51 and "
            "Rainbow, or quantiles=200 for its quantile agent, unless your gin file differs"
        )
    if setting and setting.is_atari:
        if obs.shape == (_RAM_BYTES,):
            raise DialacError("it reads the console's RAM. Give that as your own Gymnasium env")
        if imported.actions == _ALL_ATARI_ACTIONS > setting.actions and not frames.action_subset:
            frames = dataclasses.replace(frames, full_action_space=True)
            notes.append("It has 18 outputs, so it is taken to play with all of Atari's actions.")
    scaling = options.scaling(obs.shape, setting)
    if scaling and obs.is_pixels:
        raise DialacError("pixels are rescaled by input_scale alone")
    if imported.white != 1:
        scaling = Scaling((0.0,), (1 / imported.white,))
    elif not (scaling or obs.is_pixels):
        notes.append("It is taken to read observations as they are, with no rescaling.")
    entry = {
        "event": "import",
        "library": imported.library,
        "file": path.name,
        "options": options.given,
        "notes": notes,
        "discount": imported.discount,
    }
    outline = Policy(
        {},
        imported.architecture,
        obs.shape,
        imported.actions,
        imported.game,
        frames,
        history_json=json.dumps([entry]),
        outputs=LOGITS if imported.is_actor else Q_VALUES,
        scaling=scaling,
        **fields_for(obs) if len(obs.shape) > 1 else {},
    )
    weights = {name: np.asarray(array, np.float32) for name, array in imported.weights.items()}
    return assemble(path, weights, describe(outline))
