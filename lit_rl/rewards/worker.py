"""A process that runs one reward function, and can be killed in mid-call."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import replace
from functools import partial

from lit_rl.errors import LitRLError, require
from lit_rl.rewards.call import Outcome, RewardCall, RewardFailure
from lit_rl.rewards.reward import RewardFunction
from lit_rl.runtime.processes import ProcessEnded, RemoteError, Subprocess, Unsendable


class Worker:
    """Runs calls, one at a time, in a process that is replaced if it ends. `load` returns the function there."""

    def __init__(self, name: str, load: Callable[[], RewardFunction]) -> None:
        require(os.name == "posix", f"The reward {name!r} needs a worker process, so Linux or macOS. Make it async.")
        self._name = name
        self._load = load
        self._process: Subprocess | None = None
        self._lock = threading.Lock()
        self._killed = False

    def start(self) -> None:
        """Start a process, unless one runs, and load the function. Imports can be slow, so no time-out applies."""
        with self._lock:
            if self._killed:
                raise CancelledError
            if self._process is not None and self._process.alive:
                return
            self.close()
            self._process = Subprocess()
        failure = self._call(self._load, None, "Open connections, files and locks inside the function.")
        if isinstance(failure, RewardFailure):
            self._process.kill()
            raise LitRLError(
                f"The reward {self._name!r} can't be loaded in a worker process: it {failure.problem}. Define it in "
                "a module that can be imported, or remove its timeout and concurrency."
            ) from failure.cause

    def run(self, call: RewardCall, timeout: float | None) -> Outcome:
        self.start()
        return self._call(partial(_run, call), timeout, "Have it name only the arguments it needs, without **kwargs.")

    def kill(self) -> None:
        """End the process for good. Any thread may do this, and a call in progress then fails."""
        with self._lock:
            self._killed = True
            if self._process is not None:
                self._process.kill()

    def close(self) -> None:
        """End the process and free its connection, while no call is in progress."""
        if self._process is not None:
            self._process.close()
            self._process = None

    def _call(self, function: Callable, timeout: float | None, cure_if_unsendable: str) -> Outcome:
        assert self._process is not None
        try:
            return self._process.call(function, timeout)
        except TimeoutError:
            return RewardFailure.timed_out(timeout)
        except ProcessEnded:
            return RewardFailure("crashed its worker process")
        except RemoteError as remote:
            return replace(RewardFailure.raised(remote.original()), cause=remote)
        except Unsendable as error:
            raise LitRLError(
                f"The reward {self._name!r} runs in a worker process, but something it needs can't be sent there "
                f"({error}). {cure_if_unsendable} Or make it async, or remove its timeout and concurrency."
            ) from error.__cause__


def _run(call: RewardCall, function: RewardFunction) -> Outcome:
    """Make the call in the worker. A failure's cause travels as text, since an exception might not pickle."""
    outcome = call.run(function)
    if isinstance(outcome, RewardFailure) and outcome.cause is not None:
        return replace(outcome, cause=RemoteError.of(outcome.cause))
    return outcome
