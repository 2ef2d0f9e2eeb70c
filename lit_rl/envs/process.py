"""Environments in processes of their own, which have their own globals and can be killed in mid-call.

A rollout starts one fresh interpreter, the fork server. It imports the factory's modules once, and then forks a process
for each episode. In the pool, a `ProcessInstance` stands for the `Instance` in that process.
"""

import asyncio
import inspect
import os
import pickle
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

import cloudpickle
import psutil

from lit_rl.envs.failures import Failure
from lit_rl.envs.instance import Instance, Opening
from lit_rl.envs.protocol import StepResult
from lit_rl.errors import LitRLError, require
from lit_rl.runtime import processes
from lit_rl.runtime.background import ending_forks, resolve
from lit_rl.runtime.processes import ProcessCaller, ProcessEnded, RemoteError, Subprocess, Unsendable
from lit_rl.runtime.threads import SerialThread
from lit_rl.types import Step, StopReason

ENDED = "The environment's process has ended: it crashed, or was killed for its memory."


class ForkServer(Subprocess):
    """Forks a process for each episode. Closing it ends them all, and whatever they started."""

    def __init__(self, new_instance: Callable[[], Instance], poll: Callable[[], None]) -> None:
        require(os.name == "posix", "An environment in its own process needs Linux or macOS.")
        super().__init__(_serve_forks, {"PYTHONHASHSEED": "0"} | dict(os.environ))  # so that sets keep their order
        try:
            self.call(lambda: new_instance, poll=poll)
        except BaseException as error:
            self.close()
            if isinstance(error, Unsendable):
                raise LitRLError(
                    f"The environment can't be sent to a process of its own ({error}). Open connections, files and "
                    "locks in its reset, or turn own_process off."
                ) from error.__cause__
            if isinstance(error, RemoteError | ProcessEnded):
                raise LitRLError(
                    "The environment can't be loaded in a process of its own. Define it in a module that can be "
                    f"imported, or turn own_process off. {error}"
                ) from None
            raise

    def fork(self) -> tuple[Connection, int]:
        """Return a connection to a new process, and its id, which is also that of its process group."""
        ours, theirs = Pipe()
        with theirs, self._lock:
            send_handle(self._connection, theirs.fileno(), None)
        return ours, ours.recv()


class ProcessInstance(ProcessCaller):
    """Stands for an `Instance` in another process. `timeout` bounds the calls that reward functions make."""

    def __init__(self, server: ForkServer, timeout: float | None) -> None:
        super().__init__()
        self.exposed = _EnvironmentProxy(self)
        self.alive = False
        self._server = server
        self._timeout = timeout
        self._pid: int | None = None

    def open(self, row: dict, seed: int) -> Opening | Failure:
        self._connection, self._pid = self._server.fork()
        self.alive = True
        return self._call_for_pool(partial(_seed_and_open, row, seed))

    def step(self, step: Step) -> StepResult | Failure:
        return self._call_for_pool(methodcaller("step", step))

    def reward_at_limit(self, reason: StopReason) -> float | Failure | None:
        return self._call_for_pool(methodcaller("reward_at_limit", reason))

    def stack(self, caller: SerialThread) -> str:
        return ""  # the calling thread only waits

    def close(self) -> Failure | None:
        failure = self._call_for_pool(methodcaller("close")) if self.alive else None
        if self._pid is not None:
            self._kill_group(self._pid)
            with self._lock:
                self._connection.close()
        return failure

    def kill(self) -> None:
        if self._pid is not None:
            with suppress(psutil.Error):
                for process in psutil.Process(self._pid).children(recursive=True):
                    process.kill()
            self._kill_group(self._pid)

    def call_for_reward(self, function: Callable[[Instance], Any]) -> Any:
        """Make a call that raises here whatever it raises there."""
        require(self.alive, "The environment has closed. To see it alive, name `environments` as an argument.")
        try:
            return self.call(function, self._timeout)
        except TimeoutError:
            problem = f"The environment did not answer within {self._timeout} s. Raise limits.timeout."
            raise LitRLError(problem) from None
        except ProcessEnded:
            raise LitRLError(ENDED) from None
        except RemoteError as remote:
            error = remote.original()
            error.add_note(f"In the environment's process:{remote}")
            raise error from None

    def _call_for_pool(self, function: Callable[[Instance], Any]) -> Any:
        """Make a call that gives a `Failure` if it fails. The pool keeps the time."""
        try:
            return self.call(partial(_result_or_failure, function))
        except ProcessEnded:
            return Failure(StopReason.ENVIRONMENT_ERROR, ENDED)

    def _kill_group(self, pid: int) -> None:
        self.alive = False
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)  # the id is still its own, since the server reaps no child


class _EnvironmentProxy:
    """What a reward function sees of an environment in another process: copies of its attributes, and its methods."""

    def __init__(self, instance: ProcessInstance) -> None:
        self.__instance = instance  # mangled, so that it hides none of the environment's names

    def __getattr__(self, name: str) -> Any:
        kind, value = self.__instance.call_for_reward(partial(_attribute, name))
        if kind == "value":
            return value

        def method(*arguments: Any, **keywords: Any) -> Any:
            return self.__instance.call_for_reward(partial(_call_method, name, arguments, keywords))

        return partial(asyncio.to_thread, method) if kind == "async" else method

    def __reduce__(self) -> tuple:
        """Give a reward's worker process a copy of the environment, or `None` once it has closed."""
        instance = self.__instance
        return pickle.loads, (instance.call_for_reward(_pickled) if instance.alive else pickle.dumps(None),)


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
                _serve_episode(processes.private_connection(descriptor), new_instance())
        os.close(descriptor)


def _serve_episode(connection: Connection, instance: Instance) -> None:
    instance.in_own_process = True
    with suppress(EOFError, ConnectionError):  # the trainer has gone
        connection.send(os.getpid())
        processes.serve_calls(connection, instance)


def _seed_and_open(row: dict, seed: int, instance: Instance) -> Opening:
    seed_globals(seed)  # else every fork would start from the server's state of numpy.random
    return instance.open(row, seed)


def _result_or_failure(function: Callable[[Instance], Any], instance: Instance) -> Any:
    """Judge an error where it was raised, since a copy loses the causes that tell whose fault it is."""
    try:
        with ending_forks():
            return function(instance)
    except BaseException as error:
        return Failure.of(error)


def _attribute(name: str, instance: Instance) -> tuple[str, Any]:
    value = getattr(instance.exposed, name)
    if inspect.isroutine(value):
        return "async" if inspect.iscoroutinefunction(value) else "method", None
    try:
        cloudpickle.dumps(value)
    except Exception as error:
        cure = "Give the environment a method that uses it, and call that."
        raise LitRLError(f"The environment's {name!r} can't be copied from its process ({error}). {cure}") from None
    return "value", value


def _call_method(name: str, arguments: tuple, keywords: dict[str, Any], instance: Instance) -> Any:
    return resolve(getattr(instance.exposed, name)(*arguments, **keywords))


def _pickled(instance: Instance) -> bytes:
    return cloudpickle.dumps(instance.exposed)
