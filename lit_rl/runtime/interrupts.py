"""Breaking off users' code that runs in the trainer's thread, and so never polls."""

import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_inside: set[threading.Thread] = set()


class _Interrupt(KeyboardInterrupt):
    """Breaks off a call. It passes `except Exception`, and subprocess and asyncio know how to clean up after it."""


def call_interruptibly(function: Callable[[], T], poll: Callable[[], None]) -> T:
    """Call the function so that `interrupt` may break it off, in which case `poll` raises the reason."""
    thread = threading.current_thread()
    try:
        try:
            _inside.add(thread)
            return function()
        finally:
            _inside.discard(thread)
    except _Interrupt:
        _inside.discard(thread)  # it may have come in the `finally`
        poll()
        raise


def can_interrupt() -> bool:
    return threading.main_thread() in _inside


def interrupt() -> None:
    """From a signal handler, break off the main thread's `call_interruptibly`, if it is in one."""
    if can_interrupt():
        raise _Interrupt
