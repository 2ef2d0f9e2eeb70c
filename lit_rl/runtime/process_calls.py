"""Calling a function in another process, on an object that the process holds."""

import pickle
import threading
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from lit_rl.runtime.background import ending_forks

POLL_SECONDS = 0.02


class Unsendable(Exception):
    """A call could not be pickled, so it was not made."""


class ProcessEnded(Exception):
    """The process crashed, or was killed, before it answered."""


class RemoteError(Exception):
    """An exception in the other process, whose text is the traceback there. The exception itself might not travel."""

    _summary: str
    _pickled = b""

    @classmethod
    def of(cls, error: BaseException) -> "RemoteError":
        remote = cls("\n" + "".join(traceback.format_exception(error)))
        remote._summary = f"{type(error).__name__}: {error}"
        with suppress(Exception):
            remote._pickled = cloudpickle.dumps(error)
        return remote

    def original(self) -> BaseException:
        """Return a copy of the exception, without its causes, or else a `RuntimeError` that names it."""
        try:
            return pickle.loads(self._pickled)
        except Exception:
            return RuntimeError(self._summary)


class ProcessCaller(ABC):
    """The trainer's end of a connection to a process that answers calls, one at a time."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._lock = threading.Lock()

    @abstractmethod
    def kill(self) -> None:
        """End the process and all that it started. Any thread may do this, and a call in progress then fails."""

    def call(self, function: Callable, timeout: float | None = None, poll: Callable[[], None] | None = None) -> Any:
        """Return what the function returns in the process, where it is given the object that the process holds.

        The wait ends with a `TimeoutError` after `timeout` seconds, or else with whatever `poll` raises. Any other
        failure is an `Unsendable`, a `ProcessEnded` or a `RemoteError`.
        """
        try:
            request = cloudpickle.dumps(function)
        except Exception as error:
            raise Unsendable(error) from error
        with self._lock:
            try:
                pickled = self._exchange(request, timeout, poll)
            except BaseException:
                self.kill()  # else a late answer would be taken for the next call's
                raise
        if isinstance(reply := pickle.loads(pickled), RemoteError):
            raise reply
        return reply

    def _exchange(self, request: bytes, timeout: float | None, poll: Callable[[], None] | None) -> bytes:
        with suppress(ConnectionError):  # a process that has ended is noticed below
            self._connection.send_bytes(request)
        if timeout is not None and not self._connection.poll(timeout):
            raise TimeoutError
        while poll and not self._connection.poll(POLL_SECONDS):
            poll()
        try:
            return self._connection.recv_bytes()
        except (EOFError, OSError):
            raise ProcessEnded from None


def serve_calls(connection: Connection, held: Any) -> None:
    """Answer a `ProcessCaller`'s calls on this object, until the connection is lost."""
    while True:
        answer_call(connection, lambda function: function(held))


def answer_call(connection: Connection, run: Callable[[Callable], Any]) -> None:
    """Receive one function, and send back what `run` returns or raises for it."""
    request = connection.recv_bytes()
    try:
        with ending_forks():
            reply = cloudpickle.dumps(run(pickle.loads(request)))
    except BaseException as error:
        reply = cloudpickle.dumps(RemoteError.of(error))
    connection.send_bytes(reply)
