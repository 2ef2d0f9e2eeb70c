"""The environments of one rollout: called side by side, isolated from each other's failures, and always closed."""

import copy
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from math import inf
from typing import Any, Self

from lit_rl.chat import ChatFormat
from lit_rl.envs.agent import Agent
from lit_rl.envs.agent.conversations import Context, Conversations
from lit_rl.envs.agent.privacy import bypass_proxy, disable_tracing
from lit_rl.envs.call_queue import CallQueue, Quota, Slot
from lit_rl.envs.failures import Failure
from lit_rl.envs.instance import Instance
from lit_rl.envs.process import ForkServer, ProcessInstance
from lit_rl.envs.protocol import EnvironmentFactory, EpisodeLimits, asks_for_own_process
from lit_rl.errors import require, warn
from lit_rl.runtime.open_files import most_agents
from lit_rl.runtime.threads import SerialThread
from lit_rl.types import Step, StopReason

POLL_SECONDS = 0.02
GRACE_SECONDS = 1.0  # how long closing waits for a call that was given up on
CLOSING_SECONDS = 10.0  # how long closing may hold up a run that is to stop

_OPEN = Quota()  # the environments of all pools, for limits.max_open


class AgentInstance(Instance):
    """An instance whose opening and observations are the contexts of the agent's calls."""

    def __init__(
        self, factory: EnvironmentFactory, chat: ChatFormat, limits: EpisodeLimits, positions: int | None
    ) -> None:
        super().__init__(factory)
        self._conversations = Conversations(chat, limits, positions)

    def open(self, row: dict, seed: int) -> Context:
        self.environment = self.factory()
        return self.environment.begin(copy.deepcopy(row), self._conversations)

    def step(self, step: Step) -> Any:
        return self.environment.answer(step)

    def stack(self, caller: SerialThread) -> str:
        return self.environment.stack() if self.environment else caller.stack()

    def kill(self) -> None:
        if self.environment:
            self.environment.stop()


