"""Calls to a process for users' code, which can be killed in mid-call with all that it started.

It is a fresh interpreter: forking a trainer isn't safe, and multiprocessing's "spawn" would import the user's script,
and torch with it. It splits in two at once. The child serves calls. The parent only waits on its standard input, so
whatever the child is stuck in, it can end it and all its descendants, when told to or when the trainer dies.
"""

import ctypes
import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pkgutil import resolve_name
from typing import Any

import cloudpickle
import psutil

from lit_rl.runtime.background import ending_forks

POLL_SECONDS = 0.02
_PR_SET_CHILD_SUBREAPER = 36
_MAIN = f"import sys; sys.path[:] = sys.argv[3:]; from {__name__} import main; main(int(sys.argv[1]), sys.argv[2])"


class Unsendable(Exception):
    """A call could not be pickled, so it was not made."""


class ProcessEnded(Exception):
    """The process crashed, or was killed, before it answered."""


class RemoteError(Exception):
    """An exception in the other process, whose text is the traceback there. The exception itself might not travel."""

    pickled = b""

    @classmethod
    def of(cls, error: BaseException) -> "RemoteError":
        remote = cls("\n" + "".join(traceback.format_exception(error)))
        with suppress(Exception):
            remote.pickled = cloudpickle.dumps(error)
        return remote

    def original(self) -> BaseException:
        """Return a copy of the exception, without its causes, or else a `RuntimeError` that names it."""
        try:
            return pickle.loads(self.pickled)
        except Exception:
            return RuntimeError(str(self).splitlines()[-1])


class ProcessCaller(ABC):
    """The trainer's end of a connection to a process that answers calls, one at a time."""

    _connection: Connection

    def __init__(self) -> None:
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
                reply = self._exchange(request, timeout, poll)
            except BaseException:
                self.kill()  # else a late answer would be taken for the next call's
                raise
        if isinstance(result := pickle.loads(reply), RemoteError):
            raise result
        return result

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
            raise ProcessEnded("The process crashed.") from None


def serve_calls(connection: Connection, held: Any) -> None:
    """Answer a `ProcessCaller`'s calls on this object, until the connection is lost."""
    while True:
        _answer_call(connection, lambda function: function(held))


def _answer_call(connection: Connection, run: Callable[[Callable], Any]) -> None:
    """Receive one function, and send back what `run` returns or raises for it."""
    request = connection.recv_bytes()
    try:
        with ending_forks():
            reply = cloudpickle.dumps(run(pickle.loads(request)))
    except BaseException as error:
        reply = cloudpickle.dumps(RemoteError.of(error))
    connection.send_bytes(reply)


class Subprocess(ProcessCaller):
    """The trainer's end of a new process. The first call takes no argument, and makes the object that it holds.

    In the process, the module-level function `serve` then takes over the connection and that object.
    """

    def __init__(self, serve: Callable = serve_calls, variables: Mapping[str, str] | None = None) -> None:
        super().__init__()
        self._connection, theirs = Pipe()
        with theirs:
            arguments = [str(theirs.fileno()), f"{serve.__module__}:{serve.__name__}", *map(str, sys.path)]
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", _MAIN, *arguments],
                stdin=subprocess.PIPE,
                env=variables,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def kill(self) -> None:
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):  # it has ended already
            os.write(self._process.stdin.fileno(), b"\n")
        self._process.wait()

    def close(self) -> None:
        self._process.communicate(b"\n")
        self._connection.close()


def private_connection(descriptor: int) -> Connection:
    """Return a connection that no child of this process inherits. Held open there, it would hide a crash."""
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    os.register_at_fork(after_in_child=connection.close)
    return connection


def main(descriptor: int, serve: str) -> None:
    for number in (signal.SIGTERM, signal.SIGUSR1):  # sent to a whole job, they must not turn a call into a failure
        signal.signal(number, lambda *_: None)
    if sys.platform == "linux":  # make an orphan, such as a daemon, stay a descendant
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that an orphan leaves no zombie
    if os.fork():
        os.close(descriptor)
        os.read(0, 1)
        _kill_descendants()
    else:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        connection = private_connection(descriptor)
        loaded: list[Any] = []
        with suppress(EOFError, ConnectionError):  # the trainer has gone
            _answer_call(connection, lambda load: loaded.append(load()))
            if loaded:
                resolve_name(serve)(connection, loaded[0])


def _kill_descendants() -> None:
    """Kill all descendants, and then this process. They may have left its group, and may be starting more."""
    killed: set[psutil.Process] = set()
    try:
        while found := set(psutil.Process().children(recursive=True)) - killed:
            for process in found:
                with suppress(psutil.Error):
                    process.kill()
            psutil.wait_procs(found, timeout=1)
            killed |= found
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)  # which also reaches orphans that this system gave to init
