"""Makes the tensors that hold a run's weights. For a large one, getting the memory costs more than filling it."""

import torch
from torch import Tensor

from goldens.base.memory import OWN_MAPPING_BYTES, prefer_huge_pages


def _is_large(like: Tensor, dtype: torch.dtype) -> bool:
    if type(like) is not Tensor or like.layout is not torch.strided or like.is_nested:
        return False
    return like.numel() * dtype.itemsize >= OWN_MAPPING_BYTES and like.is_cpu and like.is_floating_point()


def empty_like(like: Tensor, dtype: torch.dtype) -> Tensor:
    fresh = torch.empty_like(like, dtype=dtype)
    if _is_large(fresh, dtype):
        prefer_huge_pages(fresh.data_ptr(), fresh.nbytes)
    return fresh


def converted(tensor: Tensor, dtype: torch.dtype, copy: bool = False) -> Tensor:
    """`tensor.to(dtype, copy=copy)`, for a tensor that takes no gradient."""
    if (copy or dtype is not tensor.dtype) and _is_large(tensor, dtype):
        return empty_like(tensor, dtype).copy_(tensor)
    return tensor.to(dtype, copy=copy)
