"""Printing after the reader has gone. Ctrl-C also ends `tee`, and a hangup takes the terminal away."""

import errno
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, TextIO


@contextmanager
def outliving_readers(on_broken_pipe: Callable[[], None]) -> Iterator[None]:
    """Discard what is printed once nobody can read it, so that a `print` doesn't end a run in mid-step."""
    out, err = (stream and _Output(stream, on_broken_pipe) for stream in (sys.stdout, sys.stderr))
    with redirect_stdout(out), redirect_stderr(err):
        try:
            yield
        finally:
            for output in filter(None, (out, err)):
                output.flush()  # else Python's own flush fails as it exits, and changes the status


class _Output:
    def __init__(self, stream: TextIO, on_broken_pipe: Callable[[], None]) -> None:
        self._stream = stream
        self._on_broken_pipe = on_broken_pipe

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._attempt(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, method: Callable[..., object], *arguments: str) -> None:
        try:
            method(*arguments)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            with Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
            if error.errno == errno.EPIPE:
                self._on_broken_pipe()
