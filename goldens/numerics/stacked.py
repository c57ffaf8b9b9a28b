"""Sketches many tensors on a GPU with a few large kernels, and without reading anything back.

Each block of each tensor becomes one row of a matrix, so that one call signs and scatters hundreds of blocks.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from goldens.numerics.sketch import BLOCK, PLACE_BUCKETS, block_starts, bucket_table, codes, scrambled, sign_table

# A stack takes about 36 bytes an element while it is sketched. It holds a share of all the rows, so that the number
# of launches stays level as models grow, and its memory stays a small part of theirs.
_STACKS, _FEWEST_ROWS, _MOST_ROWS = 24, 32, 1024


class Totals(NamedTuple):
    """What is summed over each tensor. Every field has one row for each tensor."""

    sketch: Tensor
    squares: Tensor
    """The sum of squares; for integers, how many are not zero."""
    masked: Tensor
    """How many values are at or below the tensor's mask level."""
    counts: Tensor
    """How many values are NaN, plus infinity and minus infinity."""
    places: Tensor
    """The sketch of the codes of non-finite values."""


class _Row(NamedTuple):
    owner: int
    window: int
    offset: int
    block: int


@dataclass(frozen=True)
class _Stack:
    values: Tensor
    owners: Tensor
    windows: Tensor
    offsets: Tensor

    def sketch(self, values: Tensor, buckets: int) -> Tensor:
        """The sketch of each row of `values`, which are overwritten."""
        device, width = values.device, values.shape[1]
        columns = torch.arange(width, device=device)
        values.mul_(sign_table(device)[self.windows[:, None] + columns])
        slots, depth = _slot_table(buckets, device)
        laid_out = values.new_zeros(len(values), buckets * depth)
        return laid_out.scatter_(1, slots[self.offsets[:, None] + columns], values).view(-1, buckets, depth).sum(2)


@cache
def _slot_table(buckets: int, device: torch.device) -> tuple[Tensor, int]:
    """For each entry of the bucket table, a slot that no other within one block has, and how many a bucket has.

    With these, a bucket is an ordinary sum. Atomic additions would give other last bits in every call.
    """
    bucket_of = bucket_table(buckets, torch.device("cpu")).numpy()
    order = np.argsort(bucket_of, kind="stable")
    apart = bucket_of[order] * 4 * BLOCK + order
    depth = int((np.searchsorted(apart, apart + BLOCK) - np.arange(len(apart))).max())
    slots = np.empty_like(bucket_of)
    slots[order] = bucket_of[order] * depth + np.arange(len(order)) % depth
    return torch.from_numpy(slots).to(device), depth


def totals_of(
    tensors: Sequence[Tensor], buckets: int, mask_levels: Sequence[float], *, norm: bool, non_finite: bool
) -> Totals:
    """The totals of tensors on one device, all floating or all integer, none of them empty.

    With `non_finite`, masked values count as minus infinity, and non-finite ones are counted and then taken as zero.
    Without it they spoil the sketch, and `counts` and `places` are empty.
    """
    device, floating = tensors[0].device, tensors[0].is_floating_point()
    widths = (buckets, 1, 1, 3 * non_finite, PLACE_BUCKETS * non_finite)
    totals = Totals(*(torch.zeros(len(tensors), width, dtype=torch.float64, device=device) for width in widths))
    has_masks = floating and max(mask_levels) > -math.inf
    levels = torch.tensor(mask_levels, dtype=torch.float64, device=device) if has_masks else None
    for stack in _stacks(tensors, torch.float64 if floating else torch.int64):
        values, sums = stack.values, []
        if levels is not None:
            masked = values <= levels[stack.owners, None]
            sums.append((totals.masked, masked.sum(1, dtype=torch.float64)))
            if non_finite:
                values.masked_fill_(masked, -math.inf)
        if non_finite:
            kinds = codes(values)
            counts = [(kinds == code).sum(1, dtype=torch.float64) for code in (1, 2, 3)]
            sums.append((totals.counts, torch.stack(counts, 1)))
            sums.append((totals.places, stack.sketch(kinds.to(torch.float64), PLACE_BUCKETS)))
            values.nan_to_num_(0.0, 0.0, 0.0)
        if norm:
            sums.append((totals.squares, (values.square() if floating else values != 0).sum(1, dtype=torch.float64)))
        sums.append((totals.sketch, stack.sketch(values if floating else scrambled(values), buckets)))
        for total, by_row in sums:
            # index_put_ sorts and then sums, where index_add_ would use atomic additions.
            total.index_put_((stack.owners,), by_row.view(len(values), -1), accumulate=True)
    return totals


def _stacks(tensors: Sequence[Tensor], dtype: torch.dtype) -> Iterator[_Stack]:
    """The tensors' blocks as rows. Short rows end in zeros, which add nothing to any total."""
    device = tensors[0].device
    rows = [
        _Row(owner, window, offset, block)
        for owner, tensor in enumerate(tensors)
        for block, (window, offset) in enumerate(block_starts(tensor.numel()))
    ]
    table = torch.tensor(list(zip(*rows, strict=True)), dtype=torch.int64, device=device)
    height = min(max(len(rows) // _STACKS, _FEWEST_ROWS), _MOST_ROWS)
    flat = tensors[0]
    for first in range(0, len(rows), height):
        part = rows[first : first + height]
        width = min(BLOCK, max(tensors[row.owner].numel() for row in part))
        values, filled = torch.zeros(len(part) * width, dtype=dtype, device=device), 0
        for owner, group in groupby(part, lambda row: row.owner):
            blocks = [row.block for row in group]
            if blocks[0] == 0:  # A strided tensor is copied once, however many stacks it spans.
                flat = tensors[owner].reshape(-1)
            piece = flat[blocks[0] * BLOCK : (blocks[-1] + 1) * BLOCK]
            values[filled : filled + len(piece)].copy_(piece)
            filled += len(blocks) * width
        yield _Stack(values.view(-1, width), *table[:3, first : first + height])
