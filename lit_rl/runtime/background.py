"""Event loops on threads of their own, and the one of them on which all users' async rewards and environments run.

That loop has a thread because a notebook's thread already runs one. It lasts as long as the process, because the
clients and semaphores that users keep between calls are bound to the first loop that they meet. Every thread here is a
daemon, since Python would wait at exit for any other that hangs.
"""

import asyncio
import inspect
import os
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

THREADS_A_JOB = min(32, (os.cpu_count() or 1) + 4)  # for `asyncio.to_thread`; as many as asyncio gives a whole loop

_thread_slots: ContextVar[threading.Semaphore] = ContextVar("thread_slots")


class EventLoopThread(threading.Thread):
    """Runs `loop` from when it is made until it is closed. It counts as blocked while `answered` is not set."""

    def __init__(self, name: str) -> None:
        super().__init__(name=name, daemon=True)
        self.loop = asyncio.new_event_loop()
        self.loop.set_default_executor(_DaemonThreads())
        self.answered = threading.Event()
        self.answered.set()
        self._closed = False
        self.start()

    def submit(self, coroutine: Coroutine) -> Future:
        """Start the coroutine on the loop. Cancelling the future cancels it."""
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    def close(self) -> None:
        self._closed = True
        self.loop.call_soon_threadsafe(self.loop.stop)
        self.join()
        self.loop.close()

    def run(self) -> None:
        while not self._closed:
            with suppress(SystemExit, KeyboardInterrupt):  # from a user's own task, whose awaiter gets it too
                self.loop.run_forever()


class Job:
    """An awaitable under way on the users' loop. `future` gets its value, or whatever it raises."""

    def __init__(self, awaitable: Awaitable) -> None:
        self.future: Future = Future()
        self._loop = _free_loop().loop
        self._loop.call_soon_threadsafe(self._begin, awaitable)

    def cancel(self) -> None:
        """Cancel what it awaits. `future` is done only once it has cleaned up."""
        # This waits a turn of the loop, because a task that is cancelled before it starts never settles `future`.
        self._loop.call_soon_threadsafe(self._loop.call_soon, lambda: self._task.cancel())

    def _begin(self, awaitable: Awaitable) -> None:
        self._task = self._loop.create_task(self._run(awaitable))

    async def _run(self, awaitable: Awaitable) -> None:
        _thread_slots.set(threading.Semaphore(THREADS_A_JOB))
        try:
            with ending_forks():
                value = await awaitable
        except BaseException as error:
            self.future.set_exception(error)
        else:
            self.future.set_result(value)


awaited: WeakKeyDictionary[threading.Thread, Job] = WeakKeyDictionary()  # what each thread waits for in `resolve`


def resolve(value: Any) -> Any:
    """Return the value, after waiting for it on the loop if it is awaitable."""
    if not inspect.isawaitable(value):
        return value
    job = awaited[threading.current_thread()] = Job(value)
    try:
        return job.future.result()
    finally:
        del awaited[threading.current_thread()]
        if not job.future.done():  # this thread was interrupted
            job.cancel()


def settle(future: Future, function: Callable[[], Any]) -> None:
    """Give the future the function's value, or whatever it raises, even `SystemExit`."""
    try:
        with ending_forks():
            value = function()
    except BaseException as error:
        future.set_exception(error)
    else:
        future.set_result(value)


@contextmanager
def ending_forks() -> Iterator[None]:
    """End any process that was forked inside the block as it leaves, or it would go on as a second trainer."""
    process = os.getpid()
    status = 0
    try:
        yield
    except SystemExit as error:
        status = error.code if isinstance(error.code, int) else int(error.code is not None)
        raise
    except BaseException:
        status = 1
        if os.getpid() != process:
            traceback.print_exc()
        raise
    finally:
        if os.getpid() != process:
            with suppress(Exception):
                sys.stdout.flush()
            os._exit(status)


def bypass_loop_if_blocked(patience: float) -> None:
    """Send new jobs to a spare loop if synchronous code holds the usual one this long, until that code returns."""
    for each in _loops[os.getpid()]:
        if each.answered.is_set():
            answered = threading.Event()
            each.loop.call_soon_threadsafe(answered.set)
            answered.wait(patience)
            each.answered = answered


class _DaemonThreads(ThreadPoolExecutor):
    def submit(self, function: Callable, /, *args: Any, **kwargs: Any) -> Future:
        future: Future = Future()
        slots = _thread_slots.get(nullcontext())

        def run() -> None:
            with slots:
                if future.set_running_or_notify_cancel():
                    settle(future, lambda: function(*args, **kwargs))

        threading.Thread(target=run, name="lit_rl-to-thread", daemon=True).start()
        return future


# These are kept by process, because a forked one has lost its parent's threads, even one that held the lock.
_loops: defaultdict[int, list[EventLoopThread]] = defaultdict(list)
_locks: dict[int, threading.Lock] = {}


def _free_loop() -> EventLoopThread:
    with _locks.setdefault(os.getpid(), threading.Lock()):
        loops = _loops[os.getpid()]
        for each in loops:
            if each.answered.is_set() and each is not threading.current_thread():  # a loop can't wait for itself
                return each
        loops.append(EventLoopThread("lit_rl-event-loop"))
        return loops[-1]
