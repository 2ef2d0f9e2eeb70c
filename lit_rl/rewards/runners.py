"""Where a reward function runs: in the caller's thread, on the event loop, or in worker processes."""

import asyncio
import inspect
import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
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
    """Runs calls in workers. Each thread of a pool drives one worker, and replaces it when it has been killed."""

    def __init__(self, reward: Reward, load: Callable[[], RewardFunction]) -> None:
        self._timeout = reward.timeout
        self._start_worker = partial(Worker, reward.name, load)
        self._threads = ThreadPoolExecutor(reward.concurrency or 1, thread_name_prefix="lit_rl-reward-worker")
        self._workers: dict[int, Worker] = {}
        self._lock = threading.Lock()
        self._closed = False
        try:
            # One worker loads now, so that a function that can't run there fails before any sampling.
            self._threads.submit(lambda: self._own_worker().load_function()).result()
        except BaseException:
            self.close()
            raise

    def submit(self, call: RewardCall) -> Callable[[], Outcome]:
        return self._threads.submit(lambda: self._own_worker().run(call, self._timeout)).result

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for worker in self._workers.values():
            worker.kill()
        self._threads.shutdown(cancel_futures=True)
        while self._workers:
            self._workers.popitem()[1].close()

    def _own_worker(self) -> Worker:
        thread = threading.get_ident()
        with self._lock:
            if self._closed:
                raise CancelledError
            if thread in self._workers and not self._workers[thread].alive:
                self._workers.pop(thread).close()
            if thread not in self._workers:
                self._workers[thread] = self._start_worker()
            return self._workers[thread]
