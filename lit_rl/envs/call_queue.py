"""Running the calls to environments: each on its environment's thread, so many at once, and within a time limit."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from math import inf
from queue import Empty, SimpleQueue
from typing import Any

from lit_rl.envs.failures import Failure
from lit_rl.envs.instance import Instance
from lit_rl.envs.process import ProcessInstance
from lit_rl.runtime.background import bypass_loop_if_blocked
from lit_rl.runtime.threads import SerialThread
from lit_rl.types import StopReason


class Quota:
    """A first-come, first-served semaphore that blocks no thread: it calls a waiter back when its turn comes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: OrderedDict[Hashable, tuple[float, Callable[[], None]]] = OrderedDict()
        self._holders: set[Hashable] = set()

    def join(self, starts: Mapping[Hashable, Callable[[], None]], limit: float) -> None:
        """Queue these waiters together. Each is started, on any thread, once there are fewer than `limit` holders."""
        with self._lock:
            self._waiting.update((waiter, (limit, start)) for waiter, start in starts.items())
            self._grant()

    def withdraw(self, waiter: Hashable) -> bool:
        """Take a waiter out of the queue, and return whether it was still there."""
        with self._lock:
            waited = self._waiting.pop(waiter, None) is not None
            self._grant()
            return waited

    def release(self, holder: Hashable) -> None:
        """Free a holder's place. Doing so again has no effect."""
        with self._lock:
            self._holders.discard(holder)
            self._grant()

    def _grant(self) -> None:
        while self._waiting:
            waiter, (limit, start) = next(iter(self._waiting.items()))
            if len(self._holders) >= limit:
                return
            del self._waiting[waiter]
            self._holders.add(waiter)
            start()


_RUNNING = Quota()  # the calls of all pools, for limits.concurrency


@dataclass(eq=False)
class Slot:
    """An environment in a pool, the thread that calls it, and how often and when its last call was cancelled."""

    place: int
    instance: Instance | ProcessInstance
    thread: SerialThread = field(default_factory=SerialThread)
    cancellations: int = 0
    cancelled_at: float = -inf
    closing: bool = False

    def cancel(self) -> None:
        self.thread.interrupt()
        self.cancellations += 1
        self.cancelled_at = time.monotonic()

    def close(self) -> Failure | None:
        """Close the environment, as the last call on its thread, which need not then be woken again to end."""
        self.thread.retire()
        return self.instance.close()


class CallQueue:
    """Runs one pool's calls. Each gets one answer, unless it is dropped: its result, or a `Failure`.

    A call starts once fewer than `concurrency` run in the process. A watchdog thread keeps the time, so a late call is
    given up on even while nobody asks for answers. It then has `patience` seconds to stop blocking the event loop.
    """

    def __init__(self, concurrency: float, timeout: float | None, patience: float) -> None:
        self._concurrency = concurrency
        self._timeout = timeout or inf
        self._patience = patience
        self._unanswered: dict[Slot, Future] = {}
        # Of a call's thread, the watchdog and `drop`, the one that pops the call from here decides how it ends.
        self._running: dict[Future, tuple[Slot, float]] = {}
        self._answers: SimpleQueue[tuple[Slot, Future, Any]] = SimpleQueue()
        self._giving_up = threading.Lock()
        self._closed = threading.Event()
        self._watchdog = threading.Thread(target=self._watch, name="lit_rl-watchdog", daemon=True)
        self._watchdog.start()

    @property
    def busy(self) -> bool:
        return bool(self._unanswered)

    def submit(self, slot: Slot, function: Callable[[], Any]) -> None:
        """Queue a call for a slot that has no other. Any thread may do this."""
        call = self._unanswered[slot] = Future[Any]()
        call.add_done_callback(self._finish)
        _RUNNING.join({call: partial(self._start, slot, call, function)}, self._concurrency)

    def answers(self, seconds: float) -> dict[Slot, Any]:
        """Return the answers that are ready, after waiting up to this long for the first."""
        answers: dict[Slot, Any] = {}
        with suppress(Empty):
            while True:
                slot, call, answer = self._answers.get(timeout=0 if answers else seconds)
                if self._unanswered.get(slot) is call:  # else it was dropped
                    del self._unanswered[slot]
                    answers[slot] = answer
        return answers

    def drop(self, slots: Iterable[Slot]) -> None:
        """Withdraw or cancel the calls of these slots, which then get no answer."""
        with self._giving_up:
            calls = {slot: self._unanswered.pop(slot) for slot in slots if slot in self._unanswered}
            # All are withdrawn first, or cancelling one would make room for the next to start.
            for call in calls.values():
                _RUNNING.withdraw(call)
            for slot, call in calls.items():
                if self._running.pop(call, None):
                    slot.cancel()
                    _RUNNING.release(call)

    def close(self) -> None:
        self.drop(list(self._unanswered))
        self._closed.set()
        self._watchdog.join()

    def _start(self, slot: Slot, call: Future, function: Callable[[], Any]) -> None:
        self._running[call] = slot, time.monotonic() + self._timeout
        slot.thread.submit(call, function)

    def _finish(self, call: Future) -> None:
        if running := self._running.pop(call, None):
            error = call.exception()
            self._answer(running[0], call, call.result() if error is None else Failure.of(error))

    def _answer(self, slot: Slot, call: Future, answer: Any) -> None:
        _RUNNING.release(call)
        self._answers.put((slot, call, answer))

    def _watch(self) -> None:
        seconds = self._timeout
        while not self._closed.wait(min(seconds, threading.TIMEOUT_MAX)):
            now = time.monotonic()
            deadlines = {call: deadline for call, (_, deadline) in self._running.copy().items()}
            with self._giving_up:
                self._time_out([call for call, deadline in deadlines.items() if deadline <= now])
            seconds = min(deadlines.values(), default=now + self._timeout) - time.monotonic()

    def _time_out(self, late: list[Future]) -> None:
        failures = []
        for call in late:
            if running := self._running.pop(call, None):
                slot = running[0]
                problem = f"The environment did not answer within {self._timeout} s."
                text = f"{slot.instance.stack(slot.thread)}{problem} If it is only slow, raise limits.timeout."
                failures.append((slot, call, Failure(StopReason.ENVIRONMENT_TIMEOUT, text)))
                slot.cancel()
                slot.instance.kill()
        if failures:
            bypass_loop_if_blocked(self._patience)  # before the answers let the next calls start
        for failure in failures:
            self._answer(*failure)
