"""Where a large weight's values come from. A source makes any part of them, as often as it is asked to."""

from collections.abc import Callable, Collection

import torch
from torch import Tensor

from goldens.numerics.draws import DEVICE_BLOCK
from goldens.run.subject.weights import seed_part

WeightSource = Callable[[Tensor, int], object]
"""Fills a flat tensor with the weight's values from a position on, in logical element order."""

_CPU_BLOCK = 2**18
"""In fp64 it stays in a CPU's cache, and the allocator reuses its memory."""


def block_size(device: torch.device) -> int:
    return _CPU_BLOCK if device.type == "cpu" else DEVICE_BLOCK


def stored(values: Tensor) -> WeightSource:
    """The values of a contiguous tensor, which is never written to."""
    flat = values.view(-1)
    return lambda part, start: part.copy_(flat[start : start + len(part)])


def seeded(name: str, shape: torch.Size, seed: int, zero_rows: Collection[int]) -> WeightSource:
    """The float32 values that seeding gives a weight, with zeros in its padding rows."""
    width = shape[1:].numel()

    def fill(part: Tensor, start: int) -> None:
        seed_part(part, start, shape, name, seed)
        for row in zero_rows:
            part[max(row * width - start, 0) : max((row + 1) * width - start, 0)] = 0

    return fill


def by_way_of(
    dtype: torch.dtype, source: WeightSource, change: Callable[[Tensor, int], Tensor] | None = None
) -> WeightSource:
    """A source's values as they are in `dtype`. `change` is then given each block, with its position."""

    def fill(part: Tensor, start: int) -> None:
        size = block_size(part.device)
        for offset in range(0, len(part), size):
            target = part[offset : offset + size]
            block = target if target.dtype is dtype else torch.empty_like(target, dtype=dtype)
            source(block, start + offset)
            block = change(block, start + offset) if change else block
            if block is not target:
                target.copy_(block)

    return fill
