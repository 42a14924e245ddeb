"""The `dialac` command: flags in, text and an exit status out."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from dialac_jax.cli.commands import BAD_INPUT, INTERRUPTED
from dialac_jax.cli.flags import parse
from dialac_jax.cli.streams import surviving_streams
from dialac_jax.errors import DialacError


def main(arguments: Sequence[str] | None = None) -> int:
    with surviving_streams():
        return _run(arguments)


def _run(arguments: Sequence[str] | None) -> int:
    try:
        args = parse(list(sys.argv[1:] if arguments is None else arguments))
        _prepare_process()
        return args.command(args) or 0
    except (DialacError, OSError) as error:
        print("dialac:", *str(error).splitlines(), file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        print(
            "\ndialac: interrupted. Finished work is kept, and the same command goes on from it.",
            file=sys.stderr,
        )
        return INTERRUPTED


def _prepare_process() -> None:
    """JAX reads these when it is imported. The user's own values win."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "dialac_jax"
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
