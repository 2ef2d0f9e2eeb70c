"""Rows with images are refused: the policy would be trained on questions about what it never saw."""

import re
from typing import Any

from lit_rl.chat.messages import TEXT_ONLY
from lit_rl.data.table import Row
from lit_rl.errors import LitRLError

IMAGE_COLUMNS = ("image", "images")
IMAGE_PLACE = re.compile(r"^data:image/|\.(png|jpe?g|gif|webp|bmp|tiff?)(\?|$)", re.IGNORECASE)


def refuse_images(row: Row) -> None:
    for column in IMAGE_COLUMNS:
        if _is_image(row.get(column)):
            raise LitRLError(
                f"the column {column!r} holds an image, and {TEXT_ONLY} "
                "Remove the column, or rename it if only rewards or the environment use it."
            )


def _is_image(value: Any) -> bool:
    """Pixels, a file's bytes or its name. Other text, such as the name of a container's image, is not."""
    if isinstance(value, dict | list | tuple):
        return any(map(_is_image, value.values() if isinstance(value, dict) else value))
    if isinstance(value, str):
        return bool(IMAGE_PLACE.search(value))
    return isinstance(value, bytes) or hasattr(value, "getpixel") or getattr(value, "ndim", 0) > 1
