"""A paged key-value cache: branches come and go, and grow from turn to turn, without a key ever moving."""

from collections.abc import Iterator, Sequence
from itertools import count

import numpy as np
import torch

from lit_rl.backends.portable.pages import FREE, NOBODY, PagedLayout, Pool
from lit_rl.backends.protocol import AttentionCall, Branch, Layout, Prefill, Stretch

MOST_TILE_TOKENS = 128


class PagedCache:
    """`Pages` dealt from one pool, which grows as it is needed. Page 0 takes what idle rows write."""

    paged = True
    page_tokens = 32

    def __init__(
        self, calls: Sequence[AttentionCall], tokens: int, prefill_tokens: int, dtype: torch.dtype | None = None
    ) -> None:
        self.size = 0
        self.prefill_tokens = prefill_tokens
        self._most_pages = 1 + tokens // self.page_tokens
        self._pool = Pool(calls, self.page_tokens, dtype)
        self._numbers: dict[Branch | None, int] = {None: NOBODY}
        self._new_numbers = count()
        self._pages: dict[Branch, list[int]] = {}
        self._reserved: dict[Branch, int] = {}  # in pages
        self._changed: dict[Branch, None] = {}  # since the last `hold`, in order
        self._free: list[int] = []

    def reserve(self, branch: Branch) -> None:
        pages = -(-branch.room // self.page_tokens)
        if pages != self._reserved.get(branch):
            self.size += (pages - self._reserved.get(branch, 0)) * self.page_tokens
            self._reserved[branch], self._changed[branch] = pages, None

    def drop(self, branch: Branch) -> None:
        self.size -= self._reserved.pop(branch) * self.page_tokens
        self._free += self._pages.pop(branch, ())  # nobody reads them, since a branch's number is never used again
        self._numbers.pop(branch, None)
        self._changed.pop(branch, None)

    def hold(self) -> None:
        records: dict[int, tuple[int, int]] = {}  # the new owner and first position of each page that has changed
        for branch in self._changed:
            if branch not in self._pages:
                self._pages[branch], self._numbers[branch] = [], next(self._new_numbers)
            while len(self._pages[branch]) > self._reserved[branch]:
                self._free.append(self._pages[branch].pop())
                records[self._free[-1]] = FREE, 0
        needed = 1 + self.size // self.page_tokens
        if needed > self._pool.pages:
            self._grow(min(self._most_pages, max(needed, 2 * self._pool.pages)))
        for branch in self._changed:
            pages = self._pages[branch]
            for place in range(len(pages), self._reserved[branch]):
                pages.append(self._free.pop())
                records[pages[-1]] = self._numbers[branch], branch.start + place * self.page_tokens
        self._changed.clear()
        self._pool.assign(records)

    def prefill(self, branches: Sequence[Branch], most: int | None = None) -> Iterator[Prefill]:
        tokens: list[tuple[int, ...]] = []
        stretches: list[Stretch] = []
        for branch in branches:
            places = range(branch.known, len(branch.tokens))[:most]
            start, index = branch.start, self._index(branch)
            lasts = {place: run[-1] for run in branch.runs for place in run}
            while places:
                taken = places[: _fitting(places, branch.runs, self.prefill_tokens - len(tokens), alone=not tokens)]
                stretches.append(branch.stretch(places[0], len(tokens) + np.arange(len(taken))))
                tokens += [(branch.tokens[x], start + x, *index, start + lasts.get(x, x)) for x in taken]
                if (places := places[len(taken) :]) or len(tokens) >= self.prefill_tokens:
                    yield Prefill(self._prefill_pass(tokens), stretches)
                    tokens, stretches = [], []
        if tokens:
            yield Prefill(self._prefill_pass(tokens), stretches)

    def arrange(self, branches: Sequence[Branch], rows: int) -> tuple[list[Branch], torch.Tensor]:
        order = sorted(branches, key=lambda branch: self._numbers[branch.prompt])  # so that neighbours share a prompt
        index = [*map(self._index, order), *[(NOBODY, NOBODY, 0)] * (rows - len(order))]
        self._rows_a_prompt = len(order) // len({branch.prompt for branch in order})
        return order, self._pool.columns(index)

    def step(self, ids: torch.Tensor, positions: torch.Tensor, index: torch.Tensor) -> Layout:
        width = len(ids) // index.shape[1]
        return self._step_pass(ids, positions, index[:, :, None].expand(-1, -1, width).flatten(1), width)

    def _step_pass(self, ids: torch.Tensor, positions: torch.Tensor, index: torch.Tensor, width: int) -> Layout:
        return PagedLayout(self._pool, ids, positions, index, tiles=(width, width * self._rows_a_prompt))

    def _prefill_pass(self, tokens: list[tuple[int, ...]]) -> Layout:
        tile = min(MOST_TILE_TOKENS, len(tokens) // len({token[2] for token in tokens}))
        columns = self._pool.columns(tokens)
        return PagedLayout(self._pool, columns[0], columns[1], columns[2:], tiles=(tile, tile))

    def _index(self, branch: Branch) -> tuple[int, int, int]:
        return self._numbers[branch], self._numbers[branch.prompt], branch.start

    def _grow(self, pages: int) -> None:
        self._free += reversed(range(max(1, self._pool.pages), pages))
        self._pool.grow(pages)


def _fitting(places: range, runs: Sequence[range], room: int, alone: bool) -> int:
    """Return how many of the places a pass takes. It stops short of a run that it would split, unless that is all."""
    for run in runs:
        if run.start < places.start + room < run.stop:
            return run.start - places.start or (len(run) if alone else 0)
    return room
