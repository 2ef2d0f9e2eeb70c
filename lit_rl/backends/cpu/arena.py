"""Memory for a CPU's large tensors, which one phase of a step hands on to the next.

Fresh pages are slow, so freed ones must be kept. But glibc's heap can't refill a hole with an aligned block of the same
size, and so grows well beyond what it holds. The arena refills its holes, lowest first.
"""

import mmap
import threading
import weakref
from bisect import insort
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from math import prod

import torch
from torch import Tensor

SMALL_BYTES = 2**18  # smaller tensors come from the heap
SEGMENT_BYTES = 2**30  # of address space; only the pages in use take memory
SUPPORTED = hasattr(mmap, "MADV_HUGEPAGE")  # Linux

_lock = threading.Lock()
_segments: list["_Segment"] = []


def empty(shape: Sequence[int], like: Tensor, dtype: torch.dtype | None = None, grow: bool = True) -> Tensor:
    """Allocate as `like.new_empty` does. Without `grow`, use the arena only where it has pages to spare."""
    dtype = dtype or like.dtype
    count = prod(shape)
    size = count * dtype.itemsize
    memory = _take(size + -size % mmap.PAGESIZE, grow) if size >= SMALL_BYTES and like.is_cpu and SUPPORTED else None
    if memory is None:
        return like.new_empty(shape, dtype=dtype)
    return torch.frombuffer(memory, dtype=dtype, count=count).resize_(shape)


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else empty(tensor.shape, tensor, dtype).copy_(tensor)


def release() -> None:
    """Give the spare memory back to the system."""
    with _lock:
        for segment in _segments:
            segment.release()


def _take(size: int, grow: bool) -> memoryview | None:
    with _lock:
        for segment in _segments:
            if memory := segment.take(size, grow):
                return memory
        if grow:
            with suppress(OSError):  # then torch may still find room, or say that there is none
                _segments.append(_Segment(max(size, SEGMENT_BYTES)))
                return _segments[-1].take(size, grow)
        return None


class _Segment:
    def __init__(self, size: int) -> None:
        self._mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        with suppress(OSError):  # a kernel may lack them
            self._mapping.madvise(mmap.MADV_HUGEPAGE)
        self.used = 0  # holes before this are taken to hold memory
        self._holes = [(0, size)]
        self._freed: deque[tuple[int, int]] = deque()  # a tensor may die in any thread, and while the lock is held

    def holes(self) -> list[tuple[int, int]]:
        while self._freed:
            start, end = self._freed.pop()
            touching = [hole for hole in self._holes if hole[1] == start or hole[0] == end]
            for hole in touching:
                self._holes.remove(hole)
                start, end = min(start, hole[0]), max(end, hole[1])
            insort(self._holes, (start, end))
        return self._holes

    def take(self, size: int, grow: bool) -> memoryview | None:
        for place, (start, end) in enumerate(self.holes()):
            stop = start + size
            if stop <= end and (grow or stop <= self.used):
                self._holes[place : place + 1] = [(stop, end)] if stop < end else []
                self.used = max(self.used, stop)
                memory = memoryview(self._mapping)[start:stop]
                weakref.finalize(memory, self._freed.append, (start, stop)).atexit = False
                return memory
        return None

    def release(self) -> None:
        for start, end in self.holes():
            self._mapping.madvise(mmap.MADV_DONTNEED, start, end - start)
            self.used = min(self.used, start)
