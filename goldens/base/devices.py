"""What differs from one kind of device to the next."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from goldens.base.torch_private import without_modes


@cache
def has_fp64(device: str | torch.device) -> bool:
    """Whether a device can hold fp64 tensors. Apple's MPS cannot, nor can some of Intel's GPUs."""
    if torch.device(device).type in ("cpu", "meta"):
        return True
    try:
        with without_modes():
            torch.ones(1, dtype=torch.float64, device=device).add_(1)
    except (TypeError, RuntimeError) as error:
        if isinstance(error, torch.OutOfMemoryError) or not any(w in str(error).lower() for w in ("64", "double")):
            raise
        return False
    return True


def computes_in_place(tensor: Tensor) -> bool:
    """Whether a tensor's draws and summaries are computed on its GPU. Otherwise the CPU computes them."""
    return tensor.is_cuda and has_fp64(tensor.device)


def on_fp64_device(tensor: Tensor) -> Tensor:
    """The tensor itself if its device has fp64, and otherwise a copy on the CPU."""
    return tensor if has_fp64(tensor.device) else tensor.cpu()


def as_fp64(tensor: Tensor) -> Tensor:
    """A real tensor in fp64, on a device that has it."""
    return on_fp64_device(tensor).double()


def synchronize(device: str) -> None:
    """Wait for the kernels that an accelerator has been given, so that their errors are raised now."""
    if module := accelerator_of(device):
        module.synchronize(torch.device(device)) if module.device_count() > 1 else module.synchronize()


def accelerator_of(device: str) -> Any:
    """The module of torch that runs a device, such as `torch.mps`. The CPU needs none."""
    kind = torch.device(device).type
    return None if kind in ("cpu", "meta") else torch.get_device_module(kind)
