"""Flat tensors, which hold one episode's tokens after another's, and their padded tables.

lengths  2 0 3        table  a b 0
flat     a b c d e           0 0 0
                             c d e
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Spans:
    """Where some episodes' tokens lie in a flat tensor. Only `of` and `select` wait for the device."""

    sizes: Sequence[int]  # how many tokens each episode has
    lengths: Tensor  # the same numbers, on the device
    starts: Tensor  # the place of each episode's first token
    total: int
    width: int  # how many columns their padded tables have

    @classmethod
    def of(cls, sizes: Sequence[int], device: torch.device | str) -> Self:
        lengths = torch.tensor(sizes, dtype=torch.long, device=device)
        return cls(sizes, lengths, lengths.cumsum(dim=0) - lengths, sum(sizes), max([1, *sizes]))

    def select(self, rows: Sequence[int]) -> Self:
        """Return the spans of some episodes. Their `places` still point into the flat tensors of all."""
        own = self.of([self.sizes[row] for row in rows], self.lengths.device)
        return replace(own, starts=self.starts[list(rows)])

    def places(self) -> Tensor:
        """Return the place of each of these episodes' tokens."""
        return self._counting_from(self.starts)

    def remaining(self) -> Tensor:
        """Return how many tokens follow each token in its episode."""
        return -self._counting_from(1 - self.lengths)

    def spread(self, numbers: Tensor) -> Tensor:
        """Give each episode's number to all its tokens."""
        return numbers.repeat_interleave(self.lengths, output_size=self.total)

    def count(self, flags: Tensor) -> Tensor:
        """Count the true flags of each episode."""
        before, ends = torch.nn.functional.pad(flags.cumsum(dim=0), (1, 0)), self.lengths.cumsum(dim=0)
        return before[ends] - before[ends - self.lengths]

    def pad(self, flat: Tensor) -> Tensor:
        """Lay these episodes' tokens out as an `[episodes, width]` table, with 0 after each row's end."""
        table = flat.new_zeros(len(self.sizes) * self.width).index_copy_(0, self._cells(), flat)
        return table.view(len(self.sizes), self.width)

    def flatten(self, table: Tensor) -> Tensor:
        """Undo `pad`."""
        return table.expand(len(self.sizes), self.width).reshape(-1)[self._cells()]

    def _cells(self) -> Tensor:
        return self._counting_from(torch.arange(len(self.sizes), device=self.lengths.device) * self.width)

    def _counting_from(self, firsts: Tensor) -> Tensor:
        """Number each episode's tokens upwards from its entry in `firsts`."""
        before = self.lengths.cumsum(dim=0) - self.lengths
        return self.spread(firsts - before) + torch.arange(self.total, device=firsts.device)
