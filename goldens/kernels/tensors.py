"""Small questions about tensors of any dtype and layout."""

import math

import torch
from torch import Tensor

from goldens.base.devices import on_fp64_device
from goldens.numerics.equality import any_changed
from goldens.numerics.masks import MASKED


def as_real(tensor: Tensor) -> Tensor:
    """A dense tensor of real numbers with the same values, in a dtype that every operation takes.

    It is on the CPU if its own device has no fp64, which all measuring needs.
    """
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    tensor = on_fp64_device(tensor)
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() == 1 else tensor


def root_mean_square(tensor: Tensor, limit: float = MASKED) -> float:
    """Of the elements that are finite and below `limit`. The others count as zeros."""
    values = as_real(tensor).double()
    return float(values.where(values.abs() < limit, 0).norm()) / math.sqrt(max(values.numel(), 1))


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_quantized


def holds_whole_numbers(tensor: Tensor) -> bool:
    """Whether a floating tensor is a mask, or holds counts or positions. Such a tensor is never rounded."""
    return torch.equal(tensor, tensor.round())


def differ(before: Tensor, now: Tensor) -> bool:
    """Whether two tensors of any dtype have other values."""
    if before.layout is not torch.strided or before.is_nested:
        return False
    if before.is_floating_point() and before.element_size() == now.element_size() == 1:  # Few operations take these.
        before, now = before.view(torch.uint8), now.view(torch.uint8)
    before, now = as_real(before), as_real(now)
    return not torch.equal(before, now) and bool(any_changed(before, now))
