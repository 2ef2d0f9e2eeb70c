"""The environments of one rollout: called side by side, isolated from each other's failures, and always closed."""

from __future__ import annotations

import copy
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, replace
from functools import partial
from math import inf
from typing import Any, Self

from lit_rl.background import bypass_loop_if_blocked, resolve
from lit_rl.chat import ChatFormat
from lit_rl.envs.calls import read_calls, require_readable_calls
from lit_rl.envs.protocol import Environment, EnvironmentFactory, EpisodeLimits, StepResult
from lit_rl.envs.threads import Worker
from lit_rl.envs.tools import ToolEnvironment, Tools
from lit_rl.errors import require, warn
from lit_rl.types import A_REWARD, Prompt, Step, StopReason, is_reward

POLL_SECONDS = 0.05
GRACE_SECONDS = 1.0  # how long closing waits for calls that were given up on
CLOSING_SECONDS = 10.0  # how long closing may hold up a run that is to stop


@dataclass(frozen=True)
class Opening:
    """How an episode starts: its prompt (`None` for the row's), and the schemas of its tools."""

    prompt: Prompt | None
    tools: list[dict] | None = None


@dataclass(frozen=True)
class Failure:
    """An environment raised, timed out, or returned something unusable."""

    reason: StopReason
    traceback: str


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
        self._seats: list[_Seat] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        workers = [seat.worker for seat in self._seats]
        try:
            # Calls that timed out were cancelled then. Doing so again at once would cut their clean-up short.
            _cancel([seat.worker for seat in self._seats if not seat.timed_out], wait_for=workers)
            deaf = [seat.worker for seat in self._seats if seat.timed_out and seat.worker.awaiting]
            _cancel(deaf, wait_for=deaf)
            for seat in self._seats:
                if seat.worker.busy:
                    stuck, seat.worker = seat.worker, Worker()
                    workers.append(seat.worker)
                    if seat.environment is None:  # the factory may yet return something to close
                        stuck.submit(seat.close)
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
        made = [seat.environment for seat in self._seats]
        return [each.owner if isinstance(each, ToolEnvironment) else each for each in made]

    def reset(self, requests: Sequence[tuple[dict, int]]) -> list[Opening | Failure]:
        """Make and reset an environment for each (row, seed). Later calls add to the pool."""
        calls = {}
        for row, seed in requests:
            seat = _Seat(Worker())
            calls[len(self._seats)] = partial(seat.open, self._factory, row, seed)
            self._seats.append(seat)
        return list(self._run(calls, self._poll).values())

    def step(self, actions: Mapping[int, Step]) -> dict[int, StepResult | Failure]:
        """Give each environment, by its place among the requests, its turn."""
        calls = {index: partial(self._seats[index].step, step, self._chat) for index, step in actions.items()}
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

        closed = self._run({index: seat.close for index, seat in enumerate(self._seats)}, poll)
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
                running[self._seats[index].worker.submit(calls[index])] = index, deadline
            wait(running, POLL_SECONDS, FIRST_COMPLETED)
            for future, (index, deadline) in list(running.items()):
                if future.done():
                    results[index] = _result(future)
                elif time.monotonic() > deadline:
                    results[index], timed_out = self._give_up(self._seats[index]), True
                else:
                    continue
                del running[future]
        if timed_out:
            bypass_loop_if_blocked(GRACE_SECONDS)
        return results

    def _give_up(self, seat: _Seat) -> Failure:
        frame = sys._current_frames().get(seat.worker.ident or 0)
        stack = "".join(traceback.format_stack(frame)) if frame else ""
        seat.timed_out = True
        seat.worker.interrupt()
        return Failure(
            StopReason.ENVIRONMENT_TIMEOUT,
            f"{stack}The environment did not answer within {self._limits.timeout} s. "
            "If it is only slow, raise limits.timeout.",
        )


@dataclass
class _Seat:
    """One episode's environment. Its methods run in `worker`."""

    worker: Worker
    environment: Any = None
    timed_out: bool = False
    closed: bool = False

    def open(self, factory: EnvironmentFactory, row: dict, seed: int) -> Opening:
        environment = self.environment = resolve(factory())
        require(
            isinstance(environment, Environment),
            f"An environment needs reset(row, seed) and step(text), but the factory made {environment!r:.80}. "
            "If its methods are tools, pass Tools(the_class).",
        )
        prompt = resolve(environment.reset(copy.deepcopy(row), seed))
        tools = environment.schemas if isinstance(environment, ToolEnvironment) else None
        return Opening(None if prompt is None else _checked_prompt(prompt, "What reset returns"), tools)

    def step(self, step: Step, chat: ChatFormat) -> StepResult:
        if isinstance(self.environment, ToolEnvironment):
            return _checked_result(self.environment.answer(read_calls(chat, step.action_ids, self.environment.schemas)))
        return _checked_result(resolve(self.environment.step(step.action)))

    def close(self) -> None:
        if hasattr(self.environment, "close") and not self.closed:
            self.closed = True
            resolve(self.environment.close())


def _cancel(workers: Sequence[Worker], wait_for: Sequence[Worker]) -> None:
    for worker in workers:
        worker.interrupt()
    wait([worker.last_call for worker in wait_for if worker.last_call], GRACE_SECONDS)


def _result(future: Future) -> Any:
    if (error := future.exception()) is None:
        return future.result()
    return Failure(StopReason.ENVIRONMENT_ERROR, "".join(traceback.format_exception(error)))


def _checked_prompt(prompt: Any, what: str) -> Prompt:
    def is_message(message: Any) -> bool:
        return (
            isinstance(message, dict)
            and isinstance(message.get("role"), str)
            and (isinstance(message.get("content"), str | list) or "tool_calls" in message)
        )

    require(
        isinstance(prompt, str) or (isinstance(prompt, list) and prompt and all(map(is_message, prompt))),
        f"{what} must be text, or a list of messages with a role and text content, not {prompt!r:.80}.",
    )
    if isinstance(prompt, str):
        return _encodable(prompt)
    messages = copy.deepcopy(prompt)  # the environment may go on to change its own list
    return [{key: _encodable(part) if isinstance(part, str) else part for key, part in m.items()} for m in messages]


def _encodable(text: str) -> str:
    """Tokenizers refuse half of a surrogate pair, which a tool can echo from the policy's JSON."""
    return text.encode("utf-8", "replace").decode("utf-8")


def _checked_result(result: Any) -> StepResult:
    require(
        isinstance(result, StepResult),
        f"step must return lit_rl.envs.StepResult(observation, reward, done), not {result!r:.80}.",
    )
    require(
        result.reward is None or is_reward(result.reward),
        f"A step's reward must be {A_REWARD}, not {result.reward!r:.80}.",
    )
    reward = None if result.reward is None else float(result.reward)
    require(
        isinstance(result.turn_id, int | str | None), f"turn_id must be an int or a str, not {result.turn_id!r:.80}."
    )
    if result.done and result.observation in (None, []):
        observation = None
    else:
        observation = _checked_prompt(result.observation, "A step's observation")
    return replace(result, observation=observation, reward=reward, done=bool(result.done))
