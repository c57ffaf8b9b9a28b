"""Finds the modules and the collections of tensors that a running loop can reach from its variables."""

import re
import sys
from collections import deque
from collections.abc import Iterator
from types import CellType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.optim.optimizer import Optimizer
from torch.utils.data import DataLoader, Dataset

from goldens.base.own_code import is_machinery

_DEEPEST = 6
"""A trainer's callback's averaged model is 4 steps from the trainer."""
_LONGEST = 64
"""A longer collection of anything but tensors is data."""
_OTHER_MACHINERY = re.compile(r"(torch\._\w+|unittest|_pytest|logging|threading)\b")
_CLOSED = (type(None), int, float, str, bytes, type, ModuleType, FrameType, DataLoader, Dataset)
_EMPTY_CELL = CellType()
_OF_ANY_MODULE = frozenset(vars(nn.Module()))


class Variables:
    """The local variables of the functions between a loop's caller and the optimiser."""

    def __init__(self, caller: CodeType) -> None:
        self._caller = caller
        self._frames: list[FrameType] = []

    def look(self) -> None:
        """Note the functions that are running. A frame that is held keeps its variables after it has returned."""
        self._frames = []
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame.f_code is not self._caller:
            if not _is_machinery(frame.f_globals.get("__name__")):
                self._frames.append(frame)
            frame = frame.f_back

    def forget(self) -> None:
        self._frames = []

    def holders(self) -> Iterator[Any]:
        """Each module, each dict, list or tuple with tensors in it, and each tensor on its own, nearest first."""
        roots = [value for frame in self._frames for value in frame.f_locals.values()]
        roots += [frame.f_globals.get(name) for frame in self._frames for name in frame.f_code.co_names]
        waiting, seen = deque((value, 0) for value in roots), {}
        while waiting:
            value, depth = waiting.popleft()
            if issubclass(type(value), _CLOSED) or id(value) in seen:
                continue
            seen[id(value)] = value
            inside = _inside(value)
            if issubclass(type(value), Tensor | nn.Module):
                yield value
            elif issubclass(type(value), dict | list | tuple) and any(map(_is_tensor, inside)):
                yield value
                inside = [each for each in inside if not _is_tensor(each)]
            is_data = type(value) in (dict, list, tuple, deque) and len(inside) > _LONGEST
            if depth < _DEEPEST and not is_data:
                waiting.extend((each, depth + 1) for each in inside)


def _is_tensor(value: object) -> bool:
    return issubclass(type(value), Tensor)  # isinstance() would ask a proxy for its class.


def _is_machinery(module_name: object) -> bool:
    return is_machinery(module_name) or _OTHER_MACHINERY.match(str(module_name)) is not None


def _inside(value: Any) -> list[Any]:
    """What an object holds. It runs none of the object's own code, which may be lazy or have effects."""
    kind = type(value)
    if issubclass(kind, dict):
        return list(dict.values(value))
    if issubclass(kind, list | tuple | deque):
        return list(value)
    if kind is MethodType:
        return [value.__self__]
    if kind is FunctionType:
        return [cell.cell_contents for cell in value.__closure__ or () if cell != _EMPTY_CELL]
    if issubclass(kind, Tensor) or _is_machinery(kind.__module__):
        return []
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return []
    if issubclass(kind, nn.Module):
        return [*value.children(), *(each for name, each in attributes.items() if name not in _OF_ANY_MODULE)]
    skipped = ("state", "param_groups") if issubclass(kind, Optimizer) else ()
    return [each for name, each in attributes.items() if name not in skipped]
