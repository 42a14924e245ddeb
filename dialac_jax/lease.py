"""One process at a time in a folder, on any file system that its hosts share.

`flock` is local to a host on gcsfuse and on many GPFS and Lustre mounts. So each holder writes a
file of its own and renews it while it lives. A holder on this host is asked after directly.
"""

import contextlib
import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from dialac_jax import files
from dialac_jax.errors import DialacError
from dialac_jax.terminal import say

PREFIX = ".lease-"
RENEWAL_SECONDS = 10.0
EXPIRY_SECONDS = 180.0  # gcsfuse may show a file as it was a minute ago.
_TRIES = 3


class InUse(DialacError):
    """Another process holds the lease."""

    def __init__(self, folder: Path) -> None:
        super().__init__(
            f"Another run is using {folder}. Wait for it, or choose another work directory."
        )


@contextlib.contextmanager
def leased(folder: Path) -> Iterator[None]:
    """Raises `InUse` unless the folder is free, or held by this very thread."""
    own, holder = folder / f"{PREFIX}{secrets.token_hex(8)}", _this_thread()
    if holder in _holders(folder).values():
        yield
        return
    released = threading.Event()

    def renew() -> None:
        while not released.wait(RENEWAL_SECONDS):
            with contextlib.suppress(OSError):  # The work itself reports a full disk.
                os.utime(own)

    renewing = threading.Thread(target=renew, daemon=True)
    renewing.start()
    try:
        _acquire(own, holder)
        yield
    finally:
        released.set()
        renewing.join()
        own.unlink(missing_ok=True)


def is_leased(folder: Path) -> bool:
    return any(_seems_alive(path, holder) for path, holder in _holders(folder).items())


def is_leased_elsewhere(folder: Path) -> bool:
    """Such a holder may be dead already, which only waiting for its next renewal shows."""
    return any(holder["host"] != _this_host() for holder in _holders(folder).values())


def _acquire(own: Path, holder: files.Json) -> None:
    """Each writes before it looks, so of two that come at once at least one sees the other."""
    for _ in range(_TRIES):
        for path, other in _holders(own.parent).items():
            if _is_alive(path, other):
                raise InUse(own.parent)
            path.unlink(missing_ok=True)
        files.write_json(own, holder)
        if _holders(own.parent).keys() <= {own}:
            return
        own.unlink()
        time.sleep(secrets.randbelow(200) / 1000)
    raise InUse(own.parent)


def _is_alive(path: Path, holder: files.Json) -> bool:
    if holder["host"] == _this_host() or not _seems_alive(path, holder):
        return _seems_alive(path, holder)
    say(f"Waiting to see whether the run on another host in {path.parent} is alive.")
    renewed = _renewed(path)
    while _renewed(path) == renewed and _seems_alive(path, holder):
        time.sleep(RENEWAL_SECONDS / 10)
    return _seems_alive(path, holder)


def _seems_alive(path: Path, holder: files.Json) -> bool:
    if holder["host"] != _this_host():
        return time.time() - _renewed(path) < EXPIRY_SECONDS
    try:
        process = psutil.Process(holder["pid"])
        return _age_mark(process) == holder["born"] and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _renewed(path: Path) -> float:
    with contextlib.suppress(FileNotFoundError):
        return path.stat().st_mtime
    return 0


def _holders(folder: Path) -> dict[Path, files.Json]:
    found = {}
    for path in folder.glob(f"{PREFIX}*"):
        with contextlib.suppress(FileNotFoundError):  # It was released meanwhile.
            found[path] = json.loads(path.read_bytes())
    return found


def _this_thread() -> files.Json:
    process = {"pid": os.getpid(), "born": _age_mark(psutil.Process())}
    return {"host": _this_host(), **process, "thread": threading.get_ident()}


def _age_mark(process: psutil.Process) -> int:
    """Tells a process from a later one with its id. Unlike the clock, it is never set back."""
    return round(100 * (process.create_time() - psutil.boot_time())) if psutil.LINUX else 0


def _this_host() -> str:
    """Containers may share a name, and still not see each other's processes."""
    namespace = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()} {namespace.stat().st_ino if namespace.exists() else ''}"
