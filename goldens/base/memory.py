"""Gives freed memory back to the operating system."""

import ctypes
import sys


def release_freed_memory() -> None:
    """glibc keeps freed tensors of up to 32 MB for reuse, though the larger ones of a wider dtype never fit there."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
