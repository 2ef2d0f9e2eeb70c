"""Continuous batching: a finished row's place goes to the turn that has waited longest."""

from bisect import bisect_left, insort
from heapq import heappop, heappush
from itertools import count

from lit_rl.keys import Key
from lit_rl.samplers.decoders import Decoder
from lit_rl.samplers.turn import Turn

Age = tuple[Key, int]  # an episode's priority, and then its place in the order of arrival
HEADROOM_TOKENS = 256  # for each running row, or a turn that starts would soon have to step aside


class Batcher:
    """Decides which turns share a batch, from their tokens alone and never from a clock.

    Older episodes go first. A turn takes memory as it grows, and an episode rests between its turns with its keys and
    values. When memory runs out, the youngest gives its own up, and is prefilled again later.
    """

    def __init__(self, decoder: Decoder, passes_between_reads: int) -> None:
        self.running: list[Turn] = []
        self._decoder = decoder
        self._passes = passes_between_reads
        self._waiting: list[tuple[Age, Turn]] = []  # a heap, by age
        self._resting: list[tuple[Age, Key]] = []  # sorted, by age
        self._ages: dict[Key, Age] = {}
        self._arrivals = count()

    def submit(self, turn: Turn) -> None:
        age = self._ages.setdefault(turn.request.episode, (turn.request.priority, next(self._arrivals)))
        heappush(self._waiting, (age, turn))

    @property
    def unfinished(self) -> list[Turn]:
        """The turns that run or wait, oldest first."""
        return sorted([*self.running, *(turn for _, turn in self._waiting)], key=self._age)

    def advance(self) -> tuple[list[Turn], int, int]:
        """Draw a few tokens for each running turn. Give the turns that have finished, the tokens and their passes."""
        ahead = self._passes * self._decoder.width
        self._start_turns(max(ahead, HEADROOM_TOKENS))
        self._decoder.reserve(self.running, ahead)
        while not self._decoder.fits:
            self._evict_youngest()
        if not self.running:
            return [], 0, 0
        counts = self._decoder.decode(self.running, min(self._passes, max(turn.room for turn in self.running)))
        finished = [turn for turn in self.running if turn.stop_reason]
        self.running = [turn for turn in self.running if not turn.stop_reason]
        for turn in finished:
            insort(self._resting, (self._age(turn), turn.request.episode))
        return finished, *counts

    def forget(self, episode: Key) -> None:
        self._end_rest(episode)
        self._ages.pop(episode, None)
        self._decoder.forget(episode)

    def _start_turns(self, ahead: int) -> None:
        if self._waiting:
            self._decoder.reserve(self.running, ahead)
        while self._waiting and len(self.running) < self._decoder.most_rows and self._admit(*self._waiting[0], ahead):
            self.running.append(heappop(self._waiting)[1])
            self._end_rest(self.running[-1].request.episode)

    def _admit(self, age: Age, turn: Turn, ahead: int) -> bool:
        if self.running and turn.drawing != self.running[0].drawing:
            return False
        while not self._decoder.admit(turn, ahead):
            others = [each for each in self._resting[-2:] if each[0] != age]
            if not others or (self.running and others[-1][0] < age):
                return False
            self._evict(others[-1][1])
        return True

    def _evict_youngest(self) -> None:
        """A turn that runs alone steps aside last, and the decoder then finds it a cache that is large enough."""
        turn = max(self.running, key=self._age)
        if self._resting and (len(self.running) == 1 or self._resting[-1][0] > self._age(turn)):
            self._evict(self._resting[-1][1])
        else:
            self.running.remove(turn)
            self._evict(turn.request.episode)
            self.submit(turn)

    def _evict(self, episode: Key) -> None:
        self._end_rest(episode)
        self._decoder.forget(episode)

    def _end_rest(self, episode: Key) -> None:
        entry = self._ages.get(episode, ((), -1)), episode
        place = bisect_left(self._resting, entry)
        if self._resting[place : place + 1] == [entry]:
            del self._resting[place]

    def _age(self, turn: Turn) -> Age:
        return self._ages[turn.request.episode]
