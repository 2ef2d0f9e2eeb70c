"""Where environment code runs: a thread for each environment, and one event loop for all that they await.

A thread of its own lets an environment keep thread-bound resources, and lets a hung one be left behind alone. These are
daemon threads, since `concurrent.futures` would join a hung one when Python exits.
"""

from __future__ import annotations

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any, ClassVar


class EventLoop:
    """An event loop that runs in a thread until `stop`."""

    # Loops are reused, because a client or semaphore that environments share is bound to the first loop that used it.
    _stopped: ClassVar[list[asyncio.AbstractEventLoop]] = []

    def __init__(self, concurrency: int) -> None:
        self.loop = self._stopped.pop() if self._stopped else asyncio.new_event_loop()
        self.open = True
        self._executor = ThreadPoolExecutor(concurrency, "lit_rl-to-thread")  # serves `asyncio.to_thread`
        self.loop.set_default_executor(self._executor)
        self._thread = threading.Thread(target=self.loop.run_forever, name="lit_rl-event-loop", daemon=True)
        self._thread.start()

    def stop(self, patience: float, *, hung: bool) -> None:
        self.open = False
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join(patience)
        self._executor.shutdown(wait=not hung, cancel_futures=True)
        if not self._thread.is_alive():
            self._stopped.append(self.loop)


class Worker(threading.Thread):
    """Runs one environment's calls, in order."""

    def __init__(self, events: EventLoop) -> None:
        super().__init__(name="lit_rl-environment", daemon=True)
        self.events = events
        self.last_call: Future | None = None
        self.task: asyncio.Task | None = None
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future] | None] = SimpleQueue()
        self.start()

    def submit(self, function: Callable[[], Any]) -> Future:
        future = self.last_call = Future()
        self._calls.put((function, future))
        return future

    @property
    def busy(self) -> bool:
        return self.last_call is not None and not self.last_call.done()

    @property
    def awaiting(self) -> bool:
        return self.task is not None and not self.task.done()

    def interrupt(self) -> None:
        """Cancel what the current call awaits. Nothing can interrupt synchronous code."""
        if self.busy:
            self.events.loop.call_soon_threadsafe(lambda: self.task and self.task.cancel())

    def retire(self) -> None:
        """End the thread after the calls that it has."""
        self._calls.put(None)

    def run(self) -> None:
        while call := self._calls.get():
            function, future = call
            try:
                future.set_result(function())
            except BaseException as error:  # even `sys.exit` costs one episode only
                future.set_exception(error)


def resolve(value: Any) -> Any:
    """The value, after waiting for it if it is awaitable."""
    if not inspect.isawaitable(value):
        return value
    worker = threading.current_thread()
    if isinstance(worker, Worker) and worker.events.open:
        result, error = asyncio.run_coroutine_threadsafe(_outcome(value, worker), worker.events.loop).result()
    else:
        result, error = asyncio.run(_outcome(value, None))
    if error is not None:
        raise error
    return result


async def _outcome(awaitable: Awaitable, worker: Worker | None) -> tuple[Any, BaseException | None]:
    if worker is not None:
        worker.task = asyncio.current_task()
    try:
        return await awaitable, None
    except BaseException as error:  # left to rise, a `SystemExit` would stop the loop that all environments share
        return None, error
