"""Fills the memory that `torch.empty` gives with NaN, so that code which reads it fails every time."""

import math
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from goldens.base.torch_private import after_allocations, without_python_dispatch
from goldens.capture.layouts import storage_of

ALLOCATORS = frozenset({"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"})


def poison(tensor: Tensor) -> None:
    """Fill a new tensor. Integers have no NaN, and get their largest value."""
    if storage_of(tensor) is None or tensor.is_quantized or tensor.is_meta:
        return
    if tensor.dtype in (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.bool):
        value: float = True if tensor.dtype is torch.bool else torch.iinfo(tensor.dtype).max
    elif tensor.is_complex() or (tensor.is_floating_point() and "float4" not in str(tensor.dtype)):
        value = math.nan
    else:  # Packed dtypes cannot be filled.
        return
    with without_python_dispatch():
        tensor.data.fill_(value)


def poisoned_memory(most_elements: float = math.inf) -> AbstractContextManager[None]:
    """Poison what the user's code allocates in the block. With no dispatch mode, torch picks its usual kernels."""

    def poison_if_small(tensor: Tensor) -> None:
        if storage_of(tensor) is not None and tensor.numel() <= most_elements:
            poison(tensor)

    return after_allocations(poison_if_small)
