"""What is kept of one tensor, and the distance between two such summaries."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from goldens.base.devices import computes_in_place
from goldens.numerics.sketch import BLOCK, PLACE_BUCKETS, blocks, codes, scrambled, sketch, small_sketch
from goldens.numerics.stacked import Totals, totals_of
from goldens.numerics.transfer import to_host

K = TypeVar("K")
Shape = tuple[int, ...]

WHOLE = 0
"""In place of a number of buckets: the values themselves are kept."""
_CHEAP_TO_READ = 4096
"""A tensor of no more elements is read from a GPU and sketched on the CPU, which costs the GPU no launch."""
_SMALL = 4096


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


class Request(NamedTuple):
    """A tensor, and how to summarise it."""

    tensor: Tensor | None
    buckets: int
    """The size of its sketch, or WHOLE."""
    masks: bool = False
    """Whether the dtype's lowest value counts as minus infinity. A mask's value differs from lane to lane."""
    norm: bool = False
    """Whether to measure `Summary.norm`."""


def summarise(tensor: Tensor | None, buckets: int, *, masks: bool = False, norm: bool = False) -> Summary:
    """Summarise one tensor. `Request` describes the arguments. For many tensors, `summarise_all` suits a GPU better."""
    return summarise_all({0: Request(tensor, buckets, masks, norm)})[0]


def summarise_all(requests: Mapping[K, Request]) -> dict[K, Summary]:
    """Summarise many tensors, in the requests' order, with one read from their GPU.

    A second read is needed if a large tensor holds a mask or a non-finite value.
    """
    heads: dict[K, Summary] = {}
    found: dict[K, Summary] = {}
    on_gpu: dict[K, _Job] = {}
    for key, (tensor, buckets, masks, norm) in requests.items():
        if tensor is not None and tensor.is_nested:  # The gradient of a nested input, which has no one shape.
            tensor = torch.cat([part.reshape(-1) for part in tensor.detach().unbind()])
        heads[key] = Summary(None) if tensor is None else Summary(tuple(tensor.shape), dtype_name(tensor.dtype))
        if tensor is not None and not tensor.is_meta:
            real = _real(tensor)
            job = _Job(real, heads[key], buckets, _mask_level(real.dtype) if masks else -math.inf, norm)
            if computes_in_place(real):
                on_gpu[key] = job
            else:
                found[key] = _on_cpu(job._replace(real=real.cpu()))
    for non_finite in (False, True):
        if waiting := {key: job for key, job in on_gpu.items() if key not in found}:
            try:
                found |= _on_gpu(waiting, non_finite)
            except torch.OutOfMemoryError:
                found |= {key: _on_cpu(job._replace(real=job.real.cpu())) for key, job in waiting.items()}
    return heads | found


class _Job(NamedTuple):
    real: Tensor
    head: Summary
    """The shape and the dtype."""
    buckets: int
    mask_level: float
    norm: bool

    def summary(self, values: np.ndarray, norm: float, non_finite: NonFinite = ALL_FINITE) -> Summary:
        return Summary(self.head.shape, self.head.dtype, values, self.buckets, norm if self.norm else 0.0, non_finite)


@cache
def _mask_level(dtype: torch.dtype) -> float:
    """The value at or below which an element is taken for a mask's."""
    if not dtype.is_floating_point or dtype.itemsize == 1:
        return -math.inf
    level = 0.99 * max(torch.finfo(dtype).min, torch.finfo(torch.float32).min)
    return torch.tensor(level, dtype=dtype, device="cpu").item()


def _on_cpu(job: _Job) -> Summary:
    real, buckets = job.real, job.buckets
    if not real.is_floating_point():
        if buckets:
            values = sketch(real, buckets, scrambled).numpy()
        else:
            values = (real.to(torch.uint8) if real.dtype is torch.bool else real).contiguous().numpy().copy()
        nonzero = sum(int(block.to(torch.int64).count_nonzero()) for block in blocks(real)) if job.norm else 0
        return job.summary(values, float(nonzero))
    if real.numel() <= _SMALL and (summary := _of_small(job)):
        return summary
    if job.mask_level > -math.inf and real.numel() and not real.amin() > job.mask_level:
        real = real.masked_fill(real <= job.mask_level, -math.inf)
    if buckets:
        values = sketch(real, buckets).numpy()
    else:
        kept = torch.float64 if real.dtype is torch.float64 else torch.float32
        values = real.to(kept, copy=True, memory_format=torch.contiguous_format).numpy()
    non_finite = ALL_FINITE if np.isfinite(values).all() else _non_finite(real)
    if buckets and any(non_finite):
        values = sketch(real, buckets, _finite).numpy()
    return job.summary(values, _norm(real, any(non_finite)) if job.norm else 0.0, non_finite)


