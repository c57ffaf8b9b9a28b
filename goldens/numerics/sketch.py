"""CountSketch: a linear summary whose distances estimate those between tensors. It is part of the file format."""

import threading
from collections.abc import Callable, Iterator
from functools import cache, lru_cache

import numpy as np
import torch
from torch import Tensor

from goldens.numerics import stream

BLOCK = 65_536
_SIGNS, _BUCKETS, _OFFSETS = (stream.key_of("sketch", part) for part in ("signs", "buckets", "offsets"))


@cache
def _signs(device: torch.device) -> Tensor:
    return torch.from_numpy((stream.words(_SIGNS, 0, 2 * BLOCK) >> np.uint64(63)) * 2.0 - 1).to(device)


@cache
def _bucket_of(buckets: int, device: torch.device) -> Tensor:
    return torch.from_numpy(stream.integers(_BUCKETS, 0, 2 * BLOCK, 0, buckets)).to(device)


@lru_cache(maxsize=64)
def _starts(block_count: int) -> list[list[int]]:
    """Where each block's signs start, and where in the accumulator it goes."""
    return stream.integers(_OFFSETS, 0, 2 * block_count, 0, BLOCK).reshape(-1, 2).tolist()


@lru_cache(maxsize=16)
def _scratch(device: torch.device, thread: int) -> tuple[Tensor, Tensor]:
    """A block and an accumulator. New ones for each tensor would fragment the heap between the small sketches."""
    with torch.inference_mode(False):
        wide, total = (torch.empty(size, dtype=torch.float64, device=device) for size in (BLOCK, 2 * BLOCK))
    return wide, total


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
    tensor, device, count = tensor.detach(), tensor.device, tensor.numel()
    signs, bucket_of = _signs(device), _bucket_of(buckets, device)
    wide, total = _scratch(device, threading.get_ident())
    if count <= BLOCK:
        flat = tensor.reshape(-1)
        signed = wide[:count].copy_(convert(flat) if convert else flat).mul_(signs[:count])
        return signed.new_zeros(buckets).scatter_add_(0, bucket_of[:count], signed)
    total.zero_()
    for block, (window, offset) in zip(blocks(tensor), _starts(-(-count // BLOCK)), strict=True):
        size = block.shape
        values = (wide if size[0] == BLOCK else wide[: size[0]]).copy_(convert(block) if convert else block)
        # These are slices, at half the cost.
        total.as_strided(size, (1,), offset).addcmul_(values, signs.as_strided(size, (1,), window))
    # In two halves, since a scatter runs one row to a thread.
    return total.new_zeros(2, buckets).scatter_add_(1, bucket_of.view(2, -1), total.view(2, -1)).sum(0)
