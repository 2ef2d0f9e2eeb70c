"""Settings for glibc's heap, where a CPU's tensors live unless they are in the arena."""

import ctypes
import os
import platform
from functools import cache

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from malloc.h


def keep_freed_memory() -> None:
    """Fresh pages are slow. This holds for the whole process, unless the user has tuned the allocator."""
    if libc := _untuned_glibc():
        libc.mallopt(M_MMAP_MAX, 0)  # large blocks come from the heap too
        libc.mallopt(M_TRIM_THRESHOLD, -1)  # and the heap never shrinks by itself


def release_freed_memory() -> None:
    if libc := _untuned_glibc():
        libc.malloc_trim(0)


@cache
def _untuned_glibc() -> ctypes.CDLL | None:
    tuned = any(name.startswith(("MALLOC_TRIM", "MALLOC_MMAP", "GLIBC_TUNABLES")) for name in os.environ)
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" and not tuned else None
