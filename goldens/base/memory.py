"""Decides when garbage is collected, and how memory comes from the operating system and goes back to it."""

import ctypes
import gc
import mmap
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

_OBJECTS_BETWEEN_COLLECTIONS = 200_000
OWN_MAPPING_BYTES = 2**25
"""glibc never reuses a block of this size. It maps fresh pages for it, and each costs a fault when it is first written."""


@contextmanager
def one_collection() -> Iterator[None]:
    """Put off garbage collection until the end of a block that makes many objects, such as a model's run.

    Objects that outlive a few collections bring on a full one, which walks all that torch has imported and takes as
    long as a small check. A model that holds a cycle is also freed at once this way, and not in some later run.
    """
    thresholds = gc.get_threshold()
    if not gc.isenabled() or not 0 < thresholds[0] < _OBJECTS_BETWEEN_COLLECTIONS:
        yield
        return
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS, *thresholds[1:])
    try:
        yield
    finally:
        gc.collect(0)
        gc.set_threshold(*thresholds)


def release_freed_memory() -> None:
    """glibc keeps freed tensors of up to 32 MB for reuse, though the larger ones of a wider dtype never fit there."""
    if trim := _on_linux("malloc_trim"):
        trim(0)


def prefer_huge_pages(address: int, size: int) -> None:
    """Ask Linux to back fresh memory with huge pages, as NumPy does. Filling it then takes a fraction of the time."""
    if (advise := _on_linux("madvise")) and (advice := getattr(mmap, "MADV_HUGEPAGE", None)):
        skipped = -address % mmap.PAGESIZE
        advise(ctypes.c_void_p(address + skipped), ctypes.c_size_t(size - skipped), advice)


@cache
def _on_linux(name: str) -> Any:
    """A function of the C library, or None."""
    return getattr(ctypes.CDLL(None), name, None) if sys.platform == "linux" else None
