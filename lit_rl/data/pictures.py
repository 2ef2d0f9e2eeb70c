"""Finds a row's pictures, reads their files, and puts them in their places among its messages."""

import os
import re
from collections.abc import Iterator
from functools import partial
from hashlib import sha256
from http.client import HTTPException
from pathlib import Path
from string import punctuation
from typing import Any
from unicodedata import normalize
from urllib.parse import quote, unquote, urlsplit
from urllib.request import urlopen

from filelock import FileLock
from huggingface_hub import cached_assets_path

from lit_rl.chat.parts import is_inline, is_picture_part, is_pixels, read_picture, source_of
from lit_rl.data.formats.conversations import is_sharegpt
from lit_rl.data.formats.csv_files import parse_cell
from lit_rl.data.table import Row, Table
from lit_rl.errors import LitRLError, require
from lit_rl.runs import store
from lit_rl.runs.atomic import staged
from lit_rl.types import Message, Picture
from lit_rl.types.picture import MAX_BYTES

USUAL_COLUMNS = "image", "images"
MARKER = "<image>"
WEB = re.compile("https?://", re.IGNORECASE)
NAME = re.compile(r"^data:image/|\.(png|jpe?g|jfif|jp2|gif|webp|bmp|tiff?|avif|hei[cf]|p[bgp]m)\s*$", re.IGNORECASE)
PATIENCE = 30  # seconds of silence from a web server


class RowPictures:
    """Reads the pictures of a table's rows.

    Attributes:
        columns: Those that hold pictures. One with a usual name may hold something else, such as a container's image.
    """

    def __init__(self, table: Table, named: str | list[str] | None, fetches: bool) -> None:
        self._table = table
        self._fetches = fetches
        self._are_named = named is not None
        if named is None:
            usual = filter(None, map(table.find_column, USUAL_COLUMNS))
            self.columns = [column for column in usual if self._holds_pictures(column)]
        else:
            self.columns = [self._column(name) for name in ([named] if isinstance(named, str) else named)]

    def read(self, index: int, row: Row) -> list[Picture]:
        """Read the pictures of the row's columns, and put them in those cells."""
        pictures: list[Picture] = []
        for column in self.columns:
            cell = _listed(row.get(column))
            own = [self._picture(index, item) for item in _items(cell)]
            row[column] = own if isinstance(cell, list | tuple) else next(iter(own), None)
            if self._are_named or not (own and pictures):
                pictures += own
            else:
                require(own == pictures, "the columns 'image' and 'images' differ. Name yours as image_column.")
        return pictures

    def place(self, index: int, messages: list[Message], pictures: list[Picture]) -> list[Message]:
        """Return the messages with the pictures that their parts name, and with the columns' `pictures`.

        Those fill the parts that name none, or else the markers in the text, or else open the first user's message.
        """
        contents = list(map(_content, messages))
        if pictures and not _open_places(contents):
            marked = [message.get("role", message.get("from")) not in ("assistant", "gpt") for message in messages]
            contents = [_split(each) if has else each for each, has in zip(contents, marked, strict=True)]
        if pictures and not _open_places(contents):
            first = next((place for place, message in enumerate(messages) if _is_users(message)), None)
            if first is None:
                raise LitRLError("the row has a picture, and no user's message to show it in. Add one.")
            contents[first] = [*[{"type": "image"}] * len(pictures), *_as_parts(contents[first])]
        require(
            _open_places(contents) == len(pictures),
            f"the row's messages have {_open_places(contents)} places for a picture (parts without a source, or "
            f"{MARKER} markers), but its columns hold {len(pictures)}. Make them agree, or set image_column.",
        )
        waiting = iter(pictures)
        filled = [
            [self._filled(index, x, waiting) for x in each] if isinstance(each, list) else each for each in contents
        ]
        pairs = zip(messages, filled, strict=True)
        return [m | {_content_key(m): content} if isinstance(content, list) else m for m, content in pairs]

    def overlooked(self) -> list[str]:
        """Return the columns that have a picture in the first row, unless the user has said which are to be shown."""
        cells = {} if self._are_named else self._table[0]
        return [column for column, cell in cells.items() if any(map(_is_surely_picture, _items(_listed(cell))))]

    def _filled(self, index: int, part: Any, waiting: Iterator[Picture]) -> Any:
        if not is_picture_part(part) or part.get("text"):
            return part
        return {"type": "image", "image": next(waiting) if source_of(part) is None else self._picture(index, part)}

    def _picture(self, index: int, value: Any) -> Picture:
        try:
            return read_picture(value, partial(self._bytes_at, self._table.folder(index)))
        except LitRLError as error:  # The cause will follow the row's place, in the middle of a sentence.
            raise LitRLError(re.sub("^A ", "a ", str(error))) from None

    def _bytes_at(self, folder: Path, place: str) -> bytes:
        try:
            if WEB.match(place):
                require(self._fetches, f"the picture {place!r:.200} is on the web. To download it, set fetch_images.")
                return _downloaded(place).read_bytes()
            named = store.is_remote(place) and not place.startswith("file:")
            require(
                self._fetches or not named, f"the picture {place!r:.200} is in a store. To read it, set fetch_images."
            )
            path = _file(folder, place)
            require(path.is_file(), f"there is no picture {place!r:.200} (looked in {folder}). Mend its path.")
            with path.open("rb") as file:
                return file.read(min(path.stat().st_size, MAX_BYTES + 1))
        except LitRLError:
            raise
        except (OSError, HTTPException, RuntimeError, ValueError) as error:
            raise LitRLError(f"the picture {place!r:.200} can't be read ({error!s:.200}). Mend or remove it.") from None

    def _column(self, name: str) -> str:
        if column := self._table.find_column(name):
            return column
        raise self._table.missing_column(name, "image_column")

    def _holds_pictures(self, column: str) -> bool:
        table = self._table
        items = ((index, item) for index in range(len(table)) for item in _items(_listed(table[index].get(column))))
        return any(_is_picture(item, table.folder(index)) for index, item in items)


