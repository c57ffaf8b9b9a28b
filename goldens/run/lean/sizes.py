"""What counts as large, and whether a large model fits this machine."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from goldens.base.errors import ModelError
from goldens.base.memory import machine_memory
from goldens.spec.case import Case

LARGE_MODEL = 100_000_000
"""With fewer parameters, a whole fp64 copy costs about as much memory as importing torch twice."""
LARGE_WEIGHT = 2**16
NO_ROOM = "it does not fit in memory"
_USABLE_SHARE = 0.9
"""The rest is left for the program, the activations and the operating system."""


class NoRoom(ModelError):
    """A run was not started, since the operating system would have ended the process."""


def parameter_count(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def is_large_model(model: nn.Module) -> bool:
    return are_many(model.parameters())


def are_many(parameters: Iterable[Tensor]) -> bool:
    return sum(parameter.numel() for parameter in parameters) >= LARGE_MODEL


def is_large(tensor: Tensor) -> bool:
    return tensor.numel() >= LARGE_WEIGHT


def values_held(case: Case, model: nn.Module) -> int:
    """How many numbers a plain run holds: the weights, and their gradients."""
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    return parameter_count(model) + (0 if case.gradients == "none" else trained)


def why_no_room(values: int, dtype: torch.dtype) -> str | None:
    """Why this machine cannot hold so many numbers in a dtype, if it cannot."""
    needed, present = values * dtype.itemsize, machine_memory()
    if present is None or needed <= _USABLE_SHARE * present:
        return None
    return f"{NO_ROOM}: it needs {needed / 2**30:.1f} GiB, and the machine has {present / 2**30:.1f} GiB"
