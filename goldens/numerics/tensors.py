"""Small questions about tensors of any dtype and layout."""

import math

import torch
from torch import Tensor

from goldens.base.devices import on_fp64_device
from goldens.numerics.masks import MASKED


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_quantized


def is_plain(tensor: Tensor | None) -> bool:
    """Whether a value is a dense tensor of real numbers, with something in it."""
    if type(tensor) is not Tensor or tensor.layout is not torch.strided or tensor.is_nested:
        return False
    return bool(tensor.numel()) and not (tensor.is_complex() or tensor.is_quantized or tensor.is_inference())


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def is_half(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() == 2


def holds_whole_numbers(tensor: Tensor) -> bool:
    """Whether a floating tensor is a mask, or holds counts or positions. Such a tensor is never rounded."""
    return torch.equal(tensor, tensor.round())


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
