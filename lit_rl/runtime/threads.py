"""Where environment code runs: a thread for each environment.

A thread of its own lets an environment keep thread-bound resources, and lets a hung one be left behind alone. These are
daemon threads, since `concurrent.futures` would join a hung one when Python exits.
"""

import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

from lit_rl.runtime.background import awaited, settle


class SerialThread(threading.Thread):
    """Runs one environment's calls, in order. It starts with the first."""

    def __init__(self) -> None:
        super().__init__(name="lit_rl-environment", daemon=True)
        self._last_call: Future | None = None
        self._calls: SimpleQueue[tuple[Future, Callable[[], Any]] | None] = SimpleQueue()

    def submit(self, future: Future, function: Callable[[], Any]) -> None:
        self._last_call = future
        self._calls.put((future, function))
        if self.ident is None:
            self.start()

    @property
    def busy(self) -> bool:
        return self._last_call is not None and not self._last_call.done()

    @property
    def awaiting(self) -> bool:
        return self in awaited

    def stack(self) -> str:
        """Return where the thread is, as in a traceback."""
        frame = sys._current_frames().get(self.ident or 0)
        return "".join(traceback.format_stack(frame)) if frame else ""

    def interrupt(self) -> None:
        """Cancel what the current call awaits. Nothing can interrupt synchronous code."""
        if job := awaited.get(self):
            job.cancel()

    def retire(self) -> None:
        """End the thread after the calls that it has."""
        self._calls.put(None)

    def run(self) -> None:
        while call := self._calls.get():
            settle(*call)
