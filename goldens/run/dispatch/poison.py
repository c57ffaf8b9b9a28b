"""Fills the memory that `torch.empty` gives with NaN, so that code which reads it fails every time."""

import inspect
import math

import torch
from torch import Tensor

from goldens.base.own_code import is_machinery
from goldens.base.torch_private import without_python_dispatch
from goldens.run.state.layouts import storage_of

ALLOCATORS = frozenset({"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"})
_LAYERS = ("torch.nn.modules.", "goldens.run.subject.weight_holder")
_TORCH_DISPATCH = ("torch._", "torch.utils.")


def is_for_a_layer() -> bool:
    """Whether one of torch's own layers is allocating. Filling a weight that seeding replaces would waste memory."""
    frame = inspect.currentframe()
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(_LAYERS) or not (is_machinery(module) or module.startswith(_TORCH_DISPATCH)):
            return module.startswith(_LAYERS)
        frame = frame.f_back
    return False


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
