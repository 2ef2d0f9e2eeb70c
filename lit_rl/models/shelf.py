"""Frozen weights that take memory only while they are used."""

import mmap
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from lit_rl.models import arena

PIECE_BYTES = 2**23  # copied at a time, and so held twice


class Shelf:
    """Moves weights into a nameless temporary file. Where that can't be done, as on a full disk, they stay put."""

    def __init__(self, weights: Sequence[Tensor] = ()) -> None:
        self._weights: list[Tensor] = []
        weights = [weight for weight in weights if weight.numel()]
        if not (weights and hasattr(mmap, "MADV_DONTNEED") and all(weight.is_cpu for weight in weights)):
            return
        with suppress(OSError), tempfile.TemporaryFile() as file:
            offsets = []
            for weight in weights:
                offsets.append(file.tell())
                file.write(weight.detach().reshape(-1).view(torch.uint8).numpy().data)
                file.write(bytes(-weight.nbytes % 64))  # torch's own alignment, on which rounding may depend
            file.flush()
            self._mapping, self._weights = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), weights
            for weight, offset in zip(weights, offsets, strict=True):
                shelved = torch.frombuffer(self._mapping, dtype=weight.dtype, count=weight.numel(), offset=offset)
                weight.data = shelved.view(weight.shape)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Borrow the arena's spare memory if it is enough, or else the system's. This undoes any write to them."""
        shelved = [weight.data for weight in self._weights]
        try:
            if sum(weight.nbytes for weight in shelved) <= arena.spare_bytes():
                for weight in self._weights:
                    weight.data = self._fetch(weight.data)
            yield
        finally:
            for weight, data in zip(self._weights, shelved, strict=True):
                weight.data = data
            if self._weights:
                self._mapping.madvise(mmap.MADV_DONTNEED)

    def _fetch(self, weight: Tensor) -> Tensor:
        copy = arena.empty(weight.shape, weight)
        for target, source in zip(*(x.view(-1).split(PIECE_BYTES // x.itemsize) for x in (copy, weight)), strict=True):
            target.copy_(source)
            self._mapping.madvise(mmap.MADV_DONTNEED)
        return copy

    def __reduce__(self) -> tuple[Any, ...]:
        return Shelf, ()  # copied weights are in memory
