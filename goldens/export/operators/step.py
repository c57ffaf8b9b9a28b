"""The table of rules, and what a rule uses to emit kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor

from goldens.export.expr import Expr
from goldens.export.program import Kernel, Loop, MatMul, View
from goldens.numerics.summary import Shape, dtype_name

Element = Callable[[list[Expr]], Expr]
Rule = TypeVar("Rule", bound=Callable[..., View | list[View]])

# A rule takes a Step and the operator's own arguments, with a View for each tensor.
RULES: dict[str, Callable[..., View | list[View]]] = {}


def rule(names: str) -> Callable[[Rule], Rule]:
    """Register a rule for these aten operators, each given as `name` or `name.overload`."""

    def register(function: Rule) -> Rule:
        for name in names.split():
            RULES[f"aten.{name}" if "." in name else f"aten.{name}.default"] = function
        return function

    return register


@dataclass(frozen=True)
class Step:
    """The lowering of one graph node."""

    kernels: list[Kernel]
    node: Any

    @property
    def _example(self) -> Tensor:
        value = self.node.meta["val"]
        return value[0] if isinstance(value, (tuple, list)) else value

    @property
    def shape(self) -> Shape:
        """The shape of the node's first result."""
        return tuple(self._example.shape)

    @property
    def dtype(self) -> str:
        return dtype_name(self._example.dtype)

    def fill(self, output: View, element: Element) -> View:
        if 0 not in output.shape:
            self.kernels.append(Loop.filling(output, element))
        return output

    def compute(self, shape: Sequence[int], dtype: str, element: Element) -> View:
        return self.fill(View.dense(shape, dtype), element)

    def result(self, element: Element) -> View:
        return self.compute(self.shape, self.dtype, element)

    def copy(self, x: View) -> View:
        return self.compute(x.shape, x.dtype, x.__getitem__)

    def reshape(self, x: View, shape: Sequence[int]) -> View:
        try:
            return x.viewed(lambda meta: meta.view(shape))
        except (RuntimeError, ValueError):
            return self.copy(x).viewed(lambda meta: meta.view(shape))

    def matmul(self, left: View, right: View) -> View:
        product = View.dense((*left.shape[:-1], right.shape[-1]), left.dtype)
        if 0 not in product.shape:
            self.kernels.append(MatMul(product, left, right))
        return product


def replaced(index: list[Expr], dim: int, position: Expr) -> list[Expr]:
    """`index` with another position along `dim`. A 0-d tensor accepts dim 0, and has no position."""
    return [position if each == dim % len(index) else old for each, old in enumerate(index)]
