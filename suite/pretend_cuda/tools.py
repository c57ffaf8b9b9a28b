"""What a test can do with the stand-in device and not with a GPU."""

import unittest
from contextlib import contextmanager
from types import SimpleNamespace

import torch

from suite.pretend_cuda import is_active

stand_in_only = unittest.skipUnless(is_active(), "only the stand-in CUDA device can count work or replace kernels")


@contextmanager
def counting():
    """Gives an object that, after the block, has its kernel `launches`, its `reads` from the device and `uploads`."""
    counts = SimpleNamespace()
    torch.ops.pretend_cuda.counts()
    yield counts
    counts.launches, counts.reads, counts.uploads = torch.ops.pretend_cuda.counts()


@contextmanager
def playing(kernels):
    """Replaces CUDA kernels, given as {"hardswish": function}, to play a known behaviour of a GPU's."""
    library = torch.library.Library("aten", "IMPL")
    try:
        for name, kernel in kernels.items():
            library.impl(name, kernel, "CUDA")
        yield
    finally:
        library._destroy()
