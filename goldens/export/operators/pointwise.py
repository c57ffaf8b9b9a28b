"""Operators that compute each element from the matching elements of their operands."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from goldens.export.errors import UnsupportedUse
from goldens.export.expr import FLOATS, Expr, binary, const, is_nan, unary, where
from goldens.export.operators.step import Step, rule
from goldens.export.program import View
from goldens.numerics.summary import dtype_name

Formula = Callable[..., Expr]


def _operand(value: Any, index: list[Expr], dtype: str) -> Any:
    if isinstance(value, View):
        return value.broadcast(index).to(dtype)
    return None if value is None else const(value, dtype)


def _common_dtype(operands: tuple[Any, ...]) -> str:
    first, last = (each.meta() if isinstance(each, View) else each for each in (operands[0], operands[-1]))
    return dtype_name(torch.result_type(first, last))


def pointwise(names: str, *, compares: bool = False) -> Callable[[Formula], Formula]:
    """Register a formula. Its operands arrive in the result's dtype or, if it `compares`, in their common one."""

    def register(formula: Formula) -> Formula:
        @rule(names)
        def lower(step: Step, *operands: Any, **options: Any) -> View:
            dtype = _common_dtype(operands) if compares else step.dtype
            return step.result(lambda index: formula(*(_operand(each, index, dtype) for each in operands), **options))

        return formula

    return register


def _rounding(op: str, x: Expr) -> Expr:
    return unary(op, x) if x.dtype in FLOATS else x


def _magnitude(x: Expr) -> Expr:
    return unary("abs", x) if x.dtype in FLOATS else where(x < 0, -x, x)


def _wrong_sign(remainder: Expr, divisor: Expr) -> Expr:
    """Whether truncating division and floor division differ."""
    return ~remainder.equals(0) & ((remainder < 0) ^ (divisor < 0))


@pointwise("floor_divide")
def _floor_divide(a: Expr, b: Expr) -> Expr:
    remainder = a % b
    correction = _wrong_sign(remainder, b).to(a.dtype)
    if a.dtype not in FLOATS:
        return a / b - correction
    # floor(a / b) would be one too high where the quotient rounds up to a whole number.
    return where(b.equals(0), a / b, unary("round", (a - remainder) / b - correction))


@pointwise("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode true_divide.Tensor")
def _divide(a: Expr, b: Expr, rounding_mode: str | None = None) -> Expr:
    if rounding_mode == "floor":
        return _floor_divide(a, b)
    return _rounding("trunc", a / b) if rounding_mode else a / b


@pointwise("remainder.Tensor remainder.Scalar")
def _remainder(a: Expr, b: Expr) -> Expr:
    remainder = a % b
    return remainder + where(_wrong_sign(remainder, b), b, 0)


@pointwise("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar")
def power(base: Expr, exponent: Expr) -> Expr:
    known = exponent.detail if exponent.op == "const" else None
    if known in range(5 if base.dtype in FLOATS else 64):
        return functools.reduce(operator.mul, [base] * int(exponent.detail), const(1, base.dtype))
    if base.dtype not in FLOATS:
        raise UnsupportedUse("of integers, except to a constant power from 0 to 63")
    if known in (-0.5, -1, -2):
        return 1 / power(base, const(-exponent.detail, base.dtype))
    return unary("sqrt", base) if known == 0.5 else binary("pow", base, exponent)


@pointwise("clamp clamp.Tensor")
def _clamp(x: Expr, low: Expr | None = None, high: Expr | None = None) -> Expr:
    x = x if low is None else binary("max", x, low)
    return x if high is None else binary("min", x, high)


@pointwise("gelu")
def _gelu(x: Expr, approximate: str = "none") -> Expr:
    if approximate == "tanh":
        return x * 0.5 * (unary("tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)
    return x * 0.5 * (unary("erf", x * math.sqrt(0.5)) + 1)


@pointwise("elu")
def _elu(x: Expr, alpha: Expr | float = 1, scale: Expr | float = 1, input_scale: Expr | float = 1) -> Expr:
    return where(x > 0, x, unary("expm1", x * input_scale) * alpha) * scale


@rule("where.self")
def _where(step: Step, condition: View, *sides: View) -> View:
    return step.result(lambda i: where(condition.broadcast(i).to("bool"), *(_operand(s, i, step.dtype) for s in sides)))


_FORMULAS: dict[str, Formula] = {
    "add.Tensor add.Scalar": lambda a, b, alpha=1: a + b * alpha,
    "sub.Tensor sub.Scalar": lambda a, b, alpha=1: a - b * alpha,
    "mul.Tensor mul.Scalar": operator.mul,
    "fmod.Tensor fmod.Scalar": operator.mod,
    "neg": operator.neg,
    "abs": _magnitude,
    "sign": lambda x: (x > 0).to("int8") - (x < 0).to("int8"),
    "maximum": lambda a, b: binary("max", a, b),
    "minimum": lambda a, b: binary("min", a, b),
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / unary("sqrt", x),
    "log2": lambda x: unary("log", x) / math.log(2),
    "log10": lambda x: unary("log", x) / math.log(10),
    "relu": lambda x: where(x < 0, const(0, x.dtype), x),
    "leaky_relu": lambda x, slope=0.01: where(x > 0, x, x * slope),
    "hardtanh": lambda x, low=-1, high=1: _clamp(x, low, high),
    "sigmoid": lambda x: 1 / (unary("exp", -x) + 1),
    # The result of a logical operator is bool, so its operands arrive as bool.
    "bitwise_and.Tensor bitwise_and.Scalar logical_and": operator.and_,
    "bitwise_or.Tensor bitwise_or.Scalar logical_or": operator.or_,
    "bitwise_xor.Tensor bitwise_xor.Scalar logical_xor": operator.xor,
    "bitwise_not logical_not": operator.invert,
    **{
        op: functools.partial(unary, op) for op in ("sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "erf")
    },
    **{op: functools.partial(_rounding, op) for op in ("floor", "ceil", "trunc", "round")},
}
_TESTS: dict[str, Formula] = {
    "eq.Tensor eq.Scalar": Expr.equals,
    "ne.Tensor ne.Scalar": lambda a, b: ~a.equals(b),
    "lt.Tensor lt.Scalar": operator.lt,
    "le.Tensor le.Scalar": operator.le,
    "gt.Tensor gt.Scalar": operator.gt,
    "ge.Tensor ge.Scalar": operator.ge,
    "isnan": is_nan,
    "isinf": lambda x: _magnitude(x).equals(math.inf) if x.dtype in FLOATS else const(False, "bool"),
}
for _names, _formula in (_FORMULAS | _TESTS).items():
    pointwise(_names, compares=_names in _TESTS)(_formula)
