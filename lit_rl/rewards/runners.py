"""Where a reward function runs: in the caller's thread, on the event loop, or in worker processes."""

import asyncio
import inspect
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from queue import LifoQueue
from typing import Protocol

from lit_rl.rewards.call import Outcome, RewardCall, RewardFailure
from lit_rl.rewards.classifier import Classifier
from lit_rl.rewards.reward import Reward, RewardFunction
from lit_rl.rewards.worker import Worker
from lit_rl.runtime.background import Job

ASYNC_CONCURRENCY = 16


class Runner(Protocol):
    """Makes the calls of one reward function."""

    def submit(self, call: RewardCall) -> Callable[[], Outcome]:
        """Queue the call, and return a function that waits for its outcome."""

    def close(self) -> None:
        """Abandon the calls that are left, and free what they ran on."""


def start_runner(reward: Reward, device: str, offload: bool) -> Runner:
    load = partial(_load, reward.function, device, offload)
    if _is_async(reward.function):
        return AsyncRunner(reward)
    if reward.is_bounded:
        return ProcessRunner(reward, load)
    return InlineRunner(load())


def _load(function: RewardFunction, device: str, offload: bool) -> RewardFunction:
    if isinstance(function, Classifier):
        function.setup(device, offload)
    return function


def _is_async(function: RewardFunction) -> bool:
    if isinstance(function, partial):
        return _is_async(function.func)
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


class InlineRunner:
    """Runs a call only when its outcome is asked for, by which time the other rewards' calls are under way."""

    def __init__(self, function: RewardFunction) -> None:
        self._function = function

    def submit(self, call: RewardCall) -> Callable[[], Outcome]:
        return partial(call.run, self._function)

    def close(self) -> None:
        pass


class AsyncRunner:
    """Runs calls on the event loop, no more at once than the reward's concurrency."""

    def __init__(self, reward: Reward) -> None:
        self._reward = reward
        # A semaphore is bound to its loop, and a spare loop stands in for one that an environment has blocked.
        self._slots: dict[asyncio.AbstractEventLoop, asyncio.Semaphore] = defaultdict(
            partial(asyncio.Semaphore, reward.concurrency or ASYNC_CONCURRENCY)
        )
        self._jobs: set[Job] = set()
        self._closed = False

    def submit(self, call: RewardCall) -> Callable[[], Outcome]:
        self._jobs.add(job := Job(self._run(call)))
        job.future.add_done_callback(lambda _: self._jobs.discard(job))
        return job.future.result

    def close(self) -> None:
        self._closed = True
        for job in self._jobs.copy():
            job.cancel()

    async def _run(self, call: RewardCall) -> Outcome:
        with suppress(asyncio.CancelledError):
            async with self._slots[asyncio.get_running_loop()]:
                if not self._closed:  # else a cancelled call's place would start one that has yet to be cancelled
                    return await call.run_async(self._reward.function, self._reward.timeout)
        return RewardFailure("was cancelled before its turn")


class ProcessRunner:
    """Runs calls in workers, each of which starts when it is first needed. A thread waits for each call."""

    def __init__(self, reward: Reward, load: Callable[[], RewardFunction]) -> None:
        self._timeout = reward.timeout
        self._workers = [Worker(reward.name, load) for _ in range(reward.concurrency or 1)]
        self._threads = ThreadPoolExecutor(len(self._workers), thread_name_prefix="lit_rl-reward-worker")
        self._idle: LifoQueue[Worker] = LifoQueue()
        for worker in self._workers:
            self._idle.put(worker)
        try:
            self._workers[-1].start()  # now, so that a function that can't run there fails before any sampling
        except BaseException:
            self.close()
            raise

    def submit(self, call: RewardCall) -> Callable[[], Outcome]:
        return self._threads.submit(self._run, call).result

    def close(self) -> None:
        for worker in self._workers:
            worker.kill()
        self._threads.shutdown(cancel_futures=True)
        for worker in self._workers:
            worker.close()

    def _run(self, call: RewardCall) -> Outcome:
        worker = self._idle.get()
        try:
            return worker.run(call, self._timeout)
        finally:
            self._idle.put(worker)
