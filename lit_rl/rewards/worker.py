"""A process that runs one reward function, and can be killed in mid-call."""

import os
import pickle
import traceback
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from lit_rl.errors import LitRLError, require
from lit_rl.rewards.call import Call, Failure, Outcome
from lit_rl.rewards.reward import RewardFunction
from lit_rl.runtime.processes import Subprocess


class WorkerTraceback(Exception):
    """The text of a traceback from a worker. The exception itself might not survive pickling."""


class Worker(Subprocess):
    """The trainer's end of one worker process, whose function is what `load` returns there."""

    def __init__(self, name: str, load: Callable[[], RewardFunction]) -> None:
        require(os.name == "posix", f"The reward {name!r} needs a worker process, so Linux or macOS. Make it async.")
        self._name = name
        self._load = self._pickle(load, "Open connections, files and locks inside the function.")
        self._loaded = False
        super().__init__(_serve)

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

    def _ask(self, request: bytes, timeout: float | None) -> Any:
        try:
            self.connection.send_bytes(request)
            if self.connection.poll(timeout):
                return self.connection.recv()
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
