"""Python's collector, and whether the memory that a process has freed stays with it."""

import ctypes
import gc
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# From malloc.h.
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_MAX = -1, -2, -4
_THREAD_HEAP_BYTES = 64 << 20
_TUNABLES = (
    # Without these two, arrays of varying size leave holes, and a worker grows to thrice its need. A thread's
    # own heap comes in pieces of 64 MB, and the small blocks that it caches keep free memory from joining.
    "glibc.malloc.arena_max=1",
    "glibc.malloc.tcache_count=0",
    # Larger copies pass the cache by. Left alone, glibc may take the cache of a whole socket to be ours.
    f"glibc.cpu.x86_non_temporal_threshold={4 << 20}",
)


def tunables() -> dict[str, str]:
    """For a worker's environment, as glibc reads them only when a process starts. The user's own win."""
    return {"GLIBC_TUNABLES": ":".join(filter(None, [*_TUNABLES, os.environ.get("GLIBC_TUNABLES")]))}


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, so each new array would be faulted in page by page."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        # With this much padding, the heaps of a thread are kept too.
        mallopt(_M_TOP_PAD, _THREAD_HEAP_BYTES)


def return_freed_memory() -> None:
    """Left alone, glibc keeps whatever lies below a block that is in use."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def without_cycles() -> Iterator[None]:
    """For work that makes many objects and no cycles. The search for those walks them repeatedly."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
