"""A process that runs one reward function, and can be killed in mid-call.

It is a fresh interpreter: forking a trainer isn't safe, and multiprocessing's "spawn" would import the user's script,
and torch with it. It splits in two at once. The child serves calls. The parent only waits on its standard input, so
whatever the function is stuck in, it can end the child and all that the child started, when told to or when the trainer
dies.
"""

import ctypes
import os
import pickle
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection, Pipe
from typing import Any

import cloudpickle
import psutil

from lit_rl.errors import LitRLError, require
from lit_rl.rewards.call import Call, Failure, Outcome
from lit_rl.rewards.reward import RewardFunction

_PR_SET_CHILD_SUBREAPER = 36
_MAIN = "import sys; sys.path[:] = sys.argv[2:]; from lit_rl.rewards.worker import main; main(int(sys.argv[1]))"


class WorkerTraceback(Exception):
    """The text of a traceback from a worker. The exception itself might not survive pickling."""


class Worker:
    """The trainer's end of one worker process, whose function is what `load` returns there."""

    def __init__(self, name: str, load: Callable[[], RewardFunction]) -> None:
        require(os.name == "posix", f"The reward {name!r} needs a worker process, so Linux or macOS. Make it async.")
        self._name = name
        self._load = self._pickle(load, "Open connections, files and locks inside the function.")
        self._loaded = False
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", _MAIN, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def wait_until_loaded(self) -> None:
        """Imports can be slow, so they don't count against any call's time."""
        if self._loaded:
            return
        failure = self._ask(self._load, timeout=None)
        if failure is not None:
            self.kill()
            raise LitRLError(
                f"The reward {self._name!r} can't be loaded in a worker process: it {failure.problem}. Define it in "
                "a module that can be imported, or remove its timeout and concurrency."
            ) from failure.cause
        self._loaded = True

    def run(self, call: Call, timeout: float | None) -> Outcome:
        self.wait_until_loaded()
        return self._ask(self._pickle(call, "Have it name only the arguments it needs, without **kwargs."), timeout)

    def kill(self) -> None:
        """End the process and wait for it. Any thread may call this, and a call in progress then fails."""
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):  # it has ended already
            os.write(self._process.stdin.fileno(), b"\n")
        self._process.wait()

    def close(self) -> None:
        self._process.communicate(b"\n")
        self._connection.close()

    def _ask(self, request: bytes, timeout: float | None) -> Any:
        try:
            self._connection.send_bytes(request)
            if self._connection.poll(timeout):
                return self._connection.recv()
            failure = Failure.timed_out(timeout)
        except (EOFError, OSError):
            failure = Failure("crashed its worker process")
        self.kill()
        return failure

    def _pickle(self, value: Any, cure: str) -> bytes:
        try:
            return cloudpickle.dumps(value)
        except Exception as error:
            raise LitRLError(
                f"The reward {self._name!r} runs in a worker process, but something it needs can't be sent there "
                f"({error}). {cure} Or make it async, or remove its timeout and concurrency."
            ) from error


def main(descriptor: int) -> None:
    for number in (signal.SIGTERM, signal.SIGUSR1):  # sent to a whole job, they must not turn a reward into a failure
        signal.signal(number, lambda *_: None)
    if sys.platform == "linux":  # an orphan, such as a daemon, then stays a descendant
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # and leaves no zombie
    if os.fork():
        os.close(descriptor)
        os.read(0, 1)
        _kill_descendants()
    else:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.set_inheritable(descriptor, False)
        connection = Connection(descriptor)
        os.register_at_fork(after_in_child=connection.close)  # held open by a fork, it would hide a crash
        with suppress(EOFError, ConnectionError):  # the trainer has gone
            _serve(connection)


def _kill_descendants() -> None:
    """And then this process. They may have left its process group, and may be starting more."""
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


def _serve(connection: Connection) -> None:
    request = connection.recv_bytes()
    try:
        function = pickle.loads(request)()
    except Exception as error:
        connection.send(_portable(Failure.raised(error)))
        return
    connection.send(None)
    while True:
        connection.send_bytes(cloudpickle.dumps(_portable(connection.recv().run(function))))


def _portable(outcome: Outcome) -> Outcome:
    if isinstance(outcome, Failure) and outcome.cause is not None:
        return replace(outcome, cause=WorkerTraceback("\n" + "".join(traceback.format_exception(outcome.cause))))
    return outcome
