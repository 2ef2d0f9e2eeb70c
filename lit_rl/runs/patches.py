"""Keeping a log that grows in a store that can't append.

The store has the whole file as it once was, and a patch for each change since. A patch is named after the state that it
applies to, so those of an older or a rewritten file are never applied.
"""

import hashlib
from dataclasses import dataclass
from pathlib import Path

WINDOW = 2**16  # bytes at a log's end that are compared


@dataclass(frozen=True)
class Ending:
    """A log's size and last bytes, which tell its states apart."""

    size: int
    tail: bytes

    @classmethod
    def of(cls, path: Path) -> "Ending":
        with path.open("rb") as file:
            start = file.seek(max(0, path.stat().st_size - WINDOW))
            tail = file.read()
        return cls(start + len(tail), tail)

    @property
    def name(self) -> str:
        return f"{self.size:012d}-{hashlib.sha256(self.tail).hexdigest()[:16]}"

    def patch_to(self, path: Path) -> tuple[bytes, "Ending"] | None:
        """Return the patch from this state to the file's, and that state, if only the last line or the end differs."""
        with path.open("rb") as file:
            start = file.seek(self.size - len(self.tail))
            rest = file.read()
        kept = len(self.tail) if rest.startswith(self.tail) else self.tail.rfind(b"\n", 0, -1) + 1
        if kept < WINDOW // 2 or len(rest) <= len(self.tail) or not rest.startswith(self.tail[:kept]):
            return None
        return b"%d\n%b" % (start + kept, rest[kept:]), Ending(start + len(rest), rest[-WINDOW:])


def is_log(path: Path) -> bool:
    return path.suffix in (".csv", ".jsonl", ".log", ".txt") or "tfevents" in path.name


def suit(path: Path, size: int) -> bool:
    """Whether a file is a log, and long enough to have patches."""
    return size >= WINDOW // 2 and is_log(path)


def folder_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.patches")


def apply(path: Path, patches: dict[str, bytes | None]) -> None:
    while patch := patches.pop(Ending.of(path).name, None):
        start, _, rest = patch.partition(b"\n")
        with path.open("ab") as file:
            file.truncate(int(start))
            file.write(rest)
