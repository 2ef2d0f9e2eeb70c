"""Where a CPU's tensors live.

glibc's heap is fastest for short-lived ones, as long as it keeps the pages that it has faulted in. But it can't refill
a hole with an aligned block of the same size, so long-lived tensors in between waste as much as they hold. Those get
mappings of their own, which go back to the system whole.
"""

import ctypes
import mmap
import os
import platform
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from malloc.h
HUGE_PAGE = 2**21
ALIGNMENT = 64  # as torch's own, since a kernel's rounding may depend on it


def keep_freed_memory() -> None:
    """Set this for the whole process, unless the user has tuned the allocator."""
    if libc := _untuned_glibc():
        libc.mallopt(M_MMAP_MAX, 0)  # large blocks come from the heap too
        libc.mallopt(M_TRIM_THRESHOLD, -1)  # and the heap never shrinks by itself


def release_freed_memory() -> None:
    if libc := _untuned_glibc():
        libc.malloc_trim(0)


def zeros_apart(likes: Sequence[Tensor]) -> list[Tensor]:
    """Zeros like these tensors, off the heap if they are large and on a CPU under Linux."""
    size = _offsets(likes)[-1]
    if size < HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE") or not all(like.is_cpu for like in likes):
        return [like.new_zeros(like.shape) for like in likes]
    mapping = mmap.mmap(-1, size + -size % HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # a kernel may lack them
        mapping.madvise(mmap.MADV_HUGEPAGE, 0, size - size % HUGE_PAGE)
    return _tensors_in(mapping, likes)


class Shelf:
    """Moves frozen weights into a nameless temporary file, from which the system reads them as they are used.

    Where that can't be done, as on a full disk, they stay in memory.
    """

    def __init__(self, weights: Sequence[Tensor] = ()) -> None:
        self._mapping: mmap.mmap | None = None
        weights = [weight for weight in weights if weight.numel()]
        if not (weights and hasattr(mmap, "MADV_DONTNEED") and all(weight.is_cpu for weight in weights)):
            return
        with suppress(OSError), tempfile.TemporaryFile() as file:
            for weight in weights:
                file.write(weight.detach().reshape(-1).view(torch.uint8).numpy().data)
                file.write(bytes(-weight.nbytes % ALIGNMENT))
            file.flush()
            self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
            for weight, shelved in zip(weights, _tensors_in(self._mapping, weights), strict=True):
                weight.data = shelved

    def release(self) -> None:
        """Give up the weights' memory until their next use. This may undo any write to them."""
        if self._mapping is not None:
            self._mapping.madvise(mmap.MADV_DONTNEED)

    def __reduce__(self) -> tuple[Any, ...]:
        return Shelf, ()  # copied weights are in memory


@cache
def _untuned_glibc() -> ctypes.CDLL | None:
    tuned = any(name.startswith(("MALLOC_TRIM", "MALLOC_MMAP", "GLIBC_TUNABLES")) for name in os.environ)
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" and not tuned else None


def _offsets(tensors: Sequence[Tensor]) -> list[int]:
    return list(accumulate((tensor.nbytes + -tensor.nbytes % ALIGNMENT for tensor in tensors), initial=0))


def _tensors_in(mapping: mmap.mmap, likes: Sequence[Tensor]) -> list[Tensor]:
    return [
        torch.frombuffer(mapping, dtype=like.dtype, count=like.numel(), offset=offset).view(like.shape)
        for like, offset in zip(likes, _offsets(likes), strict=False)
    ]
