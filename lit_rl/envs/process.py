"""Environments in processes of their own, which have their own globals and can be killed in mid-call.

A rollout starts one fresh interpreter, which imports the factory's modules once and then forks for each episode.
"""

import asyncio
import inspect
import os
import pickle
import random
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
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
from lit_rl.runtime.background import ending_forks, resolve
from lit_rl.runtime.processes import Subprocess, private_connection
from lit_rl.runtime.threads import SerialThread
from lit_rl.types import Step, StopReason


class ForkServer(Subprocess):
    """Forks a process for each episode. Closing it ends them all, and whatever they started."""

    def __init__(self, new_instance: Callable[[], Instance], poll: Callable[[], None]) -> None:
        require(os.name == "posix", "An environment in its own process needs Linux or macOS.")
        try:
            pickled = cloudpickle.dumps(new_instance)
        except Exception as error:
            raise LitRLError(
                f"The environment can't be sent to a process of its own ({error}). Open connections, files and locks "
                "in its reset, or turn own_process off."
            ) from error
        super().__init__(_serve_forks, {"PYTHONHASHSEED": "0"} | dict(os.environ))  # so that sets keep their order
        self._lock = threading.Lock()
        try:
            self._load(pickled, poll)
        except BaseException:
            self.close()
            raise

    def _load(self, pickled: bytes, poll: Callable[[], None]) -> None:
        try:
            self.connection.send_bytes(pickled)
            while not self.connection.poll(0.02):
                poll()
            problem = self.connection.recv()
        except (EOFError, ConnectionError):
            problem = "The process crashed."
        require(
            problem is None,
            "The environment can't be loaded in a process of its own. Define it in a module that can be imported, or "
            f"turn own_process off.\n{problem}",
        )

    def fork(self) -> tuple[Connection, int]:
        """A connection to a new process, and the id of its process group."""
        ours, theirs = Pipe()
        with theirs, self._lock:
            send_handle(self.connection, theirs.fileno(), None)
        return ours, ours.recv()


@dataclass(frozen=True)
class _Raised:
    error: BaseException
    failure: Failure  # made where it was raised, since a copy of an error loses its causes


class ProcessInstance:
    """Stands for an `Instance` in another process. `timeout` bounds the calls that reward functions make."""

    def __init__(self, server: ForkServer, timeout: float | None) -> None:
        self.exposed = _Proxy(self)
        self.ended = False
        self._server, self._timeout = server, timeout
        self._connection: Connection | None = None
        self._pid: int | None = None
        self._lock = threading.Lock()

    def open(self, row: dict, seed: int) -> Opening | Failure:
        with self._lock:
            self._connection, self._pid = self._server.fork()
        return self._call(_seed_and_open, row, seed)

    def step(self, step: Step) -> StepResult | Failure:
        return self._call(methodcaller("step", step))

    def reward_at_limit(self, reason: StopReason) -> float | Failure | None:
        return self._call(methodcaller("reward_at_limit", reason))

    def stack(self, caller: SerialThread) -> str:
        return ""  # the caller only waits

    def close(self) -> Failure | None:
        failure = None if self.ended or self._pid is None else self._call(methodcaller("close"))
        self._kill_group()
        with self._lock:
            if self._connection is not None:
                self._connection.close()
        return failure

    def kill(self) -> None:
        """End the process and its descendants. Any thread may call this, and a call in progress then fails."""
        with suppress(psutil.Error):
            for process in psutil.Process(self._pid).children(recursive=True) if self._pid else ():
                process.kill()
        self._kill_group()

    def look(self, function: Callable, *arguments: Any) -> Any:
        """For a reward function: what `function(instance, *arguments)` returns or raises over there."""
        require(not self.ended, "The environment has closed. To see it alive, name `environments` as an argument.")
        reply = self._ask(function, arguments, self._timeout)
        if isinstance(reply, _Raised):
            reply.error.add_note(f"In the environment's process:\n{reply.failure.traceback}")
            raise reply.error
        return reply

    def _call(self, function: Callable, *arguments: Any) -> Any:
        reply = self._ask(function, arguments, timeout=None)  # the pool keeps the time
        return reply.failure if isinstance(reply, _Raised) else reply

    def _ask(self, function: Callable, arguments: tuple, timeout: float | None) -> Any:
        request = cloudpickle.dumps((function, arguments))
        with self._lock:
            assert self._connection is not None
            try:
                self._connection.send_bytes(request)
                if not self._connection.poll(timeout):
                    raise LitRLError(f"The environment did not answer within {timeout} s. Raise limits.timeout.")
                reply = self._connection.recv_bytes()
            except BaseException as error:
                self.kill()  # else its answer would be taken for the next call's
                if not isinstance(error, EOFError | ConnectionError):
                    raise
                problem = "The environment's process has ended: it crashed, or was killed for its memory."
                return _Raised(LitRLError(problem), Failure(StopReason.ENVIRONMENT_ERROR, problem))
        return pickle.loads(reply)

    def _kill_group(self) -> None:
        self.ended = True
        if self._pid is not None:  # still its own, as the server reaps no child
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._pid, signal.SIGKILL)


