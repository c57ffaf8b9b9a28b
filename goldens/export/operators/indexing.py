"""Operators that read at positions given by data. Every such position is checked."""

from collections.abc import Sequence
from typing import Any

from goldens.export.errors import UnsupportedUse
from goldens.export.expr import INDEX, Expr, checked, const, where
from goldens.export.operators.step import Step, replaced, rule
from goldens.export.program import View


@rule("embedding")
def _embedding(step: Step, table: View, tokens: View, *_backward_options: Any) -> View:
    return step.result(lambda index: table[[checked(tokens[index[:-1]], table.shape[0]), index[-1]]])


@rule("gather")
def _gather(step: Step, x: View, dim: int, positions: View, **_options: Any) -> View:
    x = step.reshape(x, x.shape or (1,))

    def element(index: list[Expr]) -> Expr:
        return x[replaced(index or [const(0, INDEX)], dim, checked(positions.broadcast(index), x.shape[dim]))]

    return step.result(element)


@rule("index_select")
def _index_select(step: Step, x: View, dim: int, positions: View) -> View:
    along = [1] * len(x.shape)
    if along:
        along[dim] = step.shape[dim]
    return _gather(step, x, dim, step.reshape(positions, along))


@rule("index.Tensor _unsafe_index.Tensor")
def _index(step: Step, x: View, indices: Sequence[View | None]) -> View:
    given = {dim: positions for dim, positions in enumerate(indices) if positions is not None}
    if any(positions.dtype in ("bool", "uint8") for positions in given.values()):
        raise UnsupportedUse("with a mask")
    rank = max(len(positions.shape) for positions in given.values())
    # As in NumPy, the indices' own dimensions come first unless the indexed dimensions are adjacent.
    first = min(given) if max(given) - min(given) + 1 == len(given) else 0

    def element(index: list[Expr]) -> Expr:
        others = iter(index[:first] + index[first + rank :])

        def position(dim: int, size: int) -> Expr:
            wanted = given[dim].broadcast(index[first : first + rank]).to("int64")
            return checked(wanted + where(wanted < 0, const(size, "int64"), 0), size)

        return x[[position(dim, size) if dim in given else next(others) for dim, size in enumerate(x.shape)]]

    return step.result(element)


@rule("index_put")
def _index_put(step: Step, x: View, indices: Sequence[View | None], value: View, accumulate: bool = False) -> View:
    mask = indices[-1]
    if accumulate or mask is None or mask.dtype != "bool" or any(indices[:-1]) or value.meta().numel() != 1:
        raise UnsupportedUse("other than x[mask] = number")
    covered = slice(len(indices) - 1, len(indices) - 1 + len(mask.shape))
    number = step.reshape(value, ())
    return step.result(lambda index: where(mask[index[covered]], number[[]].to(x.dtype), x[index]))