def has_picture_parts(messages: Any) -> bool:
    for message in messages if isinstance(messages, list) else ():
        parts = isinstance(message, dict) and (message.get("content") or message.get("value"))
        if isinstance(parts, list) and any(map(is_picture_part, parts)):
            return True
    return False


def _is_picture(source: Any, folder: Path) -> bool:
    if is_inline(source) or not isinstance(source, str):
        return is_inline(source) or isinstance(source, Path)
    return bool(WEB.match(source) or NAME.search(source)) or os.path.isfile(folder / source)  # noqa: PTH113


def _is_surely_picture(source: Any) -> bool:
    if isinstance(source, bytes):
        return source.startswith((b"\x89PNG", b"\xff\xd8"))
    return is_pixels(source) or (isinstance(source, str) and bool(NAME.search(source)))


def _file(folder: Path, place: str) -> Path:
    """A relative path counts from the data's folder, or else from the working directory."""
    path = store.local(unquote(urlsplit(place).path) if place.startswith("file://") else place)
    if store.url_of(stored := Path(os.path.normpath(folder / path))):  # It is fetched once, and then stays on the disk.
        store.fill([stored if stored.exists() else store.outline(stored)])
        return stored
    # Windows parts a path with backslashes, a CSV may pad it, and macOS may have stored its accents in another form.
    spellings = [path, *(Path(normalize(form, str(path).strip().replace("\\", "/"))) for form in ("NFC", "NFD"))]
    return next((base / each for base in (folder, Path()) for each in spellings if (base / each).exists()), path)


def _downloaded(address: str) -> Path:
    """Fetch an address once and keep the file, so that every pass and a resumed run see the same picture."""
    path = cached_assets_path("lit_rl", "pictures") / sha256(address.encode()).hexdigest()
    with FileLock(path.with_name("lock")):
        if not path.exists():
            with urlopen(quote(address, safe=punctuation), timeout=PATIENCE) as response:
                picture = Picture(response.read(MAX_BYTES + 1))
            picture.open()  # An error page or half a file must not be kept.
            with staged(path) as partial_file:
                partial_file.write_bytes(picture.data)
    return path


def _listed(cell: Any) -> Any:
    """A CSV holds a list as text, and pandas as an array of objects."""
    if isinstance(cell, str) and cell.lstrip()[:1] in ("[", "{"):
        return parsed if (parsed := parse_cell(cell)) is not None else cell
    return list(cell) if getattr(cell, "ndim", 0) == 1 else cell


def _items(cell: Any) -> list[Any]:
    """Return the source of each picture in a cell."""
    items = cell if isinstance(cell, list | tuple) else [cell]
    sources = (source for source in map(source_of, items) if source is not None)
    return [source for source in sources if not isinstance(source, str) or source.strip()]


def _content_key(message: Message) -> str:
    return "value" if is_sharegpt(message) else "content"


def _content(message: Message) -> Any:
    return message.get(_content_key(message))


def _is_users(message: Message) -> bool:
    return str(message.get("role") or message.get("from")).strip().lower() in ("user", "human")


def _as_parts(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [{"type": "text", "text": content or ""}]


def _open_places(contents: list[Any]) -> int:
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return sum(is_picture_part(part) and source_of(part) is None for part in parts)


def _split(content: Any) -> Any:
    """Turn each marker in the content's text into a part without a source."""
    parts: list[Any] = []
    for part in _as_parts(content):
        if isinstance(part, dict) and isinstance(text := part.get("text"), str) and MARKER in text:
            parts += [{"type": "image"} if x == MARKER else {"text": x} for x in re.split(f"({MARKER})", text)]
        else:
            parts.append(part)
    return parts if _open_places([parts]) else content
