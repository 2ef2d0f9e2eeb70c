"""A bound that holds over all the rollouts under way in a process."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping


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
