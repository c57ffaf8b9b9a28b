"""Operators that create, view, copy, join and pad tensors."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from goldens.export.errors import UnsupportedUse
from goldens.export.expr import FLOATS, Expr, clamp, const, where
from goldens.export.operators.step import Step, rule
from goldens.export.program import View


@rule("full full_like")
def _full(step: Step, _shape: Any, value: float, **_options: Any) -> View:
    return step.result(lambda _: const(value, step.dtype))


@rule("scalar_tensor")
def _scalar_tensor(step: Step, value: float, **_options: Any) -> View:
    return _full(step, (), value)


@rule("empty.memory_format empty_strided empty_permuted")
def _empty(step: Step, *_layout: Any, **_options: Any) -> View:
    return _full(step, (), 0)


@rule("arange.start_step")
def _arange(step: Step, start: float, _end: float, stride: float = 1, **_options: Any) -> View:
    if step.dtype in FLOATS and (start % 1 or stride % 1):
        # Count from the element nearest zero, to avoid cancellation. torch avoids it by using double precision.
        origin = min(max(round(-start / stride), 0), step.shape[0])
        return step.result(lambda index: (index[0] - origin).to(step.dtype) * stride + (start + origin * stride))
    return step.result(lambda index: index[0].to(step.dtype) * stride + start)


@rule("clone alias detach lift_fresh_copy")
def _same(_step: Step, x: View, **_options: Any) -> View:
    # The graph is functional: nothing writes to a tensor, so a copy may share its buffer.
    return x


@rule("_to_copy")
def _cast(step: Step, x: View, **_options: Any) -> View:
    return x if x.dtype == step.dtype else step.result(x.__getitem__)


@rule("copy")
def _copy(step: Step, _destination: View, source: View, _non_blocking: bool = False) -> View:
    return step.result(source.broadcast)


@rule("view _unsafe_view")
def _view(step: Step, x: View, _shape: Sequence[int]) -> View:
    return step.reshape(x, step.shape)


@rule("permute expand slice.Tensor select.int unsqueeze squeeze.dim squeeze.dims diagonal unfold split_with_sizes")
def _strided(step: Step, x: View, *args: Any, **options: Any) -> View | list[View]:
    result = step.node.target(x.meta(), *args, **options)
    return x.laid_out_as(result) if isinstance(result, torch.Tensor) else [x.laid_out_as(part) for part in result]


@rule("as_strided")
def _as_strided(step: Step, x: View, shape: Sequence[int], strides: Sequence[int], offset: int | None = None) -> View:
    # The strides refer to torch's storage, so the operand is first laid out as torch has it.
    original = step.node.args[0].meta["val"]
    last = (offset or 0) + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    dense = original.permute(sorted(range(original.dim()), key=original.stride, reverse=True)).is_contiguous()
    if not dense or original.storage_offset() or last >= original.numel():
        raise UnsupportedUse("reaching outside its operand")
    storage = step.fill(replace(View.dense(x.shape, x.dtype), strides=original.stride()), x.__getitem__)
    return View(storage.buffer, tuple(shape), tuple(strides), offset or 0)


@rule("flip")
def _flip(step: Step, x: View, dims: Sequence[int]) -> View:
    flipped = {dim % max(len(x.shape), 1) for dim in dims}
    return step.result(lambda index: x[[x.shape[d] - 1 - i if d in flipped else i for d, i in enumerate(index)]])


@rule("repeat")
def _repeat(step: Step, x: View, repeats: Sequence[int]) -> View:
    added = len(repeats) - len(x.shape)
    return step.result(lambda index: x[[i % size for i, size in zip(index[added:], x.shape, strict=True)]])


@rule("cat")
def _cat(step: Step, parts: Sequence[View], dim: int = 0) -> View:
    # A kernel for each part: WebGPU allows a kernel only eight buffers.
    joined, start = View.dense(step.shape, step.dtype), 0
    for part in parts:
        if 0 not in part.shape:
            step.fill(joined.laid_out_as(joined.meta().narrow(dim, start, part.shape[dim])), part.__getitem__)
            start += part.shape[dim]
    return joined


@rule("slice_scatter")
def _overwrite(step: Step, x: View, source: View, *args: Any, **options: Any) -> View:
    result = step.copy(x)
    step.fill(result.viewed(lambda meta: torch.ops.aten.slice(meta, *args, **options)), source.broadcast)
    return result


def _unpadded(index: list[Expr], padding: Sequence[int]) -> list[Expr]:
    """`index` relative to the original. `padding` holds a pair for each dimension, the last one's first."""
    before = [*padding[::2], *[0] * len(index)][: len(index)]
    return [each - amount for each, amount in zip(index, reversed(before), strict=True)]


def read_padded(x: View, index: Sequence[Expr], fill: float) -> Expr:
    """x[index], or `fill` where the index lies outside. Nothing is read outside the buffer."""
    inside, safe = const(True, "bool"), []
    for position, size in zip(index, x.shape, strict=True):
        if position.op != "axis" or position.detail > size:
            inside &= (position >= 0) & (position < size)
            position = clamp(position, 0, size - 1)
        safe.append(position)
    return where(inside, x[safe], fill)


@rule("constant_pad_nd")
def _constant_pad(step: Step, x: View, padding: Sequence[int], value: float = 0) -> View:
    return step.result(lambda index: read_padded(x, _unpadded(index, padding), value))
