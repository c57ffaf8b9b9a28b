"""The rules that lower torch's core operators to kernels. Importing a module registers its rules."""

from goldens.export.operators import indexing, layers, layout, pointwise, reductions, windows  # noqa: F401
from goldens.export.operators.step import RULES, Step

__all__ = ["RULES", "Step"]
