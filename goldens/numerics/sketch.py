"""CountSketch: a linear summary whose distances estimate those between tensors. It is part of the file format."""

from collections.abc import Callable, Iterator
from functools import cache, lru_cache

import numpy as np
import torch
from torch import Tensor

from goldens.numerics import stream
from goldens.numerics.scratch import scratch_for

BLOCK = 65_536
PLACE_BUCKETS = 256
"""The size of the sketch that the checksum of non-finite places is made from."""
_RUN = 256
_MOSTLY_ZERO = 16
"""A large tensor is sketched run by run if at most one in this many of its runs of _RUN elements is not all zeros."""
_SIGNS, _BUCKETS, _OFFSETS = (stream.key_of("sketch", part) for part in ("signs", "buckets", "offsets"))


@cache
def sign_table(device: torch.device) -> Tensor:
    return torch.from_numpy((stream.words(_SIGNS, 0, 2 * BLOCK) >> np.uint64(63)) * 2.0 - 1).to(device)


@cache
def bucket_table(buckets: int, device: torch.device) -> Tensor:
    return torch.from_numpy(stream.integers(_BUCKETS, 0, 2 * BLOCK, 0, buckets)).to(device)


@lru_cache(maxsize=64)
def block_starts(count: int) -> list[list[int]]:
    """For each block of a tensor of `count` elements, where its signs start and where in the accumulator it goes."""
    if count <= BLOCK:
        return [[0, 0]]
    return stream.integers(_OFFSETS, 0, 2 * -(-count // BLOCK), 0, BLOCK).reshape(-1, 2).tolist()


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


def scrambled(block: Tensor) -> Tensor:
    """Integers as unrelated multiples of 2**-23 in [-1, 1): sums stay exact, and each change weighs about the same."""
    mixed = block.to(torch.int64) * 0x2545F4914F6CDD1D
    mixed = (mixed ^ (mixed >> 32)) * 0x2545F4914F6CDD1D
    return (mixed >> 40).to(torch.float64) * 2.0**-23


def codes(block: Tensor) -> Tensor:
    """0 for a finite value, 1 for NaN, 2 for plus infinity and 3 for minus infinity."""
    block = block.to(torch.float64)
    return block.isnan() + 2 * block.isposinf() + 3 * block.isneginf()


def small_sketch(values: np.ndarray, buckets: int) -> np.ndarray:
    """Return the sketch of at most BLOCK fp64 values in a flat array. It equals `sketch`'s, bit for bit."""
    signs, bucket_of = _host_tables(buckets)
    return np.bincount(bucket_of[: values.size], values * signs[: values.size], buckets)


@cache
def _host_tables(buckets: int) -> tuple[np.ndarray, np.ndarray]:
    cpu = torch.device("cpu")
    return sign_table(cpu).numpy(), bucket_table(buckets, cpu).numpy()


def sketch(tensor: Tensor, buckets: int, convert: Callable[[Tensor], Tensor] | None = None) -> Tensor:
    """Return a tensor's sketch. `convert` is applied to each block first.

    Each block is multiplied by its own window of signs and added to an accumulator at its own offset.
    Signs or buckets that repeated from row to row would hide swapped rows; float32 sums would hide small changes.
    """
    tensor, device, count = tensor.detach(), tensor.device, tensor.numel()
    signs, bucket_of = sign_table(device), bucket_table(buckets, device)
    wide, total = scratch_for("block", BLOCK, device), scratch_for("sketch", 2 * BLOCK, device)
    if count <= BLOCK:
        flat = tensor.reshape(-1)
        signed = wide[:count].copy_(convert(flat) if convert else flat).mul_(signs[:count])
        return signed.new_zeros(buckets).scatter_add_(0, bucket_of[:count], signed)
    if not convert and (runs := _nonzero_runs(tensor)) is not None:
        return _sketch_of_runs(tensor.view(-1), runs, buckets)
    total.zero_()
    for block, (window, offset) in zip(blocks(tensor), block_starts(count), strict=True):
        size = block.shape
        values = (wide if size[0] == BLOCK else wide[: size[0]]).copy_(convert(block) if convert else block)
        # These are slices, at half the cost.
        total.as_strided(size, (1,), offset).addcmul_(values, signs.as_strided(size, (1,), window))
    # In two halves, since a scatter runs one row to a thread.
    return total.new_zeros(2, buckets).scatter_add_(1, bucket_of.view(2, -1), total.view(2, -1)).sum(0)


def add_spread(target: Tensor, per_bucket: Tensor, first: int = 0, whole: int | None = None) -> None:
    """Add to a contiguous tensor the direction d for which `(x * d).sum()` is `sketch(x) @ per_bucket`, for any x.

    The target may be the part, from position `first` on, of a tensor of `whole` elements.
    """
    signs, bucket_of = sign_table(target.device), bucket_table(len(per_bucket), target.device)
    by_place, flat = per_bucket.to(target.device)[bucket_of], target.view(-1)
    starts = block_starts(whole or len(flat))
    for index in range(first // BLOCK, -(-(first + len(flat)) // BLOCK)):
        skip = max(first - index * BLOCK, 0)
        block = flat[index * BLOCK + skip - first : (index + 1) * BLOCK - first]
        window, offset = (start + skip for start in starts[index])
        block.addcmul_(signs[window : window + len(block)], by_place[offset : offset + len(block)])


def _nonzero_runs(tensor: Tensor) -> Tensor | None:
    """Which whole runs hold more than zeros, if few do, as in an embedding's gradient. Every byte is read."""
    if tensor.numel() < 16 * BLOCK or type(tensor) is not Tensor or not tensor.is_cpu or not tensor.is_contiguous():
        return None
    runs = tensor.view(-1)[: tensor.numel() // _RUN * _RUN].view(-1, _RUN)
    sample = runs[:: len(runs) // 256, 0]
    if tensor.is_neg() or sample.double().count_nonzero() > len(sample) // _MOSTLY_ZERO:
        return None
    found = runs.view(torch.uint8).amax(1).nonzero()[:, 0]
    return found if len(found) <= len(runs) // _MOSTLY_ZERO else None


def _sketch_of_runs(flat: Tensor, runs: Tensor, buckets: int) -> Tensor:
    """The sketch of a tensor that is zero outside these runs and the part of a run that it may end in."""
    signs, bucket_of = (
        table.unfold(0, _RUN, 1) for table in (sign_table(flat.device), bucket_table(buckets, flat.device))
    )
    starts = torch.tensor(block_starts(len(flat)), device=flat.device)
    whole, rest = divmod(len(flat), _RUN)
    parts = [(part, flat[: whole * _RUN].view(-1, _RUN).index_select(0, part)) for part in runs.split(BLOCK // _RUN)]
    if rest:
        parts.append((runs.new_tensor([whole]), flat[None, -rest:]))
    total = signs.new_zeros(buckets)
    for part, values in parts:
        windows, offsets = (starts[part * _RUN // BLOCK] + (part * _RUN % BLOCK)[:, None]).unbind(1)
        width = values.shape[1]
        signed = signs.index_select(0, windows)[:, :width] * values.double()
        total.scatter_add_(0, bucket_of.index_select(0, offsets)[:, :width].reshape(-1), signed.reshape(-1))
    return total
