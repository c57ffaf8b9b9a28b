"""Decides when garbage is collected, and when freed memory goes back to the operating system."""

import ctypes
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_OBJECTS_BETWEEN_COLLECTIONS = 200_000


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


def collect_recent() -> None:
    """Free the cycles that were made since the last collection, unless the user has turned collection off."""
    if gc.isenabled():
        gc.collect(0)


def release_freed_memory() -> None:
    """glibc keeps freed tensors of up to 32 MB for reuse, though the larger ones of a wider dtype never fit there."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
