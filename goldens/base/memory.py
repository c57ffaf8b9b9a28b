"""Decides when garbage is collected, and when freed memory goes back to the operating system."""

import ctypes
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_OBJECTS_BETWEEN_COLLECTIONS = 200_000
_BYTES_BETWEEN_RELEASES = 2**27
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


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


class Churn:
    """Counts the bytes of large tensors that were freed, and now and then gives them back to the operating system.

    Small objects that outlive such a tensor split up the memory that it leaves, and the next one does not fit there.
    """

    def __init__(self) -> None:
        self._bytes = 0

    def freed(self, count: int) -> None:
        self._bytes += count
        if self._bytes > _BYTES_BETWEEN_RELEASES:
            self._bytes = 0
            release_freed_memory()


def machine_memory() -> int | None:
    """The bytes of memory that this machine or its container has, whether or not they are free now."""
    sizes = []
    with suppress(AttributeError, ValueError, OSError):  # Windows does not say.
        sizes.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for limit in _CONTAINER_LIMITS:
        with suppress(ValueError, OSError):  # There is no such file, or it says "max".
            sizes.append(int(Path(limit).read_bytes()))
    return min(sizes, default=None)


class PrivateMappings:
    """The addresses at which a file is mapped so that a write does not reach it, as a checkpoint is. Linux only."""

    def __init__(self) -> None:
        self._spans: list[range] = []
        with suppress(OSError):
            for line in Path("/proc/self/maps").read_bytes().splitlines():
                span, permissions, _, _, inode, *_ = line.split()
                if permissions == b"rw-p" and int(inode):
                    self._spans.append(range(*(int(end, 16) for end in span.split(b"-"))))

    def __contains__(self, address: int) -> bool:
        return any(address in span for span in self._spans)
