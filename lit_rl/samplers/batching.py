"""Continuous batching: a finished row's place goes to the turn that has waited longest."""

from heapq import heappop, heappush
from itertools import count

from lit_rl.keys import Key
from lit_rl.samplers.decoders import Decoder
from lit_rl.samplers.turn import Turn


class Batcher:
    """Decides which turns share a batch, from their tokens alone and never from a clock.

    Older episodes go first. Between its turns an episode keeps its keys and values, unless an older one needs the room.
    """

    def __init__(self, decoder: Decoder, steps_between_reads: int) -> None:
        self.running: list[Turn] = []
        self._decoder, self._steps = decoder, steps_between_reads
        self._waiting: list[tuple[int, Turn]] = []
        self._ages: dict[Key, int] = {}
        self._arrivals = count()

    def submit(self, turn: Turn) -> None:
        heappush(self._waiting, (self._ages.setdefault(turn.request.episode, next(self._arrivals)), turn))

    def advance(self) -> tuple[list[Turn], int]:
        """Draw a few tokens for each running turn. Give the turns that have finished, and the number of tokens."""
        while self._waiting and len(self.running) < self._decoder.most_rows and self._admit(*self._waiting[0]):
            self.running.append(heappop(self._waiting)[1])
        if not self.running:
            return [], 0
        tokens = self._decoder.decode(self.running, min(self._steps, max(turn.room for turn in self.running)))
        finished = [turn for turn in self.running if turn.stop_reason]
        self.running = [turn for turn in self.running if not turn.stop_reason]
        return finished, tokens

    def forget(self, episode: Key) -> None:
        self._ages.pop(episode, None)
        self._decoder.forget(episode)

    def _admit(self, age: int, turn: Turn) -> bool:
        if self.running and turn.drawing != self.running[0].drawing:
            return False
        while not self._decoder.admit(turn.request):
            busy = {each.request.episode for each in (turn, *self.running)}
            youngest = max(set(self._decoder.episodes) - busy, key=self._ages.__getitem__, default=None)
            if youngest is None or (self.running and self._ages[youngest] < age):
                return False
            self._decoder.forget(youngest)
        return True
