"""Digests of source code, each with all that it imports. Nothing here runs or imports that code."""

import ast
import functools
import hashlib
import importlib.util
import marshal
import os
import site
import sys
import sysconfig
import types
from collections.abc import Callable, Iterator
from pathlib import Path

PACKAGE = Path(__file__).parent


@functools.cache
def package_digest(module: str, root: Path = PACKAGE) -> str:
    """Of one of our modules, so that an edit to the report, say, outdates no trace."""
    start = _module_files(root, module.split(".")[1:])
    return _digest(list(start), lambda name: root if name == PACKAGE.name else None)


def code_digest(code: types.CodeType) -> str:
    """Of its file and the user's own modules that this imports. A notebook's has no file."""
    if Path(code.co_filename).is_file():
        return _digest([Path(code.co_filename)], _users_top_level)
    return hashlib.sha256(marshal.dumps(code)).hexdigest()[:16]


def is_ours(path: str) -> bool:
    return f"{path}{os.sep}".startswith(f"{PACKAGE}{os.sep}")


def is_installed(path: str) -> bool:
    folders = sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()
    return any(map(Path(path).is_relative_to, folders))


def is_users_module(name: str) -> bool:
    """An experiment file's classes have a module that is no longer there."""
    top = name.partition(".")[0]
    return top == "__main__" or top not in sys.modules or _users_top_level(top) is not None


def _users_top_level(name: str) -> Path | None:
    """The file or folder of a top-level module that is neither ours nor installed."""
    spec = sys.modules[name].__spec__ if name in sys.modules else importlib.util.find_spec(name)
    if not spec or not (spec.has_location or spec.submodule_search_locations):
        return None
    place = next(iter(spec.submodule_search_locations or [spec.origin or ""]))
    return None if is_ours(place) or is_installed(place) else Path(place).with_suffix("")


def _digest(start: list[Path], locate: Callable[[str], Path | None]) -> str:
    waiting, found = list(start), dict[Path, bytes]()
    while waiting:
        if (path := waiting.pop()) not in found:
            found[path] = path.read_bytes()
            for level, names in _imports(found[path]):
                if level:
                    waiting += _module_files(path.parents[level - 1], names)
                elif top := locate(names[0]):
                    waiting += _module_files(top, names[1:])
    return hashlib.sha256(b"".join(sorted(found.values()))).hexdigest()[:16]


def _module_files(top: Path, names: list[str]) -> Iterator[Path]:
    """The files that importing `top.names` would run. The last name may be no module."""
    for depth in range(len(names) + 1):
        stem = top.joinpath(*names[:depth])
        yield from filter(Path.is_file, (stem / "__init__.py", stem.with_name(f"{stem.name}.py")))


@functools.cache
def _imports(source: bytes) -> list[tuple[int, list[str]]]:
    """Each import's leading dots and its names, those inside functions included."""
    found = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            found += [(0, alias.name.split(".")) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = node.module.split(".") if node.module else []
            found += [(node.level, [*module, alias.name]) for alias in node.names]
    return found
