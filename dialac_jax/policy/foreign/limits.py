"""How large another library's file may be. A file past these is refused before it is read."""

from dialac_jax.errors import DialacError

MAX_BYTES = 1 << 30  # A Rainbow checkpoint with its optimizer is under a fifth of this.


def check_size(what: str, size: int) -> int:
    if size > MAX_BYTES:
        raise DialacError(f"{what} takes {size:,} bytes, and the limit is {MAX_BYTES:,}")
    return size
