"""The dispatcher plays the buffer's groups: it begins those that wait, and keeps the sampler at work on them."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import groupby

from lit_rl.errors import LitRLError, RolloutAbandoned
from lit_rl.rollout.buffer import Buffer, GroupState
from lit_rl.rollout.cohort import Cohort
from lit_rl.samplers import Sampler

WAIT_SECONDS = 0.005


class Dispatcher:
    """Plays in the trainer's thread, and so only while the scheduler calls `advance`.

    Attributes:
        tokens: How many tokens the sampler has drawn so far.
        passes: The forward passes that it took for them, summed over rows.
    """

    def __init__(self, buffer: Buffer, sampler: Sampler, poll: Callable[[], None]) -> None:
        self.tokens = 0
        self.passes = 0
        self._buffer = buffer
        self._sampler = sampler
        self._poll = poll
        self._cohorts: list[Cohort] = []
        self._running = 0  # the sampler's turns, with those of cohorts that have failed since

    def advance(self) -> None:
        """Work, or wait, for a moment."""
        self._begin_waiting()
        if self._sampling or self._running:
            progress = self._sampler.poll()
            self._running = progress.running
            self.tokens += progress.tokens
            self.passes += progress.passes
            for cohort in self._cohorts:
                cohort.take(progress.completions)
            if progress.running and any(cohort.lockstep and cohort.sampling for cohort in self._cohorts):
                return
        for cohort in list(self._cohorts):
            with self._failing_alone(cohort):
                cohort.advance(may_wait=cohort is self._cohorts[0] and not self._sampling)
        self._cohorts = [cohort for cohort in self._cohorts if cohort.groups[0].under_way]

    def stop(self) -> None:
        """Let go of all groups, and have the sampler drop their turns."""
        self._cohorts = []
        self._sampler.release()

    @property
    def _sampling(self) -> bool:
        return any(cohort.sampling for cohort in self._cohorts)

    def _begin_waiting(self) -> None:
        waiting = [group for group in self._buffer if group.state is GroupState.WAITING]
        for _, groups in groupby(waiting, lambda group: group.plan):
            cohort = Cohort(list(groups), self._sampler, self._poll)
            self._cohorts.append(cohort)
            for group in cohort.groups:
                group.state = GroupState.PLAYING
            with self._failing_alone(cohort):
                cohort.begin()

    @contextmanager
    def _failing_alone(self, cohort: Cohort) -> Iterator[None]:
        """A mistake in a rollout that was begun ahead ends the run only at that rollout's step."""
        try:
            yield
        except LitRLError as error:
            self._cohorts.remove(cohort)
            cohort.fail(error)


class BackgroundDispatcher(Dispatcher):
    """Plays on a thread of its own, and so also during the update. That takes a sampler on other devices."""

    def __init__(self, buffer: Buffer, sampler: Sampler, poll: Callable[[], None]) -> None:
        super().__init__(buffer, sampler, self._poll_this_thread)
        self._poll_trainer = poll
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="lit_rl-rollout", daemon=True)
        self._thread.start()

    def advance(self) -> None:
        self._stopping.wait(WAIT_SECONDS)

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()
        super().stop()

    def _run(self) -> None:
        while not self._stopping.wait(0 if self._cohorts else WAIT_SECONDS):
            try:
                super().advance()
            except BaseException as error:  # The scheduler raises it, at the first step that needs one of these groups.
                while self._cohorts and not self._stopping.is_set():
                    cohort = self._cohorts.pop()
                    with suppress(Exception):  # If this thread ended, the scheduler would wait for ever.
                        if cohort.groups[0].under_way:
                            cohort.fail(error)
                self._sampler.release()

    def _poll_this_thread(self) -> None:
        """A pool polls in the dispatcher's thread while it plays, and in the trainer's while it closes."""
        if self._stopping.is_set():
            raise RolloutAbandoned
        if threading.current_thread() is not self._thread:
            self._poll_trainer()
