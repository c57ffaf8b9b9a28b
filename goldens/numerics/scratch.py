"""Memory for a block of a large computation, which is used again by the next block."""

import threading
from functools import lru_cache

import torch
from torch import Tensor


def scratch_for(purpose: str, size: int, device: str | torch.device = "cpu") -> Tensor:
    """This thread's fp64 memory for one purpose.

    New memory for each block would fragment the heap, and cost more in page faults than all of the arithmetic.
    """
    return _scratch(purpose, size, device, threading.get_ident())


@lru_cache(maxsize=32)
def _scratch(purpose: str, size: int, device: str | torch.device, thread: int) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(size, dtype=torch.float64, device=device)
