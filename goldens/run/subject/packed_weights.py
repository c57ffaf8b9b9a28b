"""Weights that are tensor subclasses with kernels of their own, as quantised ones are.

A lane below fp64 runs those kernels. The fp64 run has the values that the weight stands for in a plain tensor.
"""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor, nn

from goldens.base.errors import CaseError
from goldens.base.memory import Churn
from goldens.base.torch_private import has_own_dispatch, without_modes
from goldens.run.dispatch.precision import true_fp64
from goldens.run.lean.lazy_weight import LazyWeight
from goldens.run.lean.sources import WeightSource
from goldens.run.subject.weights import parameters_of
from goldens.spec.case import Case


def is_packed(tensor: Tensor) -> bool:
    return has_own_dispatch(tensor) and type(tensor) is not LazyWeight and tensor.is_floating_point()


def packed_weights_of(case: Case, model: nn.Module) -> dict[str, Tensor]:
    return {name: weight for name, weight in parameters_of(model).items() if stays_packed(case, weight)}


def stays_packed(case: Case, weight: Tensor) -> bool:
    """A training loop treats it as any other weight. So do older rules, but they never could torchao's frozen ones."""
    if case.loop or not is_packed(weight) or not isinstance(weight, nn.Parameter):
        return False
    return case.rules.knows_checkpoints or (type(weight).__module__.startswith("torchao") and not weight.requires_grad)


def unpacked(weight: Tensor) -> Tensor | None:
    """The values that a packed weight stands for, in fp64. None if there is no way to get them."""
    ways: tuple[Callable[[Tensor], Tensor], ...] = (_dequantised, _copied, _multiplied)
    with without_modes(), torch.no_grad():
        for way in ways:
            with suppress(Exception):  # A subclass raises what it likes for an operation that it lacks.
                if type(values := way(weight)) is Tensor and values.shape == weight.shape:
                    return values.to(torch.float64).contiguous()
    return None


def _dequantised(weight: Tensor) -> Tensor:
    if type(weight).dequantize is Tensor.dequantize:
        return weight
    with true_fp64():  # So that the product of an integer and its scale is not rounded.
        return weight.dequantize()


def _copied(weight: Tensor) -> Tensor:
    return torch.full(weight.shape, torch.nan, dtype=weight.dtype, device=weight.device).copy_(weight)


def _multiplied(weight: Tensor) -> Tensor:
    return nn.functional.linear(torch.eye(weight.shape[-1], dtype=weight.dtype, device=weight.device), weight).T


class Unpacker:
    """Gives the sources of one model's packed weights. It holds the values of only the last one that was read."""

    def __init__(self, case: Case) -> None:
        self._case, self._churn = case, Churn()
        self._last: tuple[Tensor, Tensor] | None = None

    def source(self, name: str, weight: Tensor) -> WeightSource:
        return lambda part, start: part.copy_(self.values(name, weight).view(-1)[start : start + len(part)])

    def values(self, name: str, weight: Tensor) -> Tensor:
        if self._last is None or self._last[0] is not weight:
            self._last = None
            self._churn.freed(8 * weight.numel())
            if (values := unpacked(weight)) is None:
                raise CaseError(
                    f"{self._case.name}: the weight {name!r} is a {type(weight).__name__}, which cannot be read. "
                    "Give that class a method dequantize() that returns a plain tensor."
                )
            self._last = weight, values
        return self._last[1]
