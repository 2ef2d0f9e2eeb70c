"""Reads text as people save it: in any Unicode encoding or Windows-1252, with any line ends, gzipped or not."""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import chardet

from lit_rl.data.table import MAX_ROW_SIZE, ROW_OVERHEAD, TOO_LARGE
from lit_rl.errors import LitRLError, require, warn

ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
BLOCK = 2**16
MAX_EXPANSION = 200  # gzip packs prompts some 3 to 50 times, and one repeated byte 1,000 times.
ALWAYS_UNPACKED = 256 * 2**20
DAMAGED = (EOFError, gzip.BadGzipFile, zlib.error)
NOT_ASCII = re.compile(r"[^\x00-\x7f]")


def line_error(path: Path, line: int, cause: object) -> LitRLError:
    return LitRLError(f"{path}, line {line}: {cause}")


def open_bytes(path: Path) -> io.BufferedReader | gzip.GzipFile:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return gzip.GzipFile(path) if zipped else path.open("rb")


def check_expansion(path: Path) -> None:
    """Refuse a small gzip that would fill the memory, before any time goes into its rows."""
    packed = path.stat().st_size
    size = 0
    with open_bytes(path) as file, suppress(*DAMAGED):  # Reading the file reports damage, with its line.
        while isinstance(file, gzip.GzipFile) and (block := file.read(BLOCK)):
            size += len(block) + ROW_OVERHEAD * max(block.count(b"\n"), block.count(b"\r"))
            require(
                size <= max(ALWAYS_UNPACKED, MAX_EXPANSION * packed),
                f"{path} has {packed:,} bytes, but would take over {size // 2**20:,} MiB of memory once unpacked. "
                "If it is meant to be so large, unpack it first.",
            )


def read_lines(path: Path, longest: int = MAX_ROW_SIZE) -> Iterator[str]:
    """Yield the file's lines, each ending in a line feed but for the last. Refuse one of over `longest` characters."""
    # chardet names no encoding for text with many control characters.
    encoding = chardet.detect(_sample(path), include_encodings=ENCODINGS, compat_names=False)["encoding"] or "utf-8"
    number = 1
    announced = encoding.startswith("utf")
    try:
        with open_bytes(path) as file:
            text = io.TextIOWrapper(file, encoding)
            while line := text.readline(longest + 1):
                if len(line) > longest:
                    raise line_error(path, number, TOO_LARGE)
                if "\0" in line:
                    raise line_error(path, number, "this is not text (it holds NUL bytes). Save the file as UTF-8.")
                if not announced and (accent := NOT_ASCII.search(line)):
                    announced = True
                    sample = line[max(0, accent.start() - 20) : accent.end() + 20].strip()
                    warn(
                        f"{path} is not UTF-8, so it was read as Windows-1252. Line {number} reads {sample!r}. "
                        "If that looks wrong, save the whole file as UTF-8."
                    )
                # Files joined by `cat` have a byte-order mark wherever one of them began.
                yield line.lstrip("\ufeff")
                number += 1
    except UnicodeDecodeError as error:
        cause = f"this is not {encoding}, so the file is cut short, mixed or in another encoding. Save it all as UTF-8."
        raise line_error(path, number + error.object.count(b"\n", 0, error.start), cause) from None
    except (*DAMAGED, UnicodeError) as error:
        cause = f"the file is damaged or cut short here or soon after ({error}). Save or fetch it again."
        raise line_error(path, number, cause) from None


def _sample(path: Path) -> bytes:
    """Return the file's start and its first bytes that are not ASCII. A stray byte later must not garble the rest."""
    start = block = after = b""
    with open_bytes(path) as file, suppress(*DAMAGED):
        start = file.read(BLOCK)
        while (block := file.read(BLOCK)) and start.isascii() and block.isascii():
            pass
        after = file.read(BLOCK)
    return start + block + after
