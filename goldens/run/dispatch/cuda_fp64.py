"""Formulas that stand in for the CUDA kernels that take fp64 tensors and still round to fp32 on the way.

`hardswish` and `hardsigmoid` multiply by `1.0f / 6.0f`, and weight norm calls `sqrtf`. Their backward kernels need
nothing: those of `hardswish` and weight norm are exact, and that of `hardsigmoid` has the same rounded sixth on the
CPU, so every golden holds it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from goldens.run.dispatch.modes import Kwargs


def _hardsigmoid(given: Kwargs) -> Tensor:
    return (given["self"] + 3).clamp(0, 6) / 6


def _hardswish(given: Kwargs) -> Tensor:
    return given["self"] * _hardsigmoid(given)


def _weight_norm(given: Kwargs) -> tuple[Tensor, Tensor]:
    direction, length = given["v"], given["g"]
    norms = torch.norm_except_dim(direction, 2, given["dim"]).reshape(length.shape).contiguous()
    return (direction * (length / norms)).contiguous(), norms


FORMULAS: dict[str, Callable[[Kwargs], Any]] = {
    "hardsigmoid": _hardsigmoid,
    "hardsigmoid_": _hardsigmoid,
    "hardswish": _hardswish,
    "hardswish_": _hardswish,
    "_weight_norm_interface": _weight_norm,
}
"""By operator name. Each takes the operator's arguments by name."""


def by_formula(name: str, given: Kwargs) -> Any:
    """Compute one of FORMULAS, and write the result where the operator would."""
    result = FORMULAS[name](given)
    if name.endswith("_"):
        return given["self"].copy_(result)
    return given["out"].resize_as_(result).copy_(result) if "out" in given else result
