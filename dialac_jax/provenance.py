"""What decides a result. Work directories, sweeps and training all ask this whether work is done.

A recipe is a value that holds everything which a piece of work reads. Its description is derived
by walking it, so a field that is added to a recipe is in its key without being listed anywhere.
"""

import dataclasses
import functools
import hashlib
import json
import types
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import traverse_util

from dialac_jax import sources
from dialac_jax.files import Json


class Provenance(NamedTuple):
    """A recipe's description, and how much of it there is: episodes, steps, or None for all."""

    recipe: Json
    amount: int | None = None

    @property
    def key(self) -> str:
        return digest(self.recipe)

    def covers(self, wanted: "Provenance") -> bool:
        """Whether work of this provenance leaves nothing of the wanted to do."""
        return self.key == wanted.key and (self.amount or 0) >= (wanted.amount or 0)

    def differences(self, other: "Provenance") -> dict[str, tuple[Any, Any]]:
        """This recipe's value and the other's, by dotted name, wherever they differ."""
        own, theirs = (traverse_util.flatten_dict(each.recipe, sep=".") for each in (self, other))
        pairs = {name: (own.get(name), theirs.get(name)) for name in sorted({*own, *theirs})}
        return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def provenance_of(recipe: Any, amount: int | None = None) -> Provenance:
    """For a dataclass that does its work itself, so that its code is what its module imports."""
    code = sources.package_digest(type(recipe).__module__)
    return Provenance({"kind": type(recipe).__name__, "code": code, **identify(recipe)}, amount)


def digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def identify(value: Any, outer: tuple[int, ...] = ()) -> Any:
    """Any value as JSON, the same in every process. It skips fields with `compare=False`."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, np.ndarray | jax.Array):
        return _array_digest(value)
    if id(value) in outer:
        return "(itself)"
    parts = _parts(value)
    if isinstance(parts, list):
        return [identify(part, (*outer, id(value))) for part in parts]
    return {str(name): identify(part, (*outer, id(value))) for name, part in parts.items()}


def _parts(value: Any) -> list[Any] | dict[Any, Any]:
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, types.FunctionType):
        return _function_parts(value)
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.ModuleType | type):
        return [value.__name__]  # Its code counts through the file that imports it.
    if dataclasses.is_dataclass(value):
        return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.compare}
    if hasattr(value, "__wrapped__"):  # As `jax.jit` leaves it.
        return [value.__wrapped__]
    if not jax.tree_util.all_leaves([value]):
        return [type(value), jax.tree.leaves(value)]
    # A library's object may be a logger or a lock, whose state decides nothing.
    is_users = sources.is_users_module(type(value).__module__)
    return [type(value), getattr(value, "__dict__", None) if is_users else None]


def _function_parts(function: types.FunctionType) -> Json:
    names = sorted(_names(function.__code__))

    def as_used(value: Any) -> Any:
        """Of a user's module, what this code may read in it, such as an array from a file."""
        if isinstance(value, types.ModuleType) and sources.is_users_module(value.__name__):
            return {name: vars(value)[name] for name in names if name in vars(value)}
        return value

    cells = [as_used(cell.cell_contents) for cell in function.__closure__ or ()]
    parts: Json = {"function": function.__qualname__} | ({"closure": cells} if cells else {})
    if sources.is_ours(function.__code__.co_filename):
        return parts
    parts |= {"source": sources.code_digest(function.__code__), "defaults": function.__defaults__}
    if not sources.is_installed(function.__code__.co_filename):
        known = function.__globals__
        parts["globals"] = {name: as_used(known[name]) for name in names if name in known}
    return parts


def _names(code: types.CodeType) -> set[str]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*map(_names, inner))


def _array_digest(array: Any) -> str:
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    host = np.asarray(array)
    return f"{host.dtype}{list(host.shape)} {hashlib.sha256(host.tobytes()).hexdigest()[:16]}"
