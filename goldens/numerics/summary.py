"""What is kept of one tensor, and the distance between two such summaries."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from goldens.numerics.sketch import BLOCK, blocks, sketch

WHOLE = 0
"""In place of a number of buckets: the values themselves are kept."""


class NonFinite(NamedTuple):
    nan: int = 0
    positive: int = 0
    negative: int = 0
    places: int = 0
    """A checksum of where they are."""


ALL_FINITE = NonFinite()


@dataclass(frozen=True, eq=False)
class Summary:
    shape: tuple[int, ...] | None
    """None for a value that is None."""
    dtype: str = ""
    values: np.ndarray | None = None
    """The tensor or its sketch. None where only the shape is recorded."""
    buckets: int = WHOLE
    norm: float = 0.0
    """The L2 norm of the finite values; for integers, how many are not zero."""
    non_finite: NonFinite = ALL_FINITE

    @property
    def size(self) -> int:
        return 0 if self.shape is None else math.prod(self.shape)

    @property
    def inexact(self) -> bool:
        return self.dtype.startswith(("float", "bfloat", "complex"))


class Gap(NamedTuple):
    """How far a tensor is from the truth, or how far it may be."""

    distance: float
    """The L2 distance; for integers, how many differ."""
    along: float
    """The part of it that lies along the truth: a wrong scale."""


UNBOUNDED = Gap(math.inf, math.inf)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def summarise(tensor: Tensor | None, buckets: int, *, masks: bool = False, norm: bool = False) -> Summary:
    """With `masks`, the dtype's lowest value counts as minus infinity, since it differs from lane to lane."""
    if tensor is None:
        return Summary(None)
    if tensor.is_nested:  # The gradient of a nested input, which has no one shape.
        tensor = torch.cat([part.reshape(-1) for part in tensor.detach().unbind()])
    shape, dtype = tuple(tensor.shape), dtype_name(tensor.dtype)
    if tensor.is_meta:
        return Summary(shape, dtype)
    real = _real(tensor)
    if not real.is_floating_point():
        if buckets:
            values = sketch(real, buckets, _scrambled).cpu().numpy()
        else:
            values = (real.to(torch.uint8) if real.dtype is torch.bool else real).cpu().contiguous().numpy().copy()
        nonzero = sum(int(block.to(torch.int64).count_nonzero()) for block in blocks(real)) if norm else 0
        return Summary(shape, dtype, values, buckets, float(nonzero))
    if masks and real.element_size() > 1 and real.numel():
        lowest = 0.99 * max(torch.finfo(real.dtype).min, torch.finfo(torch.float32).min)
        real = real if real.amin() > lowest else real.masked_fill(real <= lowest, -math.inf)
    if buckets:
        values = sketch(real, buckets).cpu().numpy()
    else:
        kept = torch.float64 if real.dtype is torch.float64 else torch.float32
        values = real.to("cpu", kept, copy=True, memory_format=torch.contiguous_format).numpy()
    non_finite = ALL_FINITE if np.isfinite(values).all() else _non_finite(real)
    if buckets and any(non_finite):
        values = sketch(real, buckets, _finite).cpu().numpy()
    length = _norm(real, any(non_finite)) if norm else 0.0
    return Summary(shape, dtype, values, buckets, length, non_finite)


def added(first: Summary | None, second: Summary) -> Summary:
    """The summary of a sum of floating tensors, since sketches are linear. The norm is not kept up."""
    if first is None or first.values is None:
        return second
    if second.values is None:
        return first
    return replace(first, values=first.values + second.values, non_finite=max(first.non_finite, second.non_finite))


def gap(truth: Summary, other: Summary) -> Gap:
    """Unbounded unless the two agree in size, kind of number and non-finite values."""
    if truth.values is None or other.values is None:
        return Gap(0.0, 0.0) if truth.values is other.values and truth.shape == other.shape else UNBOUNDED
    expected, found = truth.values.reshape(-1), other.values.reshape(-1)
    facts = [
        (s.size, s.values.size, s.buckets, s.inexact, s.non_finite) for s in (truth, other) if s.values is not None
    ]
    if facts[0] != facts[1]:
        return UNBOUNDED
    if not truth.inexact and not truth.buckets:
        return Gap(float(np.count_nonzero(expected != found)), 0.0)
    squares = product = length = 0.0
    with np.errstate(all="ignore"):
        for start in range(0, expected.size, BLOCK):
            first, second = (v[start : start + BLOCK].astype(np.float64, copy=False) for v in (expected, found))
            if any(truth.non_finite):
                first, second = (np.nan_to_num(v, posinf=0.0, neginf=0.0) for v in (first, second))
            error = second - first
            # einsum, since BLAS would wake a thread pool that competes with torch's.
            squares += float(np.einsum("i,i", error, error))
            product += float(np.einsum("i,i", error, first))
            length += float(np.einsum("i,i", first, first))
    if not math.isfinite(squares):
        return UNBOUNDED
    if not truth.inexact:
        # Two scrambled integers lie 2/3 apart on average, in squared distance.
        return Gap(float(max(1, round(1.5 * squares))) if squares else 0.0, 0.0)
    return Gap(math.sqrt(squares), abs(product) / math.sqrt(length) if 0 < length < math.inf else 0.0)


def _real(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    if tensor.is_quantized:
        return tensor.int_repr()
    if tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _finite(block: Tensor) -> Tensor:
    return block.to(torch.float64).nan_to_num(0.0, 0.0, 0.0)


def _scrambled(block: Tensor) -> Tensor:
    """Integers as unrelated multiples of 2**-23 in [-1, 1): sums stay exact, and each change weighs about the same."""
    mixed = block.to(torch.int64) * 0x2545F4914F6CDD1D
    mixed = (mixed ^ (mixed >> 32)) * 0x2545F4914F6CDD1D
    return (mixed >> 40).to(torch.float64) * 2.0**-23


def _norm(real: Tensor, clean: bool) -> float:
    squares = sum((_finite(block) if clean else block.to(torch.float64)).square().sum() for block in blocks(real))
    return math.sqrt(float(squares))


def _non_finite(real: Tensor) -> NonFinite:
    def codes(block: Tensor) -> Tensor:
        block = block.to(torch.float64)
        return block.isnan() + 2 * block.isposinf() + 3 * block.isneginf()

    counts = torch.stack([codes(block).bincount(minlength=4) for block in blocks(real)]).sum(0).tolist()
    places = 0
    for bucket in sketch(real, 256, codes).tolist():
        places = (places * 1_000_003 + int(bucket)) % (2**31 - 1)
    return NonFinite(counts[1], counts[2], counts[3], places)
