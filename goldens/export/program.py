"""A lowered model: buffers, and the kernels that run over them in order."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from goldens.export.expr import INDEX, Expr, axis, const, reduce
from goldens.numerics.summary import Shape

# Bits of a program's status word. A run that sets one has no valid outputs.
FAULTS = {
    1: "an index is out of range",
    2: "an integer was divided by zero",
    4: "an int64 value does not fit in the 32 bits that WebGPU has",
}


@dataclass(eq=False)
class Buffer:
    dtype: str
    count: int
    # Empty for an intermediate, until the memory plan gives it a place.
    name: str = ""
    # The weight's key in the state.
    weight: str | None = None

    @property
    def size(self) -> int:
        return self.count * np.dtype(self.dtype).itemsize


@dataclass(frozen=True)
class View:
    """A strided tensor in a buffer."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: int = 0

    @staticmethod
    def dense(shape: Sequence[int], dtype: str) -> View:
        """A row-major tensor in a new buffer."""
        strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        return View(Buffer(dtype, math.prod(shape)), tuple(shape), strides)

    @property
    def dtype(self) -> str:
        return self.buffer.dtype

    def meta(self) -> torch.Tensor:
        """Return a tensor with this layout and no data, so that torch can work out a view's shape and strides."""
        storage = torch.empty(max(self.buffer.count, 1), dtype=getattr(torch, self.dtype), device="meta")
        return storage.as_strided(self.shape, self.strides, self.offset)

    def laid_out_as(self, meta: torch.Tensor) -> View:
        return replace(self, shape=tuple(meta.shape), strides=meta.stride(), offset=int(meta.storage_offset()))

    def viewed(self, change: Callable[[torch.Tensor], torch.Tensor]) -> View:
        return self.laid_out_as(change(self.meta()))

    def position(self, index: Sequence[Expr]) -> Expr:
        terms = (each * stride for each, stride in zip(index, self.strides, strict=True))
        return sum(terms, const(0, INDEX)) + self.offset

    def __getitem__(self, index: Sequence[Expr]) -> Expr:
        if 0 in self.shape:
            return const(0, self.dtype)
        return Expr("load", self.dtype, (self.position(index),), self.buffer)

    def broadcast(self, index: Sequence[Expr]) -> Expr:
        """The element at `index` of a larger shape that this one broadcasts to."""
        trailing = index[len(index) - len(self.shape) :]
        return self[[const(0, INDEX) if size == 1 else each for size, each in zip(self.shape, trailing, strict=True)]]


@dataclass(frozen=True)
class Loop:
    """The general kernel: one expression, which may reduce or gather, for each element of a strided output."""

    output: Buffer
    axes: list[Expr]
    position: Expr
    value: Expr

    @staticmethod
    def filling(output: View, element: Callable[[list[Expr]], Expr]) -> Loop:
        index = [axis(size) for size in output.shape]
        axes = [each for each in index if each.op == "axis"]
        return Loop(output.buffer, axes, output.position(index), element(index).to(output.dtype))

    @property
    def reads(self) -> list[Buffer]:
        return list(dict.fromkeys(node.detail for node in self.value.walk() if node.op == "load"))


@dataclass(frozen=True)
class MatMul:
    """product = left @ right, with equal batch dimensions. A target may have a faster way than the loop."""

    product: View
    left: View
    right: View

    @property
    def output(self) -> Buffer:
        return self.product.buffer

    @property
    def reads(self) -> list[Buffer]:
        return self.as_loop().reads

    def as_loop(self) -> Loop:
        def element(index: list[Expr]) -> Expr:
            *batch, row, column = index
            depth = self.left.shape[-1:]
            return reduce("add", depth, lambda k: self.left[[*batch, row, *k]] * self.right[[*batch, *k, column]])

        return Loop.filling(self.product, element)


Kernel = Loop | MatMul


@dataclass(frozen=True)
class Program:
    inputs: list[View]
    outputs: list[View]
    weights: list[Buffer]
    # Memory that the intermediates share. Each intermediate has the name of the scratch buffer that holds it.
    scratch: list[Buffer]
    kernels: list[Kernel]
    state: dict[str, torch.Tensor]

    @property
    def buffers(self) -> list[Buffer]:
        return [view.buffer for view in self.inputs + self.outputs] + self.weights + self.scratch
