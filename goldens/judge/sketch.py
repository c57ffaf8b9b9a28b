"""CountSketch: a linear summary whose distances estimate those between tensors. It is part of the file format."""

from collections.abc import Callable, Iterator
from functools import cache

import numpy as np
import torch
from torch import Tensor

from goldens import stream

BLOCK = 65_536
_SIGNS, _BUCKETS, _OFFSETS = (stream.key_of("sketch", part) for part in ("signs", "buckets", "offsets"))


@cache
def _signs(device: torch.device) -> Tensor:
    return torch.from_numpy((stream.words(_SIGNS, 0, 2 * BLOCK) >> np.uint64(63)) * 2.0 - 1).to(device)


@cache
def _bucket_of(buckets: int, device: torch.device) -> Tensor:
    return torch.from_numpy(stream.integers(_BUCKETS, 0, 2 * BLOCK, 0, buckets)).to(device)


def blocks(tensor: Tensor) -> Iterator[Tensor]:
    """Runs of BLOCK elements in logical order. A strided tensor is copied a few rows at a time, never whole."""
    if tensor.is_contiguous() or tensor.numel() <= BLOCK:
        yield from tensor.reshape(-1).split(BLOCK)
        return
    rest = tensor.new_empty(0)
    for piece in _pieces(tensor):
        *full, rest = torch.cat([rest, piece]).split(BLOCK)
        yield from full
    yield rest


def _pieces(tensor: Tensor) -> Iterator[Tensor]:
    row = tensor.numel() // len(tensor)
    for part in tensor.split(max(1, 4 * BLOCK // row)):
        if row > 4 * BLOCK:
            yield from _pieces(part[0])
        else:
            yield part.reshape(-1)


def sketch(tensor: Tensor, buckets: int, convert: Callable[[Tensor], Tensor] | None = None) -> Tensor:
    """Each block is multiplied by its own window of signs and added to an accumulator at its own offset.

    Signs or buckets that repeated from row to row would hide swapped rows; float32 sums would hide small changes.
    """
    device, count = tensor.device, tensor.numel()
    signs, bucket_of = _signs(device), _bucket_of(buckets, device)
    if count <= BLOCK:
        flat = tensor.reshape(-1)
        total = (convert(flat) if convert else flat).to(torch.float64) * signs[:count]
    else:
        total = torch.zeros(2 * BLOCK, dtype=torch.float64, device=device)
        wide = torch.empty(BLOCK, dtype=torch.float64, device=device)
        starts = stream.integers(_OFFSETS, 0, 2 * -(-count // BLOCK), 0, BLOCK).reshape(-1, 2).tolist()
        for block, (window, offset) in zip(blocks(tensor), starts, strict=True):
            size = block.shape[0]
            values = (wide if size == BLOCK else wide[:size]).copy_(convert(block) if convert else block)
            total[offset : offset + size].addcmul_(values, signs[window : window + size])
    return total.new_zeros(buckets).scatter_add_(0, bucket_of[: total.shape[0]], total)
