"""A paged key-value cache: branches come and go, and grow from turn to turn, without a key ever moving."""

from collections.abc import Iterator, Sequence
from itertools import count

import torch

from lit_rl.backends.portable.pages import NOBODY, PagedLayout, Pool
from lit_rl.backends.protocol import AttentionCall, Branch, Layout

MOST_TILE_TOKENS = 128


class PagedCache:
    """`Pages` dealt from one pool, which grows as it is needed. Page 0 takes what idle rows write."""

    page_tokens = 32

    def __init__(self, calls: Sequence[AttentionCall], tokens: int, prefill_tokens: int) -> None:
        self._most_pages = 1 + tokens // self.page_tokens
        self.prefill_tokens = prefill_tokens
        self._pool = Pool(calls, self.page_tokens)
        self._numbers: dict[Branch | None, int] = {None: NOBODY}
        self._new_numbers = count()
        self._pages: dict[Branch, list[int]] = {}
        self._free: list[int] = []

    def size(self, branches: Sequence[Branch]) -> int:
        return sum(map(self._pages_for, branches)) * self.page_tokens

    def hold(self, branches: Sequence[Branch]) -> None:
        kept = set(branches)
        for branch in [branch for branch in self._pages if branch not in kept]:
            self._free += self._pages.pop(branch)
            del self._numbers[branch]
        for branch in branches:
            if branch not in self._pages:
                self._pages[branch], self._numbers[branch] = [], next(self._new_numbers)
            self._free += self._pages[branch][self._pages_for(branch) :]
            del self._pages[branch][self._pages_for(branch) :]
        needed = 1 + sum(map(self._pages_for, branches))
        if needed > self._pool.pages:
            self._grow(min(self._most_pages, max(needed, 2 * self._pool.pages)))
        dealt = []
        for branch in branches:
            pages = self._pages[branch]
            for place in range(len(pages), self._pages_for(branch)):
                pages.append(self._free.pop())
                dealt.append((pages[-1], self._numbers[branch], branch.start + place * self.page_tokens))
        self._pool.assign(dealt, self._free)

    def prefill(self, branches: Sequence[Branch], most: int | None = None) -> Iterator[Layout]:
        tokens: list[tuple[int, ...]] = [
            (token, branch.start + place, *self._index(branch))
            for branch in branches
            for place, token in enumerate(branch.tokens[branch.known :][:most], start=branch.known)
        ]
        for start in range(0, len(tokens), self.prefill_tokens):
            yield self._prefill_pass(tokens[start : start + self.prefill_tokens])

    def arrange(self, branches: Sequence[Branch], rows: int) -> tuple[list[Branch], torch.Tensor]:
        order = sorted(branches, key=lambda branch: self._numbers[branch.prompt])  # so that neighbours share a prompt
        index = [*map(self._index, order), *[(NOBODY, NOBODY, 0)] * (rows - len(order))]
        self._rows_a_prompt = len(order) // len({branch.prompt for branch in order})
        return order, self._pool.columns(index)

    def step(self, ids: torch.Tensor, positions: torch.Tensor, index: torch.Tensor) -> Layout:
        return PagedLayout(self._pool, ids, positions, index, tiles=(1, self._rows_a_prompt))

    def _prefill_pass(self, tokens: list[tuple[int, ...]]) -> Layout:
        tile = min(MOST_TILE_TOKENS, len(tokens) // len({token[2] for token in tokens}))
        columns = self._pool.columns(tokens)
        return PagedLayout(self._pool, columns[0], columns[1], columns[2:], tiles=(tile, tile))

    def _index(self, branch: Branch) -> tuple[int, int, int]:
        return self._numbers[branch], self._numbers[branch.prompt], branch.start

    def _pages_for(self, branch: Branch) -> int:
        return -(-branch.room // self.page_tokens)

    def _grow(self, pages: int) -> None:
        self._free += reversed(range(max(1, self._pool.pages), pages))
        self._pool.grow(pages)
