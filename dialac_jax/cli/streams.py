"""Output that never ends a command: not for a reader that has gone, nor for a Greek letter."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, TextIO

_SPELLED = str.maketrans({"−": "-", "ρ": "rho", "Ω": "Omega", "τ": "tau", "ε": "epsilon"})


class _Surviving:
    """A stream that goes quiet when its pipe closes, as after `head`. The work goes on."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        encoding = self._stream.encoding or "utf-8"
        try:
            text.encode(encoding)
        except UnicodeEncodeError:
            text = text.translate(_SPELLED).encode(encoding, "backslashreplace").decode(encoding)
        self._unless_gone(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._unless_gone(self._stream.flush)

    def _unless_gone(self, action: Callable[..., object], *arguments: str) -> None:
        try:
            action(*arguments)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())


@contextlib.contextmanager
def surviving_streams() -> Iterator[None]:
    out: Any = _Surviving(sys.stdout)
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(_Surviving(sys.stderr)):
        try:
            yield
        finally:
            out.flush()
