"""Reads a picture from a part of a message, however the part spells it."""

import re
from base64 import b64decode
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import unquote_to_bytes

from lit_rl.errors import LitRLError, import_extra
from lit_rl.types import Picture

KINDS = "image", "image_url", "input_image"
SOURCE_KEYS = "bytes", "image", "image_url", "url", "base64", "data", "path"
BASE64 = re.compile("/9j/|iVBORw0KGgo|R0lGOD|UklGR")  # A JPEG, a PNG, a GIF and a WebP start so.
Fetch = Callable[[str], bytes]


def is_picture_part(part: Any) -> bool:
    """Tell whether a part is a picture or the place for one. Parquet gives every part the others' keys, as null."""
    if not isinstance(part, Mapping):
        return False
    return part.get("type") in KINDS or any(part.get(kind) is not None for kind in KINDS)


def is_pixels(value: Any) -> bool:
    return isinstance(value, Picture) or hasattr(value, "getpixel")


def source_of(value: Any) -> Any:
    """Return what a part or a cell gives as its picture, or `None` if it only marks the place for one."""
    while isinstance(value, Mapping):
        value = next((value[key] for key in SOURCE_KEYS if value.get(key) is not None), None)
    return value


def is_inline(source: Any) -> bool:
    """Tell whether a source is the picture itself, and not its place."""
    if isinstance(source, str):
        return source[:5].lower() == "data:" or bool(BASE64.match(source))
    return isinstance(source, bytes | bytearray) or is_pixels(source) or getattr(source, "ndim", 0) > 1


def read_picture(value: Any, fetch: Fetch | None = None) -> Picture:
    """Read pixels, a file's bytes or a data URL. Any other text is a path or an address, which only `fetch` reads."""
    source = source_of(value)
    if getattr(source, "ndim", 0) > 1:
        source = _from_array(source)
    if is_pixels(source):
        return source if isinstance(source, Picture) else Picture.from_image(source)
    if isinstance(source, bytes | bytearray):
        return Picture(bytes(source))
    if isinstance(source, str) and is_inline(source):
        return Picture(_decoded(source))
    if fetch and (isinstance(source, str) or hasattr(source, "__fspath__")):
        return Picture(fetch(str(source)))
    raise LitRLError(f"A picture must be a PIL image, a file's bytes or a data URL here, not {source!r:.80}.")


def _from_array(array: Any) -> Any:
    try:
        return import_extra("PIL.Image", "images").fromarray(array)
    except (TypeError, AttributeError):
        raise LitRLError("A picture's array must be NumPy's uint8, of height × width × channels. Convert it.") from None


def _decoded(text: str) -> bytes:
    header, _, body = text.rpartition(",")
    try:
        data = unquote_to_bytes(body)
        return data if header and "base64" not in header.lower() else b64decode(data + b"==", b"-_")
    except ValueError as error:
        raise LitRLError(f"A picture's data URL is not valid base64 ({error}). Encode it again.") from None
