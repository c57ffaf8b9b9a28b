"""Undoes what a rehearsal of a model did to its state."""

from collections.abc import Iterable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from goldens.base.torch_private import without_modes
from goldens.capture.strides import overlaps

_DEPTH = 5
"""How far below a module state is looked for. A key-value cache keeps tensors in objects, in a list, in an object."""


class Snapshot:
    """The state of some modules, without that of their children, and of the arguments that they are called with.

    That is their parameters, buffers and attributes, and what the lists, dicts and plain objects among these hold.
    """

    def __init__(self, modules: Iterable[nn.Module], arguments: object) -> None:
        self._containers: list[tuple[Any, list[Any]]] = []
        self._tensors: list[tuple[Tensor, Tensor, Tensor]] = []
        seen: set[int] = set()
        level = [arguments, *map(vars, modules)]
        with without_modes():
            for _ in range(_DEPTH):
                fresh = {id(value): value for value in level if id(value) not in seen}
                seen.update(fresh)
                level = [child for value in fresh.values() for child in self._keep(value)]
                if not level:
                    break

    def _keep(self, value: Any) -> Iterable[Any]:
        """Note what a value holds now, and return the values inside it."""
        if isinstance(value, Tensor):
            if _is_writable(value):  # The copy is kept on the CPU, since a GPU's memory is the scarcer.
                self._tensors.append((value, value.data, value.detach().to("cpu", copy=True)))
            return ()
        if isinstance(value, dict | list):
            self._containers.append((value, _content(value)))
            return value.values() if isinstance(value, dict) else value
        if isinstance(value, tuple):
            return value
        is_plain_object = hasattr(value, "__dict__") and not callable(value) and not isinstance(value, ModuleType)
        return self._keep(vars(value)) if is_plain_object else ()

    def restore(self) -> None:
        """Put it all back. Values return to the same addresses, which a CUDA graph may have recorded."""
        for container, content in self._containers:
            if list(map(id, _content(container))) != list(map(id, content)):
                container.clear()
                if isinstance(container, dict):
                    container.update(zip(content[::2], content[1::2], strict=True))
                else:
                    container.extend(content)
        with without_modes():
            for tensor, data, values in self._tensors:
                tensor.data = data.copy_(values)


def _content(container: dict[Any, Any] | list[Any]) -> list[Any]:
    """A list's items, or a dict's keys and values in turn."""
    return [part for item in container.items() for part in item] if isinstance(container, dict) else list(container)


def _is_writable(tensor: Tensor) -> bool:
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout is not torch.strided:
        return False
    return not (tensor.is_nested or tensor.is_meta or tensor.is_inference() or overlaps(tensor))