class _Proxy:
    """What a reward function sees of an environment in another process: copies of its attributes, and its methods."""

    def __init__(self, instance: ProcessInstance) -> None:
        self.__instance = instance

    def __getattr__(self, name: str) -> Any:
        kind, value = self.__instance.look(_attribute, name)
        if kind == "value":
            return value

        def method(*arguments: Any, **keywords: Any) -> Any:
            return self.__instance.look(_call_method, name, arguments, keywords)

        return partial(asyncio.to_thread, method) if kind == "async" else method

    def __reduce__(self) -> tuple:
        """A reward's worker process gets a copy of the object."""
        return pickle.loads, (pickle.dumps(None) if self.__instance.ended else self.__instance.look(_pickled),)


def seed_globals(seed: int) -> None:
    """For code that draws from `random` or `numpy.random` itself."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(random.Random(seed).getrandbits(32))


# The rest runs in the other processes.


def _serve_forks(connection: Connection) -> None:
    request = connection.recv_bytes()
    try:
        new_instance = pickle.loads(request)
    except Exception:
        connection.send(traceback.format_exc())
        return
    connection.send(None)
    while True:
        descriptor = recv_handle(connection)
        with ending_forks():
            if not os.fork():
                os.setsid()
                _serve_episode(private_connection(descriptor), new_instance())
        os.close(descriptor)


def _serve_episode(connection: Connection, instance: Instance) -> None:
    with suppress(EOFError, ConnectionError):  # the trainer has gone
        connection.send(os.getpid())
        while True:
            request = connection.recv_bytes()
            try:
                function, arguments = pickle.loads(request)
                with ending_forks():
                    reply = cloudpickle.dumps(function(instance, *arguments))
            except BaseException as error:
                reply = cloudpickle.dumps(_Raised(_portable(error), Failure.of(error)))
            connection.send_bytes(reply)


def _portable(error: BaseException) -> BaseException:
    try:
        return pickle.loads(cloudpickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")


def _seed_and_open(instance: Instance, row: dict, seed: int) -> Opening:
    seed_globals(seed)  # else every fork would start from the server's state of numpy.random
    instance.in_own_process = True
    return instance.open(row, seed)


def _attribute(instance: Instance, name: str) -> tuple[str, Any]:
    value = getattr(instance.exposed, name)
    if inspect.isroutine(value):
        return "async" if inspect.iscoroutinefunction(value) else "method", None
    try:
        cloudpickle.dumps(value)
    except Exception as error:
        cure = "Give the environment a method that uses it, and call that."
        raise LitRLError(f"The environment's {name!r} can't be copied from its process ({error}). {cure}") from None
    return "value", value


def _call_method(instance: Instance, name: str, arguments: tuple, keywords: dict[str, Any]) -> Any:
    return resolve(getattr(instance.exposed, name)(*arguments, **keywords))


def _pickled(instance: Instance) -> bytes:
    return cloudpickle.dumps(instance.exposed)
