"""Sums, extremes and moments over some of a tensor's dimensions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from goldens.export.expr import Expr, const, is_nan, reduce, unary, where
from goldens.export.operators.pointwise import power
from goldens.export.operators.step import Element, Step, replaced, rule
from goldens.export.program import View

Dims = int | Sequence[int] | None


@dataclass(frozen=True)
class Reduction:
    """Folds over `dims` of `x`. Results keep those dimensions with size 1, so that they broadcast back."""

    step: Step
    x: View
    dims: list[int]

    @staticmethod
    def over(step: Step, x: View, dims: Dims) -> "Reduction":
        rank = len(x.shape)
        chosen = [dims] if isinstance(dims, int) else dims or range(rank)
        return Reduction(step, x, sorted({dim % rank for dim in chosen}) if rank else [])

    @property
    def count(self) -> int:
        return math.prod(self.x.shape[dim] for dim in self.dims)

    def fold(self, op: str, term: Element, divisor: float = 1) -> View:
        def element(outer: list[Expr]) -> Expr:
            def merged(inner: list[Expr]) -> Expr:
                reduced = dict(zip(self.dims, inner, strict=True))
                return term([reduced.get(dim, each) for dim, each in enumerate(outer)])

            return reduce(op, [self.x.shape[dim] for dim in self.dims], merged) / divisor

        shape = [1 if dim in self.dims else size for dim, size in enumerate(self.x.shape)]
        dtype = term([const(0, "index")] * len(shape)).dtype
        return self.step.compute(shape, dtype, element)

    def result(self, op: str, term: Element, divisor: float = 1) -> View:
        """The fold in the dtype and shape of the node's result."""
        return self.shaped(self.fold(op, lambda index: term(index).to(self.step.dtype), divisor))

    def shaped(self, folded: View) -> View:
        return self.step.reshape(folded, self.step.shape)

    def moments(self, correction: float = 0) -> tuple[View, View]:
        """Mean and variance, in two passes: the mean of squares cancels when the mean is large."""
        mean = self.fold("add", self.x.__getitem__, self.count)

        def square(index: list[Expr]) -> Expr:
            deviation = self.x[index] - mean.broadcast(index)
            return deviation * deviation

        return mean, self.fold("add", square, max(self.count - correction, 0))


def _extreme_of(step: Step) -> str:
    return "max" if "max" in str(step.node.target) else "min"


@rule("sum sum.dim_IntList prod prod.dim_int")
def _sum_or_product(step: Step, x: View, dims: Dims = None, _keepdim: bool = False, **_options: Any) -> View:
    return Reduction.over(step, x, dims).result("mul" if "prod" in str(step.node.target) else "add", x.__getitem__)


@rule("mean mean.dim")
def _mean(step: Step, x: View, dims: Dims = None, _keepdim: bool = False, **_options: Any) -> View:
    reduction = Reduction.over(step, x, dims)
    return reduction.result("add", x.__getitem__, reduction.count)


@rule("amax amin max min")
def _extreme(step: Step, x: View, dims: Dims = None, _keepdim: bool = False) -> View:
    return Reduction.over(step, x, dims).result(_extreme_of(step), x.__getitem__)


@rule("any any.dim any.dims")
def _any(step: Step, x: View, dims: Dims = None, _keepdim: bool = False) -> View:
    # Unlike the other reductions, any() reads an empty list as no dimensions.
    reduction = Reduction(step, x, []) if dims == [] else Reduction.over(step, x, dims)
    return reduction.result("max", lambda index: x[index].to("bool"))


def position_if_best(value: Expr, best: Expr, position: Expr) -> Expr:
    """A term whose minimum is the first position of the extreme `best`. NaN beats every number."""
    return where(value.equals(best) | is_nan(value), position.to("int64"), 2**31 - 1)


@rule("max.dim min.dim")
def _extreme_and_position(step: Step, x: View, dim: int, _keepdim: bool = False) -> list[View]:
    x = step.reshape(x, x.shape or (1,))
    reduction = Reduction.over(step, x, dim)
    best = reduction.fold(_extreme_of(step), x.__getitem__)
    position = reduction.fold("min", lambda index: position_if_best(x[index], best.broadcast(index), index[dim]))
    return [reduction.shaped(best), reduction.shaped(position)]


@rule("argmax argmin")
def _position(step: Step, x: View, dim: int | None = None, _keepdim: bool = False) -> View:
    return _extreme_and_position(step, step.reshape(x, [-1]) if dim is None else x, dim or 0)[1]


@rule("var.correction var_mean.correction")
def _variance(step: Step, x: View, dims: Dims = None, correction: float | None = None, **_options: Any) -> list[View]:
    reduction = Reduction.over(step, x, dims)
    mean, variance = reduction.moments(1 if correction is None else correction)
    return [reduction.shaped(variance), reduction.shaped(mean)]


@rule("linalg_vector_norm")
def _norm(step: Step, x: View, order: float = 2, dims: Dims = None, _keepdim: bool = False, **_options: Any) -> View:
    reduction = Reduction.over(step, x, dims)

    def magnitude(index: list[Expr]) -> Expr:
        return unary("abs", x[index].to(step.dtype))

    if math.isinf(order):
        return reduction.result("max" if order > 0 else "min", magnitude)
    if order == 0:
        return reduction.result("add", lambda index: x[index].to("bool"))
    total = reduction.result("add", lambda index: power(magnitude(index), const(order, step.dtype)))
    return step.result(lambda index: power(total[index], const(1 / order, step.dtype)))


@rule("cumsum")
def _cumsum(step: Step, x: View, dim: int, **_options: Any) -> View:
    def element(index: list[Expr]) -> Expr:
        def term(inner: list[Expr]) -> Expr:
            return where(inner[0] <= index[dim], x[replaced(index, dim, inner[0])].to(step.dtype), 0)

        return reduce("add", [x.shape[dim]], term) if index else x[index]

    return step.result(element)
