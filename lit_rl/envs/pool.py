"""The environments of one rollout: called side by side, isolated from each other's failures, and always closed."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf
from queue import Empty, SimpleQueue
from typing import Any, Self

from lit_rl.chat import ChatFormat
from lit_rl.envs.agent import Agent
from lit_rl.envs.agent.instance import AgentInstance
from lit_rl.envs.agent.privacy import bypass_proxy, disable_tracing
from lit_rl.envs.failures import Failure
from lit_rl.envs.instance import Instance
from lit_rl.envs.process import ForkServer, ProcessInstance
from lit_rl.envs.protocol import EnvironmentFactory, EpisodeLimits, asks_for_own_process
from lit_rl.envs.quota import Quota
from lit_rl.errors import require, warn
from lit_rl.runtime.background import bypass_loop_if_blocked
from lit_rl.runtime.open_files import most_agents
from lit_rl.runtime.threads import Worker
from lit_rl.types import Step, StopReason

POLL_SECONDS = 0.02
GRACE_SECONDS = 1.0  # how long closing waits for a call that was given up on
CLOSING_SECONDS = 10.0  # how long closing may hold up a run that is to stop

_OPEN, _RUNNING = Quota(), Quota()  # for limits.max_open and limits.concurrency


@dataclass(eq=False)
class _Slot:
    """An environment, and the thread that calls it.

    Attributes:
        cancellations: How often its last call was cancelled. That call may clean up until `grace_ends`.
    """

    instance: Instance | ProcessInstance
    worker: Worker = field(default_factory=Worker)
    cancellations: int = 0
    grace_ends: float = 0.0
    closing: bool = False

    def cancel(self) -> None:
        self.worker.interrupt()
        self.cancellations, self.grace_ends = self.cancellations + 1, time.monotonic() + GRACE_SECONDS


@dataclass(eq=False)
class _Call:
    place: int
    function: Callable[[], Any]
    future: Future = field(default_factory=Future)
    deadline: float = inf


class EnvironmentPool:
    """A context manager that holds an environment for each episode, and on exit closes those that are still open.

    An environment is known by its place among those asked for, and takes one call at a time. No call waits for its
    result, which comes from `answers`.

    Args:
        factory: Makes one environment.
        limits: Says how many may be open or running, for how long, and where.
        chat: Turns an agent's calls into tokens.
        poll: Called often while waiting. It may raise, to abandon the rollout.
        positions: The model's limit on the tokens of one of an agent's calls.
    """

    def __init__(
        self,
        factory: EnvironmentFactory,
        limits: EpisodeLimits,
        chat: ChatFormat,
        poll: Callable[[], None] = lambda: None,
        positions: int | None = None,
    ) -> None:
        require(
            callable(factory),
            f"environment must make a new environment for each episode, but it is a {type(factory).__name__} object. "
            "Pass the class itself, or functools.partial(the_class, its_arguments).",
        )
        self.factory, self._limits, self._poll = factory, limits, poll
        self.holds_agents = isinstance(factory, Agent)
        self._new_instance: Callable[[], Instance] = partial(Instance, factory)
        if self.holds_agents:
            bypass_proxy()
            disable_tracing()
            limits = replace(limits, max_turns=limits.turns_for(factory))
            # At OpenAI, a new turn follows even a last message that is the assistant's.
            chat = replace(chat, template_kwargs={**chat.template_kwargs, "continue_final_message": False})
            self._new_instance = partial(AgentInstance, factory, chat, limits, positions)
        # Agents may wait for each other, as at a semaphore, so none may have to wait for its reply.
        self._concurrency = inf if self.holds_agents else limits.concurrency
        self._most_open = limits.max_open or (most_agents() if self.holds_agents else inf)
        self._room = Quota() if self._most_open == inf else _OPEN
        self._server: ForkServer | None = None
        self._slots: list[_Slot] = []
        self._calls: dict[int, _Call] = {}  # those yet to be answered
        self._to_close: list[int] = []
        self._failed_to_close = False
        # A quota may start a call from any thread, which then touches only these.
        self._unopened: set[int] = set()
        self._started: deque[_Call] = deque()
        self._finished: SimpleQueue[_Call] = SimpleQueue()

    def __enter__(self) -> Self:
        if self._limits.own_process or asks_for_own_process(self.factory):
            self._server = ForkServer(self._new_instance, self._poll)
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self._abandon()
            self._finish_closing()
        finally:
            if self._server is not None:
                self._server.close()
            for call in self._calls.values():
                _RUNNING.withdraw(call)
                _RUNNING.release(call)
            for slot in self._slots:
                self._room.release(slot)
                slot.worker.retire()
            for slot in self._slots:
                if slot.worker.is_alive() and not slot.worker.busy:
                    slot.worker.join()

    def exposed(self, place: int) -> Any:
        """What reward functions see of an environment."""
        return self._slots[place].instance.exposed

    @property
    def environments(self) -> list[Any]:
        return [slot.instance.exposed for slot in self._slots]

    @property
    def busy(self) -> bool:
        """Whether any call is under way, other than those that wait for room to make an environment."""
        return len(self._calls) > len(self._unopened) or bool(self._to_close)

    def open(self, requests: Sequence[tuple[dict, int]]) -> None:
        """Make and reset an environment for each (row, seed), in order, as there is room. Gives `Opening`s."""
        starts: dict[Hashable, Callable[[], None]] = {}
        for place, (row, seed) in enumerate(requests, start=len(self._slots)):
            instance = ProcessInstance(self._server, self._limits.timeout) if self._server else self._new_instance()
            self._slots.append(slot := _Slot(instance))
            self._calls[place] = _Call(place, partial(instance.open, row, seed))
            self._unopened.add(place)
            starts[slot] = partial(self._queue, self._calls[place])
        self._room.join(starts, self._most_open)

    def step(self, place: int, step: Step) -> None:
        """Give an environment its turn. Gives a `StepResult`."""
        self._call(place, partial(self._slots[place].instance.step, step))

    def reward_at_limit(self, place: int, reason: StopReason) -> None:
        """Ask for the last reward of an episode that a limit ended. Gives a number or `None`."""
        self._call(place, partial(self._slots[place].instance.reward_at_limit, reason))

    def close(self, place: int) -> None:
        """Close an environment, which makes room for another. Gives no answer."""
        self._slots[place].closing = True
        self._to_close.append(place)

    def answers(self, wait: bool) -> dict[int, Any]:
        """The results or `Failure`s that have come since last time, by place. `wait` waits a moment for one."""
        self._poll()
        return self._answers(wait)

    def _answers(self, wait: bool) -> dict[int, Any]:
        self._to_close = [place for place in self._to_close if not self._begin_closing(place)]
        results = {}
        with suppress(Empty):
            while True:
                call = self._finished.get(wait, POLL_SECONDS)
                wait = False
                if self._calls.get(call.place) is call:  # else it was given up on
                    results[self._calls.pop(call.place).place] = _result(call.future)
        results |= self._time_out()
        for place in [place for place in results if self._slots[place].closing]:
            self._closed(self._slots[place], results.pop(place))
        return results

    def _call(self, place: int, function: Callable[[], Any]) -> None:
        self._calls[place] = _Call(place, function)
        self._queue(self._calls[place])

    def _queue(self, call: _Call) -> None:
        self._unopened.discard(call.place)
        call.future.add_done_callback(lambda _: self._finished.put(call))
        call.future.add_done_callback(lambda _: _RUNNING.release(call))
        _RUNNING.join({call: partial(self._start, call)}, self._concurrency)

    def _start(self, call: _Call) -> None:
        call.deadline = time.monotonic() + (self._limits.timeout or inf)
        self._started.append(call)
        self._slots[call.place].worker.submit(call.future, call.function)

    def _time_out(self) -> dict[int, Failure]:
        late = []
        while self._started and (self._started[0].future.done() or self._started[0].deadline < time.monotonic()):
            call = self._started.popleft()
            if not call.future.done() and self._calls.get(call.place) is call:
                late.append(self._calls.pop(call.place))
        failures = {}
        for call in late:
            slot = self._slots[call.place]
            problem = f"The environment did not answer within {self._limits.timeout} s."
            text = f"{slot.instance.stack(slot.worker)}{problem} If it is only slow, raise limits.timeout."
            failures[call.place] = Failure(StopReason.ENVIRONMENT_TIMEOUT, text)
            slot.cancel()
            slot.instance.kill()
        if late:
            bypass_loop_if_blocked(GRACE_SECONDS)  # before the next calls start
        for call in late:
            _RUNNING.release(call)
        return failures

    def _begin_closing(self, place: int) -> bool:
        """Call `close`, unless the last call may still be cleaning up."""
        slot = self._slots[place]
        if slot.worker.busy:
            if time.monotonic() < slot.grace_ends:
                return False
            if slot.worker.awaiting and slot.cancellations < 2:  # it may have caught the first
                slot.cancel()
                return False
            slot.instance.kill()
            stuck, slot.worker = slot.worker, Worker()
            if slot.instance.exposed is None:  # the factory may yet return something to close
                stuck.submit(Future(), slot.instance.close)
            stuck.retire()
        self._call(place, slot.instance.close)
        return True

    def _closed(self, slot: _Slot, failure: Failure | None) -> None:
        slot.worker.retire()
        self._room.release(slot)
        if failure is not None and not self._failed_to_close:
            self._failed_to_close = True
            warn(f"An environment could not be closed, so it may still hold resources:\n{failure.traceback}")

    def _abandon(self) -> None:
        """Drop or cancel every call but `close`, and have all that were made closed."""
        left = [(place, slot) for place, slot in enumerate(self._slots) if not slot.closing]
        unopened = {place for place, slot in left if self._room.withdraw(slot)}
        self._unopened.clear()
        calls = [self._calls.pop(place) for place, _ in left if place in self._calls]
        for call in [call for call in calls if not (call.place in unopened or _RUNNING.withdraw(call))]:
            self._slots[call.place].cancel()
            _RUNNING.release(call)
        for place, _ in left:
            if place not in unopened:
                self.close(place)

    def _finish_closing(self) -> None:
        """If `poll` raises meanwhile, closing goes on, but not for so long that the run ends unsaved."""
        reason: Exception | None = None
        deadline = inf
        while self.busy:
            self._answers(wait=True)
            if reason is None:
                try:
                    self._poll()
                except Exception as error:
                    reason, deadline = error, time.monotonic() + CLOSING_SECONDS
            elif time.monotonic() > deadline:
                warn(f"Environments were still closing after {CLOSING_SECONDS:g} s, so they may hold resources.")
                break
        if reason is not None:
            raise reason


def _result(future: Future) -> Any:
    return future.result() if (error := future.exception()) is None else Failure.of(error)
