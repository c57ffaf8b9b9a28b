"""What a test can do with the stand-in device and not with a GPU."""

import gc
import sys
import unittest
import warnings
from contextlib import contextmanager
from types import SimpleNamespace

import torch

from goldens.base.devices import has_fp64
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
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns when one of the stand-in's own is replaced.
            for name, kernel in kernels.items():
                library.impl(name, kernel, "CUDA")
        yield
    finally:
        library._destroy()


@contextmanager
def without_fp64():
    """The device refuses fp64 tensors, as Apple's MPS does."""
    try:
        torch.ops.pretend_cuda.set_fp64(False)
        has_fp64.cache_clear()
        yield
    finally:
        torch.ops.pretend_cuda.set_fp64(True)
        has_fp64.cache_clear()


@contextmanager
def with_free_memory(size):
    """The device has room for this many more bytes."""
    gc.collect()
    torch.ops.pretend_cuda.set_free_bytes(size)
    try:
        yield
    finally:
        torch.ops.pretend_cuda.set_free_bytes(-1)


@contextmanager
def surviving_asserts():
    """Gives the list of device-side asserts, and makes the device usable again afterwards."""
    asserts = sys.modules["pretend_kernels"].asserts
    try:
        yield asserts
    finally:
        asserts.clear()