def _of_small(job: _Job) -> Summary | None:
    """The summary of a small floating tensor, unless it holds a mask or a non-finite value.

    A model may have thousands of these, and a NumPy call costs a fraction of a torch call.
    """
    real = job.real
    if type(real) is not Tensor or not real.numel():
        return None
    kept = np.array((real if real.element_size() > 2 else real.float()).numpy(), order="C")
    wide = kept.reshape(-1).astype(np.float64, copy=False)
    squares = float(np.einsum("i,i", wide, wide))
    # A sum of squares that is below the mask's square rules out masks, infinities and NaNs at once.
    if not squares < job.mask_level**2:
        return None
    return job.summary(small_sketch(wide, job.buckets) if job.buckets else kept, math.sqrt(squares))


def _on_gpu(jobs: Mapping[K, _Job], non_finite: bool) -> dict[K, Summary]:
    """One read's worth of summaries. Without `non_finite`, large tensors that turn out to need it are left out."""
    small = [key for key, job in jobs.items() if not job.buckets or job.real.numel() <= _CHEAP_TO_READ]
    groups: dict[object, list[K]] = defaultdict(list)
    for key, job in jobs.items():
        if job.buckets and job.real.numel() > _CHEAP_TO_READ:
            groups[job.real.device, job.real.is_floating_point(), job.buckets, job.mask_level > -math.inf].append(key)
    wanted = [jobs[key].real for key in small]
    for group in groups.values():
        tensors, _, buckets, levels, norms = zip(*(jobs[key] for key in group), strict=True)
        wanted += totals_of(tensors, buckets[0], levels, norm=any(norms), non_finite=non_finite)
    read = iter(to_host(wanted))
    found = {key: _on_cpu(jobs[key]._replace(real=next(read))) for key in small}
    for group in groups.values():
        columns = [next(read) for _ in Totals._fields]
        for key, *row in zip(group, *columns, strict=True):
            job, totals = jobs[key], Totals(*row)
            values, squares = totals.sketch.numpy(), float(totals.squares)
            if non_finite:
                found[key] = job.summary(values, math.sqrt(squares), _counted(totals.counts, totals.places))
            elif np.isfinite(values).all() and not totals.masked:
                found[key] = job.summary(values, math.sqrt(squares) if job.real.is_floating_point() else squares)
    return found


def added(first: Summary | None, second: Summary) -> Summary:
    """The summary of a sum of floating tensors, since sketches are linear. The norm is not kept up."""
    if first is None or first.values is None:
        return second
    if second.values is None:
        return first
    return replace(first, values=first.values + second.values, non_finite=max(first.non_finite, second.non_finite))


def identical(first: Summary, second: Summary) -> bool:
    """Whether two summaries hold values, and the same ones bit for bit."""
    if first.values is None or second.values is None:
        return False
    same_form = (first.shape, first.dtype, first.non_finite) == (second.shape, second.dtype, second.non_finite)
    return same_form and first.values.tobytes() == second.values.tobytes()


def gap(truth: Summary, other: Summary) -> Gap:
    """Unbounded unless the two agree in size, kind of number and non-finite values."""
    if truth.values is None or other.values is None:
        return Gap(0.0, 0.0) if truth.values is other.values and truth.shape == other.shape else UNBOUNDED
    expected, found = truth.values.reshape(-1), other.values.reshape(-1)
    if _layout(truth, expected) != _layout(other, found):
        return UNBOUNDED
    if not truth.inexact and not truth.buckets:
        return Gap(float(np.count_nonzero(expected != found)), 0.0)
    squares = product = length = 0.0
    with np.errstate(all="ignore"):
        for start in range(0, expected.size, BLOCK):
            first = expected[start : start + BLOCK].astype(np.float64, copy=False)
            second = found[start : start + BLOCK].astype(np.float64, copy=False)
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


def _layout(summary: Summary, values: np.ndarray) -> object:
    return summary.size, values.size, summary.buckets, summary.inexact, summary.non_finite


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


def _norm(real: Tensor, clean: bool) -> float:
    wide = (_finite(block) if clean else block.to(torch.float64) for block in blocks(real))
    return math.sqrt(sum(float(block.dot(block)) for block in wide))


def _non_finite(real: Tensor) -> NonFinite:
    counts = torch.stack([codes(block).bincount(minlength=4) for block in blocks(real)]).sum(0)
    return _counted(counts[1:], sketch(real, PLACE_BUCKETS, codes))


def _counted(counts: Tensor, places: Tensor) -> NonFinite:
    checksum = 0
    for bucket in places.tolist():
        checksum = (checksum * 1_000_003 + int(bucket)) % (2**31 - 1)
    nan, positive, negative = map(int, counts.tolist())
    return NonFinite(nan, positive, negative, checksum)
