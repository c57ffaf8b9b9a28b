"""Convolution, pooling and resampling: operators over windows of the trailing dimensions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from goldens.export.expr import FLOATS, INDEX, Expr, binary, clamp, const, reduce, where
from goldens.export.operators.layout import read_padded
from goldens.export.operators.reductions import position_if_best
from goldens.export.operators.step import Step, rule
from goldens.export.program import View

Sizes = Sequence[int]


@dataclass(frozen=True)
class _Window:
    """The geometry along one dimension."""

    size: int
    stride: int
    padding: int
    dilation: int

    def source(self, output: Expr, tap: Expr) -> Expr:
        return output * self.stride + tap * self.dilation - self.padding

    def transposed_source(self, output: Expr, tap: Expr) -> Expr:
        """The input that reaches `output` through `tap`, or -1 if the stride steps over it."""
        spread = output + self.padding - tap * self.dilation
        return where((spread % self.stride).equals(0), spread / self.stride, -1)


def _windows(rank: int, size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes = (1,)) -> list[_Window]:
    # One number stands for every dimension, and pooling without a stride steps by its size.
    columns = [list(each) * (rank // len(each)) for each in (size, stride or size, padding, dilation)]
    return [_Window(*row) for row in zip(*columns, strict=True)]


def _sources(windows: list[_Window], index: list[Expr], taps: list[Expr]) -> list[Expr]:
    rank = len(windows)
    return index[:-rank] + [w.source(i, tap) for w, i, tap in zip(windows, index[-rank:], taps, strict=True)]


def _rank(step: Step) -> int:
    return 3 if "3d" in str(step.node.target) else 2


@rule("convolution")
def _convolution(
    step: Step,
    x: View,
    weight: View,
    bias: View | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    _output_padding: Sizes,
    groups: int,
) -> View:
    """Gather each output's window into a column, so that the matmul kernel does the arithmetic."""
    (batch, channels), taps, area = x.shape[:2], weight.shape[2:], step.shape[2:]
    rank, depth = len(taps), channels // groups * math.prod(taps)
    windows = _windows(rank, taps, stride, padding, dilation)
    source = _Window.transposed_source if transposed else _Window.source

    def patch(index: list[Expr]) -> Expr:
        return read_padded(x, [*index[:2], *map(source, windows, index[-rank:], index[2:-rank])], 0)

    patches = step.compute((batch, channels, *taps, *area), x.dtype, patch)
    if transposed:
        weight = weight.viewed(lambda meta: meta.unflatten(0, (groups, -1)).transpose(1, 2))
    filters = step.reshape(weight, (groups, -1, depth)).viewed(lambda meta: meta.expand(batch, -1, -1, -1))
    product = step.matmul(filters, step.reshape(patches, (batch, groups, depth, math.prod(area))))
    result = step.reshape(product, step.shape)
    return step.result(lambda index: result[index] + bias[index[1:2]]) if bias else result


@rule("max_pool2d_with_indices max_pool3d_with_indices")
def _max_pool(
    step: Step,
    x: View,
    size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    _ceil: bool = False,
) -> list[View]:
    windows = _windows(_rank(step), size, stride, padding, dilation)
    taps = [window.size for window in windows]
    lowest = -math.inf if x.dtype in FLOATS else np.iinfo(x.dtype).min
    best = step.result(lambda i: reduce("max", taps, lambda tap: read_padded(x, _sources(windows, i, tap), lowest)))
    plane = View.dense(x.shape[-len(windows) :], x.dtype)

    def position(index: list[Expr], tap: list[Expr]) -> Expr:
        source = _sources(windows, index, tap)
        inside = const(True, "bool")
        for each, extent in zip(source, x.shape, strict=True):
            inside &= (each >= 0) & (each < extent)
        flat = where(inside, plane.position(source[-len(windows) :]), 2**31 - 1)
        return position_if_best(read_padded(x, source, lowest), best[index], flat)

    return [best, step.compute(step.shape, "int64", lambda i: reduce("min", taps, lambda tap: position(i, tap)))]


@rule("avg_pool2d avg_pool3d")
def _average_pool(
    step: Step,
    x: View,
    size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    _ceil: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
) -> View:
    rank = _rank(step)
    windows = _windows(rank, size, stride, padding)

    def element(index: list[Expr]) -> Expr:
        count = const(1, INDEX)
        for window, output, extent in zip(windows, index[-rank:], x.shape[-rank:], strict=True):
            start, margin = output * window.stride - window.padding, window.padding if count_padding else 0
            count *= binary("min", start + window.size, extent + margin) - binary("max", start, -margin)
        total = reduce("add", [w.size for w in windows], lambda tap: read_padded(x, _sources(windows, index, tap), 0))
        return total / (divisor or count.to(x.dtype))

    return step.result(element)


@rule("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def _adaptive_average_pool(step: Step, x: View, area: Sizes) -> View:
    rank = _rank(step)
    sizes = list(zip(x.shape[-rank:], step.shape[-rank:], strict=True))

    def element(index: list[Expr]) -> Expr:
        starts = [i * old / new for i, (old, new) in zip(index[-rank:], sizes, strict=True)]
        ends = [((i + 1) * old + (new - 1)) / new for i, (old, new) in zip(index[-rank:], sizes, strict=True)]

        def term(taps: list[Expr]) -> Expr:
            source = [where(s + tap < e, s + tap, -1) for s, e, tap in zip(starts, ends, taps, strict=True)]
            return read_padded(x, index[:-rank] + source, 0)

        count = const(1, INDEX)
        for start, end in zip(starts, ends, strict=True):
            count *= end - start
        return reduce("add", [min(old // new + 2, old) for old, new in sizes], term) / count.to(x.dtype)

    return step.result(element)


@rule("upsample_nearest2d.vec")
def _nearest(step: Step, x: View, _area: Sizes | None, factors: Sequence[float] | None) -> View:
    def source(index: list[Expr], dim: int) -> Expr:
        old, new = x.shape[dim], step.shape[dim]
        if new in (old, 2 * old):  # Torch ignores the factor at these sizes.
            return index[dim] / (new // old)
        scale = 1 / factors[dim - 2] if factors else old / new
        return clamp((index[dim].to("float32") * scale).to("int32").to(INDEX), 0, old - 1)

    return step.result(lambda index: x[[*index[:2], source(index, 2), source(index, 3)]])


@rule("upsample_bilinear2d.vec")
def _bilinear(step: Step, x: View, _area: Sizes | None, align_corners: bool, factors: Sequence[float] | None) -> View:
    def neighbours(index: list[Expr], dim: int) -> list[tuple[Expr, Expr]]:
        old, new, output = x.shape[dim], step.shape[dim], index[dim].to(x.dtype)
        if align_corners or old == new:
            exact = output * ((old - 1) / max(new - 1, 1))
        else:
            exact = binary("max", (output + 0.5) * (1 / factors[dim - 2] if factors else old / new) - 0.5, 0)
        before = clamp(exact.to("int32").to(INDEX), 0, old - 1)
        share = exact - before.to(x.dtype)
        return [(before, 1 - share), (binary("min", before + 1, old - 1), share)]

    def element(index: list[Expr]) -> Expr:
        rows, columns = neighbours(index, 2), neighbours(index, 3)
        terms = [x[[*index[:2], row, column]] * (a * b) for row, a in rows for column, b in columns]
        return sum(terms[1:], terms[0])

    return step.result(element)
