"""Copies a tensor without changing its layout."""

import torch
from torch import Tensor


def with_strides(values: Tensor, like: Tensor) -> Tensor:
    """A copy with `like`'s layout, gaps included: a kernel's test may pass a strided slice on purpose."""
    if like.layout is not torch.strided or like.is_nested or like.is_contiguous() or overlaps(like):
        return values.clone()
    return torch.empty_strided(like.shape, like.stride(), dtype=values.dtype, device=values.device).copy_(values)


def overlaps(tensor: Tensor) -> bool:
    """Whether two elements may share one address, as in an expanded tensor."""
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False
