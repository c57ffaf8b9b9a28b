"""Follows a run operation by operation, and knows the line and the module that each one comes from."""

from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from goldens.base.torch_private import is_zero_tensor, next_node_number, running_node
from goldens.run.dispatch.modes import Args, Intercept, KernelMode, Kwargs, name_of
from goldens.run.hooks.boundaries import BoundaryProbe
from goldens.run.hooks.source_lines import running_lines
from goldens.run.lean.lazy_weight import LazyWeight
from goldens.run.subject.builder import Subject
from goldens.spec.events import Call
from goldens.spec.operations import Line, Operation


class OperationProbe(BoundaryProbe):
    """Hands each operation of a run, forward and backward, to `ran`."""

    watches_tensors = False
    finds_places = True
    """If False, operations have no lines and no calls, which makes a run of many small modules far cheaper."""

    def ran(self, operation: Operation, func: Any, args: Args, kwargs: Kwargs, mode: KernelMode) -> Any:
        """Run the operation with `mode.call`, and return its result."""
        raise NotImplementedError

    def began(self, call: Call, enclosing: list[Call]) -> None:
        self._call_lines[call] = next(iter(running_lines()), None)

    @contextmanager
    def attached(self, subject: Subject) -> Iterator[Subject]:
        self._count = 0
        self._operations: list[Operation] = []
        self._node_numbers: list[int] = []
        """For each of those operations, the number that autograd would have given its next node."""
        self._call_lines: dict[Call, Line | None] = {}
        self._in_backward = False
        # Autograd numbers nodes for each thread, and would give a GPU's backward pass a thread of its own.
        one_thread = torch.autograd.set_multithreading_enabled(False)
        mode: Intercept = Intercept(lambda func, args, kwargs: self.ran(self.described(func), func, args, kwargs, mode))
        with one_thread, super().attached(subject) if self.finds_places else nullcontext(), mode:
            yield subject

    def described(self, func: Any) -> Operation:
        self._count += 1
        if not self.finds_places:
            return Operation(self._count, name_of(func), (), (), self._in_backward)
        lines, calls = running_lines(), tuple(call for call in self._stack if call)
        forward = self._forward_operation() if self._in_backward else None
        derived = forward is not None and not lines
        if forward:
            lines, calls = lines or forward.lines, calls or forward.calls
        call_lines = tuple(self._call_lines[call] for call in calls)
        operation = Operation(self._count, name_of(func), lines, calls, self._in_backward, forward, derived, call_lines)
        if not derived:  # Checkpointing builds more of the graph during the backward pass.
            self._operations.append(operation)
            self._node_numbers.append(next_node_number())
        return operation

    def _forward_operation(self) -> Operation | None:
        """The operation that made the node that autograd is running."""
        if (node := running_node()) is None:
            return None
        name, number = node
        # A node is made just before its operation runs. That of a write to a view is made just after.
        place = bisect_right(self._node_numbers, number) - name.endswith("CopySlices")
        return self._operations[place] if 0 <= place < len(self._operations) else None


def dense_tensors(*values: Any) -> list[Tensor]:
    """The tensors among an operation's arguments or results that hold plain elements in memory of their own.

    A lazy weight counts as one. `plain_values` gives its elements.
    """
    found = []
    for value in values:
        kind = type(value)
        if kind is Tensor or kind is nn.Parameter or kind is LazyWeight:
            odd = value.is_nested or value.is_quantized or value.is_meta or is_zero_tensor(value)
            if not odd and value.layout is torch.strided and value.numel():
                found.append(value)
        elif isinstance(value, list | tuple):
            found += dense_tensors(*value)
    return found
