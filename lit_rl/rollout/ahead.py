"""Rollouts that are played before their step, each on a thread, while the trainer works."""

import threading
from concurrent.futures import Future, wait
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial

from lit_rl.errors import RolloutAbandoned
from lit_rl.observation import Observation
from lit_rl.rollout.collector import Collector, Played
from lit_rl.runtime.background import settle


class Ahead:
    """One rank's share of a rollout. Its collector is polled, and told the progress, only while the trainer waits."""

    def __init__(self, collector: Collector, batch: Observation, groups: range) -> None:
        self._collector, self._batch, self._groups = collector, batch, groups
        self._future: Future[Played] = Future()
        self._awaited = self._abandoned = False
        quiet = replace(collector, poll=self._poll, on_progress=self._on_progress, phase=lambda name: nullcontext())
        play = partial(quiet.play, batch, groups)
        threading.Thread(target=settle, args=(self._future, play), name="lit_rl-rollout", daemon=True).start()

    def plays(self, collector: Collector, batch: Observation, groups: range) -> bool:
        """Whether these are the episodes that it began."""

        def prompts(batch: Observation) -> list:
            return [(sample.source, sample.id, batch.prompt_tokens(row)) for row, sample in enumerate(batch.samples)]

        same = groups == self._groups and collector.group_size == self._collector.group_size
        return same and prompts(batch) == prompts(self._batch)

    def wait(self) -> None:
        """Until it has ended, in whatever way."""
        self._awaited = True
        wait([self._future])

    def result(self) -> Played:
        self.wait()
        return self._future.result()

    def abandon(self) -> None:
        self._abandoned = True

    def close(self) -> None:
        """Give it up, and close its environments."""
        self.abandon()
        if self._future.exception() is None:
            with suppress(RolloutAbandoned):
                self._future.result().closing.close()

    def _poll(self) -> None:
        if self._abandoned:
            raise RolloutAbandoned
        if self._awaited:
            self._collector.poll()

    def _on_progress(self, tokens: int, finished: int, total: int) -> None:
        if self._awaited:
            self._collector.on_progress(tokens, finished, total)
