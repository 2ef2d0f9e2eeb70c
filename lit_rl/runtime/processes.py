"""A process for users' code, which can be killed in mid-call with all that it started.

It is a fresh interpreter: forking a trainer isn't safe, and multiprocessing's "spawn" would import the user's script,
and torch with it. It splits in two at once. The child serves calls. The parent only waits on its standard input, so
whatever the child is stuck in, it can end it and all its descendants, when told to or when the trainer dies.
"""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pkgutil import resolve_name
from typing import Any

import psutil

from lit_rl.runtime.process_calls import ProcessCaller, answer_call, serve_calls

_PR_SET_CHILD_SUBREAPER = 36
_MAIN = f"import sys; sys.path[:] = sys.argv[3:]; from {__name__} import main; main(int(sys.argv[1]), sys.argv[2])"


class Subprocess(ProcessCaller):
    """The trainer's end of such a process. The first call takes no argument, and makes the object that it holds.

    Args:
        serve: A module's function, which then takes over the process's connection and that object.
        variables: The process's environment variables. By default, the trainer's.
    """

    def __init__(
        self, serve: Callable[[Connection, Any], None] = serve_calls, variables: Mapping[str, str] | None = None
    ) -> None:
        ours, theirs = Pipe()
        super().__init__(ours)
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
        with suppress(EOFError, ConnectionError):  # the trainer has gone
            _load_and_serve(private_connection(descriptor), resolve_name(serve))


def _load_and_serve(connection: Connection, serve: Callable[[Connection, Any], None]) -> None:
    loaded: list[Any] = []
    answer_call(connection, lambda load: loaded.append(load()))
    if loaded:
        serve(connection, loaded[0])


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