class EnvironmentPool:
    """A context manager that holds an environment for each episode, and on exit closes those that are still open.

    An environment is known by its place among those asked for, and takes one call at a time. No call waits for its
    result, which comes from `answers`. Pools share `limits.max_open`, so one may wait for room until another's
    `answers` has seen an environment closed.

    `poll` is called often while waiting, and may raise to abandon the rollout. `chat` turns an agent's calls into
    tokens, of which the model takes `positions`.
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
        self.factory = factory
        self.holds_agents = isinstance(factory, Agent)
        self._limits = limits
        self._poll = poll
        self._new_instance: Callable[[], Instance] = partial(Instance, factory)
        if self.holds_agents:
            bypass_proxy()
            disable_tracing()
            limits = replace(limits, max_turns=limits.turns_for(factory))
            # At OpenAI, a new turn follows even a last message that is the assistant's.
            chat = replace(chat, template_kwargs={**chat.template_kwargs, "continue_final_message": False})
            self._new_instance = partial(AgentInstance, factory, chat, limits, positions)
        self._most_open = limits.max_open or (most_agents() if self.holds_agents else inf)
        self._room = Quota() if self._most_open == inf else _OPEN
        self._server: ForkServer | None = None
        self._slots: list[Slot] = []
        self._to_close: list[Slot] = []  # those whose cancelled call may still be cleaning up
        self._failed_to_close = False

    def __enter__(self) -> Self:
        if self._limits.own_process or asks_for_own_process(self.factory):
            self._server = ForkServer(self._new_instance, self._poll)
        # Agents may wait for each other, as at a semaphore, so none may have to wait for its reply.
        concurrency = inf if self.holds_agents else self._limits.concurrency
        self._calls = CallQueue(concurrency, self._limits.timeout, GRACE_SECONDS)
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self.close_all()
            self._wait_until_closed()
        finally:
            self._calls.close()
            if self._server is not None:
                self._server.close()
            for slot in self._slots:
                self._room.release(slot)
                slot.thread.retire()
            for slot in self._slots:
                if slot.thread.is_alive() and not slot.thread.busy:
                    slot.thread.join()

    def exposed(self, place: int) -> Any:
        """Return what reward functions see of an environment."""
        return self._slots[place].instance.exposed

    @property
    def environments(self) -> list[Any]:
        return [slot.instance.exposed for slot in self._slots]

    @property
    def busy(self) -> bool:
        """Whether any call is under way. Environments that wait for room to be made don't count."""
        return self._calls.busy or bool(self._to_close)

    def open(self, requests: Sequence[tuple[dict, int]]) -> None:
        """Make and reset an environment for each (row, seed), in order, as there is room. Each answers an `Opening`."""
        starts: dict[Hashable, Callable[[], None]] = {}
        for row, seed in requests:
            instance = ProcessInstance(self._server, self._limits.timeout) if self._server else self._new_instance()
            slot = Slot(len(self._slots), instance)
            self._slots.append(slot)
            starts[slot] = partial(self._calls.submit, slot, partial(instance.open, row, seed))
        self._room.join(starts, self._most_open)

    def step(self, place: int, step: Step) -> None:
        """Give an environment the policy's turn. It answers a `StepResult`."""
        slot = self._slots[place]
        self._calls.submit(slot, partial(slot.instance.step, step))

    def reward_at_limit(self, place: int, reason: StopReason) -> None:
        """Ask for the last reward of an episode that a limit ended. The answer is a number or `None`."""
        slot = self._slots[place]
        self._calls.submit(slot, partial(slot.instance.reward_at_limit, reason))

    def close(self, place: int) -> None:
        """Begin to close an environment that has answered its last call. That makes room, and gives no answer."""
        slot = self._slots[place]
        slot.closing = True
        if not self._try_closing(slot):
            self._to_close.append(slot)

    def close_all(self) -> None:
        """Give up every call, and begin to close all environments."""
        left = [slot for slot in self._slots if not slot.closing]
        for slot in left:
            slot.closing = self._room.withdraw(slot)  # one that was never made needs no more than this
        made = [slot for slot in left if not slot.closing]
        self._calls.drop(made)
        for slot in made:
            self.close(slot.place)

    def answers(self, wait: bool) -> dict[int, Any]:
        """Return the results and `Failure`s that have come since last time, by place. `wait` waits a moment for one."""
        self._poll()
        return self._take_answers(wait)

    def _take_answers(self, wait: bool) -> dict[int, Any]:
        self._to_close = [slot for slot in self._to_close if not self._try_closing(slot)]
        answers = {}
        for slot, answer in self._calls.answers(POLL_SECONDS if wait else 0).items():
            if slot.closing:
                self._closed(slot, answer)
            else:
                answers[slot.place] = answer
        return answers

    def _try_closing(self, slot: Slot) -> bool:
        """Call the environment's `close`, unless its last call was cancelled and may still be cleaning up."""
        if slot.thread.busy:
            if time.monotonic() < slot.cancelled_at + GRACE_SECONDS:
                return False
            if slot.thread.awaiting and slot.cancellations < 2:  # it may have caught the first
                slot.cancel()
                return False
            slot.instance.kill()
            if slot.instance.exposed is None:  # the factory may yet return something to close
                slot.thread.submit(Future(), slot.instance.close)
            slot.thread.retire()
            slot.thread = SerialThread()
        self._calls.submit(slot, slot.close)
        return True

    def _closed(self, slot: Slot, failure: Failure | None) -> None:
        self._room.release(slot)
        if failure is not None and not self._failed_to_close:
            self._failed_to_close = True
            warn(f"An environment could not be closed, so it may still hold resources:\n{failure.traceback}")

    def _wait_until_closed(self) -> None:
        """Wait for the environments to close. If `poll` raises meanwhile, wait only briefly, so the run can save."""
        reason: Exception | None = None
        deadline = inf
        while self.busy:
            self._take_answers(wait=True)
            if reason is None:
                try:
                    self._poll()
                except Exception as error:
                    reason = error
                    deadline = time.monotonic() + CLOSING_SECONDS
            elif time.monotonic() > deadline:
                warn(f"Environments were still closing after {CLOSING_SECONDS:g} s, so they may hold resources.")
                break
        if reason is not None:
            raise reason
