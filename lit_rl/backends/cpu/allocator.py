"""Settings for glibc's heap, where a CPU's tensors live unless they are in the arena."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # from malloc.h
KEEPING = {M_MMAP_MAX: 0, M_TRIM_THRESHOLD: -1}  # large blocks come from the heap too, and it never shrinks by itself
# Any setting stops glibc from raising its thresholds as it goes, so these are the highest that it would reach.
USUAL = {M_MMAP_MAX: 65536, M_MMAP_THRESHOLD: 2**25, M_TRIM_THRESHOLD: 2**26}


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Have the whole process keep freed pages, since fresh ones are slow, unless the user has tuned the allocator."""
    _set(KEEPING)
    try:
        yield
    finally:
        _set(USUAL)


def release_freed_memory() -> None:
    if libc := _untuned_glibc():
        libc.malloc_trim(0)


def _set(options: dict[int, int]) -> None:
    if libc := _untuned_glibc():
        for option, value in options.items():
            libc.mallopt(option, value)


@cache
def _untuned_glibc() -> ctypes.CDLL | None:
    tuned = any(name.startswith(("MALLOC_TRIM", "MALLOC_MMAP", "GLIBC_TUNABLES")) for name in os.environ)
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" and not tuned else None
