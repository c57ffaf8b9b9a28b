"""Saves the state of a model and its arguments, and puts it back."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from logging import Logger
from types import ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from goldens.base.torch_private import own_buffers, own_parameters, version_restorer, without_modes
from goldens.run.state.layouts import overlaps, storage_of
from goldens.run.trees import SCALARS

_DEPTH = 5
"""How far below a module state is looked for. A key-value cache keeps tensors in objects, in a list, in an object."""


@contextmanager
def guarded(
    model: nn.Module, arguments: object = (), *, shield: bool = True, spared: Collection[Tensor] = ()
) -> Iterator[Callable[[], None]]:
    """Put a model and its arguments back as they were when the block ends, however it ends.

    Inside the block, the weights and buffers have other memory and no gradients. A caller that is about to replace
    most of that memory anyway passes `shield=False`, and afterwards calls the function that it is given.
    The `spared` tensors are left as they are, and their memory is not held. The caller must do them no harm.
    """
    modules = list(model.modules())
    skipped = set(map(id, spared))
    tensors = [tensor for tensor in _registered(modules) if id(tensor) not in skipped]
    snapshot = Snapshot(modules, arguments, unwritten=tensors, ignored=spared)
    originals = {storage_of(tensor) or id(tensor) for tensor in tensors}

    def give_other_memory() -> None:
        with without_modes():
            for tensor in _registered(modules):
                if (storage_of(tensor) or id(tensor)) in originals:
                    tensor.data = tensor.data.clone()

    try:
        for tensor in tensors:
            tensor.grad = None
        if shield:
            give_other_memory()
        yield give_other_memory
    finally:
        snapshot.restore()


def _registered(modules: Iterable[nn.Module]) -> list[Tensor]:
    tables = (table for module in modules for table in (own_parameters(module), own_buffers(module)))
    return list({id(t): t for table in tables for _, t in table.items() if t is not None and t.is_leaf}.values())


class Snapshot:
    """The state of some modules, without that of their children, and of the arguments that they are called with.

    That is their parameters, buffers and attributes, and what the containers and plain objects among these hold.
    """

    def __init__(
        self,
        modules: Iterable[nn.Module],
        arguments: object,
        unwritten: Iterable[Tensor] = (),
        ignored: Iterable[Tensor] = (),
    ) -> None:
        """The memory that the `unwritten` tensors have now will not be written to, so their values are not copied."""
        self._classes = [(module, type(module)) for module in modules]
        self._containers: list[tuple[Any, list[Any]]] = []
        self._arrays: list[tuple[np.ndarray, np.ndarray]] = []
        with without_modes():
            self._tensors = [_TensorState(tensor, with_values=False) for tensor in unwritten]
            seen = {id(state.tensor) for state in self._tensors} | set(map(id, ignored))
            level = [arguments, *(vars(module) for module, _ in self._classes)]
            for _ in range(_DEPTH):
                fresh = {id(each): each for each in level if type(each) not in SCALARS and id(each) not in seen}
                seen.update(fresh)
                level = [child for value in fresh.values() for child in self._keep(value)]

    def _keep(self, value: Any) -> Iterable[Any]:
        """Note what a value holds now, and return the values inside it."""
        if isinstance(value, dict | list | set | deque):
            self._containers.append((value, _content(value)))
            return value.values() if isinstance(value, dict) else value
        if isinstance(value, Tensor):
            if _is_writable(value):
                self._tensors.append(_TensorState(value, with_values=True))
            return ()
        if type(value) is np.ndarray and value.flags.writeable:
            self._arrays.append((value, value.copy()))
        if isinstance(value, tuple):
            return value
        if hasattr(value, "__dict__") and not callable(value) and not isinstance(value, ModuleType | Logger):
            return self._keep(vars(value))
        return ()

    def restore(self) -> None:
        """Put it all back. Values return to the same addresses, which a CUDA graph may have recorded."""
        for module, kind in self._classes:
            if type(module) is not kind:  # As a parametrization or sharding makes it.
                module.__class__ = kind
        for container, content in self._containers:
            if (content or container) and list(map(id, _content(container))) != list(map(id, content)):
                _refill(container, content)
        for array, values in self._arrays:
            np.copyto(array, values)
        with without_modes():
            for state in self._tensors:
                state.restore()


class _TensorState:
    def __init__(self, tensor: Tensor, with_values: bool) -> None:
        self.tensor, self._data = tensor, tensor.data
        # The copy is kept on the CPU, since a GPU's memory is the scarcer.
        self._values = tensor.detach().to("cpu", copy=True) if with_values else None
        self._gradient = (tensor.requires_grad, tensor.grad) if tensor.is_leaf else None
        self._restore_version = version_restorer(tensor)

    def restore(self) -> None:
        tensor = self.tensor
        tensor.data = self._data if self._values is None else self._data.copy_(self._values)
        if self._gradient and tensor.is_leaf:
            requires_grad, gradient = self._gradient
            if tensor.requires_grad != requires_grad:  # An inference tensor refuses even the value that it has.
                tensor.requires_grad = requires_grad
            tensor.grad = gradient
        self._restore_version()


def _content(container: Any) -> list[Any]:
    """A container's items, or a dict's keys and values in turn."""
    if not container:
        return []
    return [part for item in container.items() for part in item] if isinstance(container, dict) else list(container)


def _refill(container: Any, content: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(content[::2], content[1::2], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(content)
    else:
        container.extend(content)


def _is_writable(tensor: Tensor) -> bool:
    return storage_of(tensor) is not None and not (tensor.is_meta or tensor.is_inference() or overlaps(tensor))
