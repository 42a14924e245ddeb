"""Pictures and files as text inside the page, which then needs nothing beside it."""

import base64
import gzip
import io

from PIL import Image


def picture_source(picture: Image.Image, quality: int | None = None) -> str:
    """A data URL. It is lossless without a `quality`."""
    options = (
        {"quality": quality, "method": 2}
        if quality
        else {"lossless": True, "quality": 20, "method": 1}
    )
    picture.save(content := io.BytesIO(), "WEBP", **options)
    return f"data:image/webp;base64,{base64.b64encode(content.getvalue()).decode()}"


def packed(content: bytes | str) -> str:
    """A file to save, as page.js unpacks it."""
    raw = content.encode() if isinstance(content, str) else content
    return base64.b64encode(gzip.compress(raw, 6, mtime=0)).decode()
