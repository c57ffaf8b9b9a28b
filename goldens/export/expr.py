"""Scalar expressions: what a kernel computes for one element, in no particular language."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

# Positions in a buffer have a type of their own: they cannot overflow, so their arithmetic needs no care.
INDEX = "index"
FLOATS = ("float32", "float64")
INTEGERS = ("uint8", "uint16", "uint32", "int8", "int16", "int32", "int64")
COMPARISONS = ("eq", "lt", "le")


@dataclass(frozen=True, eq=False)
class Expr:
    """One operation. Its operands share a dtype, except in casts, loads and the condition of `where`."""

    op: str
    dtype: str
    args: tuple[Expr, ...] = ()
    # const: the number. axis and checked: the size. load: the buffer. reduce: the operation and the axes.
    detail: Any = None

    def __add__(self, other: Expr | float) -> Expr:
        return binary("add", self, other)

    def __sub__(self, other: Expr | float) -> Expr:
        return binary("sub", self, other)

    def __rsub__(self, other: float) -> Expr:
        return binary("sub", const(other, self.dtype), self)

    def __mul__(self, other: Expr | float) -> Expr:
        return binary("mul", self, other)

    def __truediv__(self, other: Expr | float) -> Expr:
        """Division, which truncates integers."""
        return binary("div", self, other)

    def __rtruediv__(self, other: float) -> Expr:
        return binary("div", const(other, self.dtype), self)

    def __mod__(self, other: Expr | float) -> Expr:
        """The remainder with the sign of the dividend."""
        return binary("mod", self, other)

    def __and__(self, other: Expr) -> Expr:
        return binary("and", self, other)

    def __or__(self, other: Expr) -> Expr:
        return binary("or", self, other)

    def __xor__(self, other: Expr) -> Expr:
        return binary("xor", self, other)

    def __invert__(self) -> Expr:
        return binary("xor", self, -1)

    def __neg__(self) -> Expr:
        return unary("neg", self) if self.dtype in FLOATS else 0 - self

    def __lt__(self, other: Expr | float) -> Expr:
        return binary("lt", self, other)

    def __le__(self, other: Expr | float) -> Expr:
        return binary("le", self, other)

    def __gt__(self, other: Expr | float) -> Expr:
        return binary("lt", _like(self, other), self)

    def __ge__(self, other: Expr | float) -> Expr:
        return binary("le", _like(self, other), self)

    def equals(self, other: Expr | float) -> Expr:
        return binary("eq", self, other)

    def to(self, dtype: str) -> Expr:
        return self if dtype == self.dtype else Expr("cast", dtype, (self,))

    def is_const(self, value: float) -> bool:
        return self.op == "const" and self.detail == value

    def walk(self) -> Iterator[Expr]:
        """Every distinct node, in an order that depends only on the expression's structure."""
        pending, seen = [self], set()
        while pending:
            node = pending.pop()
            if node not in seen:
                seen.add(node)
                yield node
                pending.extend(reversed(node.args))


def const(value: float, dtype: str) -> Expr:
    """`value` as torch converts it: floats are rounded and integers wrap."""
    if dtype in FLOATS:
        with np.errstate(over="ignore"):
            value = float(np.dtype(dtype).type(value))
    elif dtype == "bool":
        value = int(bool(value))
    elif dtype != INDEX:
        limits = np.iinfo(dtype)
        value = (int(value) - limits.min) % 2**limits.bits + limits.min
    return Expr("const", dtype, detail=value)


def axis(size: int) -> Expr:
    """A counter over range(size)."""
    return const(0, INDEX) if size == 1 else Expr("axis", INDEX, detail=size)


def _like(model: Expr, value: Expr | float) -> Expr:
    return value if isinstance(value, Expr) else const(value, model.dtype)


def unary(op: str, x: Expr) -> Expr:
    return Expr(op, x.dtype, (x,))


def is_nan(x: Expr) -> Expr:
    return Expr("isnan", "bool", (x,)) if x.dtype in FLOATS else const(False, "bool")


def binary(op: str, a: Expr, operand: Expr | float) -> Expr:
    b = _like(a, operand)
    if a.dtype != b.dtype:
        raise TypeError(f"{op} of {a.dtype} and {b.dtype}")
    if a.dtype == "bool":
        op = {"add": "or", "mul": "and"}.get(op, op)
    if op in ("mul", "div") and b.is_const(1):
        return a
    if a.dtype == INDEX:
        if op in ("add", "sub") and b.is_const(0):
            return a
        if op == "add" and a.is_const(0):
            return b
        # Only an axis may be dropped: any other factor might hold a range check.
        if op == "mul" and (a.is_const(0) or (a.op == "axis" and b.is_const(0))):
            return const(0, INDEX)
    return Expr(op, "bool" if op in COMPARISONS else a.dtype, (a, b))


def where(condition: Expr, chosen: Expr, otherwise: Expr | float) -> Expr:
    """Both sides are evaluated, so each must be safe to read."""
    return Expr("where", chosen.dtype, (condition, chosen, _like(chosen, otherwise)))


def clamp(x: Expr, low: Expr | float, high: Expr | float) -> Expr:
    return binary("min", binary("max", x, low), high)


def checked(position: Expr, size: int) -> Expr:
    """A position that comes from data. Outside range(size) it becomes 0 and the program reports an error."""
    return Expr("checked", INDEX, (position.to("int64"),), size)


def reduce(op: str, sizes: Sequence[int], term: Callable[[list[Expr]], Expr]) -> Expr:
    """Fold `term` over every position in `sizes` with add, mul, max or min."""
    axes = [axis(size) for size in sizes]
    body = term(axes)
    return Expr("reduce", body.dtype, (body,), (op, [each for each in axes if each.op == "axis"]))
