"""The operations of a run and the values that they gave, as plain data."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from goldens.spec.events import Call


class Line(NamedTuple):
    file: str
    number: int


@dataclass(frozen=True, eq=False)
class Operation:
    """One call of one of torch's operators."""

    index: int
    """Its place in the run."""
    name: str
    lines: tuple[Line, ...]
    """The lines of the model's code that were running, innermost first."""
    calls: tuple[Call, ...]
    """The module calls that it is inside, outermost first."""
    backward: bool = False
    forward: "Operation | None" = None
    """In the backward pass, the operation whose gradient it helps to compute."""
    derived: bool = False
    """Whether autograd ran it, and not code of the model. Its lines are then those of `forward`."""
    call_lines: tuple[Line | None, ...] = ()
    """For each of `calls`, the line that made it."""

    @property
    def module(self) -> str:
        return self.calls[-1].module if self.calls else ""


@dataclass(eq=False)
class Value:
    """The contents of one tensor at one moment."""

    fingerprint: float
    operation: Operation | None
    """None for a value that the run was given."""
    sources: list["Value"] = field(default_factory=list, repr=False)
    name: str = ""
    """The key of a given value that is an input, a weight or a buffer."""
    inexact: bool = True
    is_view: bool = False
    from_input: bool = False
    from_weight: bool = False
    active: bool = False
    """Whether it is an activation: computed from a floating input, or from both an input and a weight."""
    is_gradient: bool = False
    cut_by: Operation | None = None
    """The operation after which it was used without its gradient, such as a detach."""


@dataclass(frozen=True)
class OperationLoss:
    """What one operation loses in a lane. The figures are relative to the norm of its result."""

    operation: Operation
    dtype: torch.dtype
    """That of its result."""
    is_cast: bool
    overflows: bool
    error: float
    """The distance from the same operation in fp64."""
    magnified: float
    """How far the result moves when its arguments are rounded once."""
    extra: float
    """How much it changes its first argument, if the fp64 run does not have this operation. Otherwise 0."""
