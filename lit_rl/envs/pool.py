"""The environments of one rollout: called side by side, isolated from each other's failures, and always closed."""

from __future__ import annotations

import sys
import time
import traceback
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from functools import partial
from math import inf
from typing import Any, Self

from lit_rl.background import bypass_loop_if_blocked
from lit_rl.chat import ChatFormat
from lit_rl.envs.calls import require_readable_calls
from lit_rl.envs.instance import Failure, Instance, Opening
from lit_rl.envs.protocol import EnvironmentFactory, EpisodeLimits, StepResult
from lit_rl.envs.threads import Worker
from lit_rl.envs.tools import ToolEnvironment, Tools
from lit_rl.errors import require, warn
from lit_rl.types import Step, StopReason

POLL_SECONDS = 0.05
GRACE_SECONDS = 1.0  # how long closing waits for calls that were given up on
CLOSING_SECONDS = 10.0  # how long closing may hold up a run that is to stop


class EnvironmentPool:
    """A context manager that makes an environment for each episode, and closes them all on exit.

    Args:
        factory: Makes one environment.
        limits: Gives the concurrency and the time-out.
        chat: Reads tool calls from a turn's tokens.
        poll: Called often while waiting. It may raise, to abandon the rollout.
    """

    def __init__(
        self,
        factory: EnvironmentFactory,
        limits: EpisodeLimits,
        chat: ChatFormat,
        poll: Callable[[], None] = lambda: None,
    ) -> None:
        require(
            callable(factory),
            f"environment must make a new environment for each episode, but it is a {type(factory).__name__} object. "
            "Pass the class itself, or functools.partial(the_class, its_arguments).",
        )
        if isinstance(factory, Tools):
            require_readable_calls(chat)
        self._factory, self._limits, self._chat, self._poll = factory, limits, chat, poll
        self._slots: list[_Slot] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        workers = [slot.worker for slot in self._slots]
        try:
            # Calls that timed out were cancelled then. Doing so again at once would cut their clean-up short.
            _cancel([slot.worker for slot in self._slots if not slot.timed_out], wait_for=workers)
            deaf = [slot.worker for slot in self._slots if slot.timed_out and slot.worker.awaiting]
            _cancel(deaf, wait_for=deaf)
            for slot in self._slots:
                if slot.worker.busy:
                    stuck, slot.worker = slot.worker, Worker()
                    workers.append(slot.worker)
                    if slot.instance.environment is None:  # the factory may yet return something to close
                        stuck.submit(slot.instance.close)
            self._close_all()
        finally:
            for worker in workers:
                worker.retire()
            for worker in workers:
                if not worker.busy:
                    worker.join()

    @property
    def environments(self) -> list[Any]:
        """What reward functions see: each environment, or for tools the user's object. `None` if it was never made."""
        made = [slot.instance.environment for slot in self._slots]
        return [each.owner if isinstance(each, ToolEnvironment) else each for each in made]

    def reset(self, requests: Sequence[tuple[dict, int]]) -> list[Opening | Failure]:
        """Make and reset an environment for each (row, seed). Later calls add to the pool."""
        calls = {}
        for row, seed in requests:
            slot = _Slot(Worker())
            calls[len(self._slots)] = partial(slot.instance.open, self._factory, row, seed)
            self._slots.append(slot)
        return list(self._run(calls, self._poll).values())

    def step(self, actions: Mapping[int, Step]) -> dict[int, StepResult | Failure]:
        """Give each environment, by its place among the requests, its turn."""
        calls = {index: partial(self._slots[index].instance.step, step, self._chat) for index, step in actions.items()}
        return self._run(calls, self._poll)

    def _close_all(self) -> None:
        """If `poll` raises meanwhile, closing goes on, but not for so long that the run ends unsaved."""
        reason: Exception | None = None
        deadline = inf

        def poll() -> None:
            nonlocal reason, deadline
            if reason is None:
                try:
                    self._poll()
                except Exception as error:
                    reason, deadline = error, time.monotonic() + CLOSING_SECONDS
            elif time.monotonic() > deadline:
                warn(f"Environments were still closing after {CLOSING_SECONDS:g} s, so they may hold resources.")
                raise reason

        closed = self._run({index: slot.instance.close for index, slot in enumerate(self._slots)}, poll)
        if failure := next((result for result in closed.values() if isinstance(result, Failure)), None):
            warn(f"An environment could not be closed, so it may still hold resources:\n{failure.traceback}")
        if reason is not None:
            raise reason

    def _run(self, calls: Mapping[int, Callable[[], Any]], poll: Callable[[], None]) -> dict[int, Any]:
        """Each call's result or `Failure`, in the order of `calls`."""
        waiting = deque(calls)
        running: dict[Future, tuple[int, float]] = {}
        results: dict[int, Any] = dict.fromkeys(calls)
        timed_out = False
        while waiting or running:
            poll()
            while waiting and len(running) < self._limits.concurrency:
                index = waiting.popleft()
                deadline = time.monotonic() + (self._limits.timeout or inf)
                running[self._slots[index].worker.submit(calls[index])] = index, deadline
            wait(running, POLL_SECONDS, FIRST_COMPLETED)
            for future, (index, deadline) in list(running.items()):
                if future.done():
                    results[index] = _result(future)
                elif time.monotonic() > deadline:
                    results[index], timed_out = self._give_up(self._slots[index]), True
                else:
                    continue
                del running[future]
        if timed_out:
            bypass_loop_if_blocked(GRACE_SECONDS)
        return results

    def _give_up(self, slot: _Slot) -> Failure:
        frame = sys._current_frames().get(slot.worker.ident or 0)
        stack = "".join(traceback.format_stack(frame)) if frame else ""
        slot.timed_out = True
        slot.worker.interrupt()
        return Failure(
            StopReason.ENVIRONMENT_TIMEOUT,
            f"{stack}The environment did not answer within {self._limits.timeout} s. "
            "If it is only slow, raise limits.timeout.",
        )


@dataclass
class _Slot:
    """An environment and the thread that calls it."""

    worker: Worker
    instance: Instance = field(default_factory=Instance)
    timed_out: bool = False


def _cancel(workers: Sequence[Worker], wait_for: Sequence[Worker]) -> None:
    for worker in workers:
        worker.interrupt()
    wait([worker.last_call for worker in wait_for if worker.last_call], GRACE_SECONDS)


def _result(future: Future) -> Any:
    if (error := future.exception()) is None:
        return future.result()
    return Failure(StopReason.ENVIRONMENT_ERROR, "".join(traceback.format_exception(error)))
