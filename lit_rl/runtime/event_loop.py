"""An event loop on a thread of its own, which the trainer's synchronous code hands coroutines to."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import suppress


class EventLoopThread(threading.Thread):
    """Runs `loop` from when it is made until it is closed. It is a daemon, so it never delays Python's exit."""

    def __init__(self, name: str) -> None:
        super().__init__(name=name, daemon=True)
        self.loop = asyncio.new_event_loop()
        self._closed = False
        self.start()

    def submit(self, coroutine: Coroutine) -> Future:
        """Start the coroutine on the loop. Cancelling the future cancels it."""
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    def close(self) -> None:
        self.loop.call_soon_threadsafe(self._stop_loop)
        self.join()
        self.loop.close()

    def run(self) -> None:
        while not self._closed:
            with suppress(SystemExit, KeyboardInterrupt):  # from a user's task, whose awaiter gets it too
                self.loop.run_forever()

    def _stop_loop(self) -> None:
        self._closed = True
        self.loop.stop()
