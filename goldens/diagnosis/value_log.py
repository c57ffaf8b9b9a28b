"""Notes the fingerprint of every value that a run computes, and which values each was computed from."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, cast
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor

from goldens.base.torch_private import in_custom_function, without_modes, without_python_dispatch
from goldens.numerics.fingerprint import blank_fingerprint, fingerprint
from goldens.numerics.tensors import is_inexact
from goldens.run.dispatch.modes import OVERWRITING, Args, KernelMode, Kwargs, only_creates, written_by
from goldens.run.executors.eager import Forward
from goldens.run.hooks.operations import OperationProbe, dense_tensors
from goldens.run.lean.lazy_weight import plain_values
from goldens.run.lean.sizes import is_large
from goldens.run.state.layouts import layout_of
from goldens.run.subject import weights
from goldens.run.subject.builder import Subject
from goldens.run.trees import flatten
from goldens.spec.keys import Key, Kind
from goldens.spec.operations import Operation, Value

_MOST_WRITES = 256
MOST_VALUES = 100_000
"""A run that computes more is not followed."""


@dataclass
class _Memory:
    """What is known of one storage."""

    values: dict[object, Value] = field(default_factory=dict)
    """By the offset, shape, strides and dtype of the tensor that holds each."""
    before_writes: dict[object, Value] = field(default_factory=dict)
    writes: list[Value] = field(default_factory=list)


class ValueLog(OperationProbe):
    """After a run, `values` lists its values in order. `results` tells which were its results."""

    def __init__(self, finds_places: bool = True) -> None:
        self.finds_places = finds_places
        self.values: list[Value] = []
        self.results: dict[Key, Value] = {}
        """The outputs, gradients and buffers, under the model's own names."""

    @property
    def complete(self) -> bool:
        return len(self.values) <= MOST_VALUES

    @contextmanager
    def attached(self, subject: Subject) -> Iterator[Subject]:
        self.values, self.results = [], {}
        self._memories: WeakKeyDictionary[Any, _Memory] = WeakKeyDictionary()
        self._watches_cuts = subject.case.gradients != "none"
        self._cutters: dict[Value, Operation] = {}
        """For each value that could have carried a gradient, the operation that would be to blame if it did not."""
        model = subject.module
        self._is_checkpoint = subject.case.rules.checkpoint
        large = [weight for weight in model.parameters() if self._is_checkpoint and is_large(weight)]
        self._large_weights = WeakSet(weight.untyped_storage() for weight in dense_tensors(large))
        users = subject.link.users() if subject.link and subject.is_lazy else {}
        self._own_names = {theirs: names[0] for theirs, names in users.items() if names}
        buffers = weights.buffers_of(model) | weights.buffers_of(model, persistent=False)
        given: dict[Kind, Mapping[str, Tensor | None]] = {
            Kind.INPUT: flatten(subject.inputs)[0],
            Kind.WEIGHT: weights.parameters_of(model),
            Kind.BUFFER: buffers,
        }
        with without_modes():
            for kind, tensors in given.items():
                for name, tensor in tensors.items():
                    for value in map(self._read, dense_tensors(tensor)):
                        value.name = Key(kind, name)
                        value.from_input, value.from_weight = kind == Kind.INPUT, kind == Kind.WEIGHT
                        value.active = value.from_input and value.inexact
        with super().attached(subject):
            yield subject

    def ran(self, operation: Operation, func: Any, args: Args, kwargs: Kwargs, mode: KernelMode) -> Any:
        name = operation.name
        if not self.complete:
            return mode.call(func, args, kwargs)
        read = [] if only_creates(name) else dense_tensors(*args[name in OVERWRITING :], *kwargs.values())
        with without_python_dispatch():
            sources = [self._read(tensor) for tensor in read]
        differentiable = self._note_cuts(operation, read, sources)
        result = mode.call(func, args, kwargs)
        with without_python_dispatch():
            if name.removeprefix("new_").startswith("empty"):
                for tensor in dense_tensors(result):  # Whatever the memory held would make each recording differ.
                    cast(Any, tensor.untyped_storage()).fill_(0)
                return result
            written = dense_tensors(*written_by(func, args, kwargs))
            written = [] if written and torch.Tag.inplace_view in func.tags else written
            for tensor in written:
                self._overwritten(tensor)
            for tensor in (*written, *dense_tensors(result)):
                memory, layout = self._memory(tensor), layout_of(tensor)
                if layout not in memory.values:
                    value = memory.values[layout] = self._add(tensor, operation, sources)
                    value.is_view = func.is_view
                    if any(tensor is target for target in written):
                        memory.writes.append(value)
                    if differentiable and not torch.is_grad_enabled():
                        self._cutters[value] = operation
        return result

    def note_gradient(self, key: Key, gradient: Tensor) -> None:
        for tensor in dense_tensors(gradient):
            self.results[Key(key.kind, self._own_names.get(key.name, key.name))] = self._read(tensor)

    def after_run(self, subject: Subject, results: Mapping[Key, Tensor | None], forward: Forward) -> None:
        groups: dict[Kind, Mapping[str, Tensor | None]] = {
            Kind.OUTPUT: forward.outputs,
            Kind.GRAD: {name: tensor.grad for name, tensor in weights.parameters_of(subject.module).items()},
            Kind.INPUT_GRAD: {name: leaf.grad for name, leaf in subject.leaves.items()},
            Kind.BUFFER: weights.buffers_of(subject.module),
        }
        for kind, tensors in groups.items():
            for name, held in tensors.items():
                for tensor in dense_tensors(held):
                    value = self.results[Key(kind, name)] = self._read(tensor)
                    if kind == Kind.OUTPUT and not tensor.requires_grad:
                        value.cut_by = self._cutters.get(value)

    def _note_cuts(self, operation: Operation, read: list[Tensor], sources: list[Value]) -> bool:
        """Note each argument that has lost its gradient. Gives whether any argument still has one."""
        # An autograd.Function turns gradients off inside, and then supplies its own.
        if not self._watches_cuts or operation.backward or in_custom_function():
            return False
        for tensor, value in zip(read, sources, strict=True):
            if operation.name == "detach":
                if tensor.requires_grad:
                    self._cutters[value] = operation
            elif value.inexact and not tensor.requires_grad:
                value.cut_by = self._cutters.get(value)
        return any(tensor.requires_grad for tensor in read)

    def _memory(self, tensor: Tensor) -> _Memory:
        storage = tensor.untyped_storage()
        return self._memories.get(storage) or self._memories.setdefault(storage, _Memory())

    def _overwritten(self, tensor: Tensor) -> None:
        memory = self._memory(tensor)
        memory.before_writes |= memory.values
        memory.values = {}
        if tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes():
            memory.before_writes, memory.writes = {}, []

    def _read(self, tensor: Tensor) -> Value:
        memory, layout = self._memory(tensor), layout_of(tensor)
        if known := memory.values.get(layout):
            return known
        # A write through another view made this value, or else code that no operation shows.
        sources = [*memory.writes[-_MOST_WRITES:], *filter(None, [memory.before_writes.get(layout)])]
        memory.values[layout] = self._add(tensor, memory.writes[-1].operation if memory.writes else None, sources)
        return memory.values[layout]

    def _fingerprint(self, tensor: Tensor, operation: Operation | None, sources: list[Value]) -> float:
        """A checkpoint's large weights were compared before the run, and reading them all again would take longest."""
        if self._is_checkpoint and tensor.untyped_storage() in self._large_weights:
            return blank_fingerprint(tensor)
        if self._is_checkpoint and operation and operation.name == "t" and sources and is_large(tensor):
            return sources[0].fingerprint
        is_large_gradient = self._is_checkpoint and operation and operation.backward and is_large(tensor)
        return fingerprint(plain_values(tensor), masks=not is_large_gradient)

    def _add(self, tensor: Tensor, operation: Operation | None, sources: list[Value]) -> Value:
        value = Value(self._fingerprint(tensor, operation, sources), operation, sources, inexact=is_inexact(tensor))
        # The gradients that the backward pass starts from are made before autograd runs any node.
        value.is_gradient = operation is not None and operation.backward and operation.forward is None
        for source in sources:
            value.from_input |= source.from_input
            value.from_weight |= source.from_weight
            value.active |= source.active
            value.is_gradient |= source.is_gradient
        value.active |= value.from_input and value.from_weight
        self.values.append(value)
        return value
