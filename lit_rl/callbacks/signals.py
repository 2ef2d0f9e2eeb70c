"""Hearing of a signal at once, whichever rank it reached and whatever that rank is doing.

Python runs a handler only between bytecodes, so a rank that waits in a collective would notice nothing until the others
had finished sampling. A thread therefore reads signals from Python's wakeup socket, and passes them on through the
process group's store, which needs no rank's main thread. It also prods the main thread out of any reward function.
"""

import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import FrameType
from typing import Any, ClassVar

from torch.distributed import Store

from lit_rl.runtime.interrupts import can_interrupt, interrupt

POLL_SECONDS = 0.1
SECONDS_TO_FOLLOW_A_FAILURE = 5.0
SECONDS_BETWEEN_PRODS = 1.0  # A reward may clean up meanwhile, or catch the interruption and go on.
PRODS_BEFORE_A_WARNING = 10
STUCK = (
    "\nA reward function can't be broken off, so the run saves only once it returns. Next time, run it in a worker "
    "process with Reward(function, timeout=...).\n"
)
PROD = getattr(signal, "SIGURG", None)  # A real signal breaks off system calls, and this one is otherwise ignored.


class Listener:
    """Listens from when it is made until `close`. Make it on the main thread.

    Args:
        signals: The signals to catch.
        store: What all ranks share, if there are several.
        before_exit: Called before the listener ends the process, at a second Ctrl-C or after another rank has failed.
    """

    open: ClassVar[list["Listener"]] = []

    def __init__(self, signals: Iterable[int], store: Store | None, before_exit: Callable[[], None]) -> None:
        self.heard: int | None = None  # This is the first signal to reach any rank.
        self._store, self._before_exit = store, before_exit
        self._interactive = hasattr(sys, "ps1")
        self._main_thread = threading.get_ident()
        self._prods, self._next_prod = 0, 0.0
        self._closed = threading.Event()
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        self._previous_socket = signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)
        self._signals = set(signals)
        self._previous: dict[int, Any] = {number: signal.getsignal(number) for number in self._signals}
        for number in self._signals:
            signal.signal(number, self._handle)
        if PROD:
            self._previous[PROD] = signal.signal(PROD, lambda *_: interrupt() if self.heard else None)
        self._thread = threading.Thread(target=self._watch, name="lit_rl signals", daemon=True)
        self._thread.start()
        self.open.append(self)

    def hear(self, number: int) -> None:
        self.heard = self.heard or number

    def close(self, failed: bool) -> None:
        """Stop listening. If this rank has `failed`, the others end too, even from inside a collective."""
        if failed and self._store is not None:
            with suppress(RuntimeError):  # The store went down with its rank.
                self._store.set("failed", "yes")
        self._closed.set()
        self.restore_handlers()
        self._writer.close()  # This wakes the thread.
        self._thread.join(timeout=SECONDS_TO_FOLLOW_A_FAILURE)

    def restore_handlers(self) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        signal.set_wakeup_fd(self._previous_socket)
        self.open.remove(self)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.hear(number)
        if number == signal.SIGINT and self._interactive:  # A second Ctrl-C must spare the notebook's kernel.
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if number == signal.SIGTERM and callable(self._previous[number]):
            self._previous[number](number, frame)
        interrupt()

    def _watch(self) -> None:
        interrupts = 0
        with self._reader:
            while not self._closed.is_set():
                ready = select.select([self._reader], [], [], POLL_SECONDS)[0]
                for number in self._reader.recv(64) if ready else b"":
                    if number in self._signals:
                        self.hear(number)
                    interrupts += number == signal.SIGINT
                if interrupts > 1 and not self._interactive:
                    self._exit(130, "Interrupted again: exiting without saving.")
                if self._store is not None:
                    try:
                        self._exchange(self._store)
                    except RuntimeError:
                        self._store = None
                self._prod()

    def _prod(self) -> None:
        if not self.heard:  # The handler makes the first attempt.
            self._next_prod = time.monotonic() + SECONDS_BETWEEN_PRODS
        elif PROD and can_interrupt() and time.monotonic() > self._next_prod:
            self._prods, self._next_prod = self._prods + 1, time.monotonic() + SECONDS_BETWEEN_PRODS
            signal.pthread_kill(self._main_thread, PROD)
            if self._prods == PRODS_BEFORE_A_WARNING:
                with suppress(OSError):  # The reader has gone.
                    os.write(2, STUCK.encode())

    def _exchange(self, store: Store) -> None:
        if store.check(["signal"]):
            self.hear(int(store.get("signal")))
        elif self.heard:
            store.set("signal", str(int(self.heard)))
        if store.check(["failed"]) and not self._closed.wait(SECONDS_TO_FOLLOW_A_FAILURE):
            self._exit(1, "Another rank has failed, so this one ends too.")

    def _exit(self, status: int, message: str) -> None:
        try:
            self._before_exit()
            os.write(2, f"\n{message}\n".encode())
        finally:
            os._exit(status)


def _deafen_forked_child() -> None:
    """Stop listening in a fork. A reward's worker would survive SIGTERM, and pass it on to the run as preemption."""
    for listener in Listener.open[::-1]:
        listener.restore_handlers()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_deafen_forked_child)
