"""Follows a run operation by operation, and knows the line and the module that each one comes from."""

from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from goldens.base.torch_private import is_zero_tensor, next_node_number, running_node, schema_of
from goldens.capture.boundaries import BoundaryProbe
from goldens.capture.modes import Args, KernelMode, Kwargs, bind, name_of, tensors_in
from goldens.capture.source_lines import running_lines
from goldens.capture.subject import Subject
from goldens.spec.events import Event
from goldens.spec.operations import Operation


class OperationProbe(BoundaryProbe):
    """Hands each operation of a run, forward and backward, to `ran`."""

    def ran(self, operation: Operation, func: Any, args: Args, kwargs: Kwargs, mode: KernelMode) -> Any:
        """Run the operation with `mode.call`, and return its result."""
        raise NotImplementedError

    def crossed(self, event: Event, tensor: Tensor) -> None:
        """Only the modules' calls matter here, and not what crosses their boundaries."""

    @contextmanager
    def attached(self, subject: Subject) -> Iterator[Subject]:
        self._count = 0
        self._operations: list[Operation] = []
        self._node_numbers: list[int] = []
        """For each of those operations, the number that autograd would have given its next node."""
        with super().attached(subject), _Handing(self):
            yield subject

    def described(self, func: Any) -> Operation:
        self._count += 1
        lines, calls = running_lines(), tuple(call for call in self._stack if call)
        forward = self._forward_operation() if self._in_backward else None
        derived = forward is not None and not lines
        if forward:
            lines, calls = lines or forward.lines, calls or forward.calls
        operation = Operation(self._count, name_of(func), lines, calls, self._in_backward, forward, derived)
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


class _Handing(KernelMode):
    def __init__(self, probe: OperationProbe) -> None:
        super().__init__()
        self.probe = probe

    def handle(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        return self.probe.ran(self.probe.described(func), func, args, kwargs, self)


def written_by(func: Any, args: Args, kwargs: Kwargs) -> list[Any]:
    """The arguments that an operation writes to."""
    names = [formal.name for formal in schema_of(func).arguments if formal.alias_info and formal.alias_info.is_write]
    if name_of(func) == "native_batch_norm" and args[5]:  # In training it writes to these, and does not declare it.
        names = ["running_mean", "running_var"]
    return [value for name, value in bind(func, args, kwargs).items() if name in names] if names else []


def dense_tensors(tree: Any) -> list[Tensor]:
    """The tensors in a tree that hold plain elements in memory of their own."""
    return [
        tensor
        for tensor in tensors_in(tree)
        if type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta or is_zero_tensor(tensor))
        and tensor.numel()
    ]
