"""Environments in processes of their own, which have their own globals and can be killed in mid-call.

A rollout starts one fresh interpreter, the fork server. It imports the factory's modules once, and then forks a process
for each episode. In the pool, a `ProcessInstance` stands for the `Instance` in that process.
"""

import os
import random
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle, send_handle
from operator import methodcaller
from typing import Any

import psutil

from lit_rl.envs.failures import Failure
from lit_rl.envs.instance import Instance, Opening
from lit_rl.envs.protocol import StepResult
from lit_rl.envs.proxy import EnvironmentProxy
from lit_rl.errors import LitRLError, require
from lit_rl.runtime.background import ending_forks
from lit_rl.runtime.process_calls import ProcessCaller, ProcessEnded, RemoteError, Unsendable, serve_calls
from lit_rl.runtime.processes import Subprocess, private_connection
from lit_rl.runtime.threads import SerialThread
from lit_rl.types import Step, StopReason

ENDED = "The environment's process has ended: it crashed, or was killed for its memory."


class EpisodeProcess(ProcessCaller):
    """The trainer's end of one episode's process, which leads a process group."""

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self.ended = False
        self._pid = connection.recv()  # it stays the process's own, since the server reaps no child

    def kill(self) -> None:
        with suppress(psutil.Error):
            for process in psutil.Process(self._pid).children(recursive=True):
                process.kill()
        self._kill_group()

    def close(self) -> None:
        self._kill_group()
        with self._lock:
            self._connection.close()

    def _kill_group(self) -> None:
        self.ended = True
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._pid, signal.SIGKILL)


class ForkServer(Subprocess):
    """Forks a process for each episode. Closing it ends them all, and whatever they started."""

    def __init__(self, new_instance: Callable[[], Instance], poll: Callable[[], None]) -> None:
        require(os.name == "posix", "An environment in its own process needs Linux or macOS.")
        super().__init__(_serve_forks, {"PYTHONHASHSEED": "0"} | dict(os.environ))  # so that sets keep their order
        try:
            self._load(new_instance, poll)
        except BaseException:
            self.close()
            raise

    def fork(self) -> EpisodeProcess:
        ours, theirs = Pipe()
        with theirs, self._lock:
            send_handle(self._connection, theirs.fileno(), None)
        return EpisodeProcess(ours)

    def _load(self, new_instance: Callable[[], Instance], poll: Callable[[], None]) -> None:
        try:
            self.call(lambda: new_instance, poll=poll)
        except Unsendable as error:
            raise LitRLError(
                f"The environment can't be sent to a process of its own ({error}). Open connections, files and locks "
                "in its reset, or turn own_process off."
            ) from error.__cause__
        except (RemoteError, ProcessEnded) as error:
            problem = error if isinstance(error, RemoteError) else "\nThe process crashed."
            raise LitRLError(
                "The environment can't be loaded in a process of its own. Define it in a module that can be imported, "
                f"or turn own_process off.{problem}"
            ) from None


class ProcessInstance:
    """Stands for an `Instance` in another process. `timeout` bounds the calls that reward functions make."""

    def __init__(self, server: ForkServer, timeout: float | None) -> None:
        self.exposed = EnvironmentProxy(self._look, self._is_alive)
        self._server = server
        self._timeout = timeout
        self._process: EpisodeProcess | None = None

    def open(self, row: dict, seed: int) -> Opening | Failure:
        self._process = self._server.fork()
        return self._call(partial(_seed_and_open, row=row, seed=seed))

    def step(self, step: Step) -> StepResult | Failure:
        return self._call(methodcaller("step", step))

    def reward_at_limit(self, reason: StopReason) -> float | Failure | None:
        return self._call(methodcaller("reward_at_limit", reason))

    def stack(self, caller: SerialThread) -> str:
        return ""  # the calling thread only waits

    def close(self) -> Failure | None:
        failure = self._call(methodcaller("close")) if self._is_alive() else None
        if self._process is not None:
            self._process.close()
        return failure

    def kill(self) -> None:
        if self._process is not None:
            self._process.kill()

    def _is_alive(self) -> bool:
        return self._process is not None and not self._process.ended

    def _call(self, function: Callable[[Instance], Any]) -> Any:
        """Make one of the pool's calls, for which the pool keeps the time."""
        assert self._process is not None
        try:
            return self._process.call(partial(_result_or_failure, function))
        except ProcessEnded:
            return Failure(StopReason.ENVIRONMENT_ERROR, ENDED)

    def _look(self, function: Callable[[Instance], Any]) -> Any:
        """Make a reward function's call, which raises here whatever it raises there."""
        if self._process is None or self._process.ended:
            raise LitRLError("The environment has closed. To see it alive, name `environments` as an argument.")
        try:
            return self._process.call(function, self._timeout)
        except TimeoutError:
            raise LitRLError(
                f"The environment did not answer within {self._timeout} s. Raise limits.timeout."
            ) from None
        except ProcessEnded:
            raise LitRLError(ENDED) from None
        except RemoteError as remote:
            error = remote.original()
            error.add_note(f"In the environment's process:{remote}")
            raise error from None


def seed_globals(seed: int) -> None:
    """Seed `random` and `numpy.random`, for code that draws from them directly."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(random.Random(seed).getrandbits(32))


# The rest runs in the other processes.


def _serve_forks(connection: Connection, new_instance: Callable[[], Instance]) -> None:
    while True:
        descriptor = recv_handle(connection)
        with ending_forks():
            if not os.fork():
                os.setsid()
                _serve_episode(private_connection(descriptor), new_instance())
        os.close(descriptor)


def _serve_episode(connection: Connection, instance: Instance) -> None:
    instance.in_own_process = True
    with suppress(EOFError, ConnectionError):  # the trainer has gone
        connection.send(os.getpid())
        serve_calls(connection, instance)


def _seed_and_open(instance: Instance, row: dict, seed: int) -> Opening:
    seed_globals(seed)  # else every fork would start from the server's state of numpy.random
    return instance.open(row, seed)


def _result_or_failure(function: Callable[[Instance], Any], instance: Instance) -> Any:
    """Judge an error where it was raised, since a copy loses the causes that tell whose fault it is."""
    try:
        with ending_forks():
            return function(instance)
    except BaseException as error:
        return Failure.of(error)
