"""Finds the modules and the collections of tensors that a running loop can reach from its variables."""

import re
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from types import CellType, CodeType, FrameType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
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
    """The local variables of the functions between a loop's caller and the optimiser.

    With `loose`, NumPy arrays count as tensors, and the members of a collection are also given one by one.
    """

    def __init__(self, caller: CodeType, loose: bool) -> None:
        self._caller, self._loose = caller, loose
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
            inside = _inside(value) + (_in_slots(value) if self._loose else [])
            if self._is_tensor(value) or issubclass(type(value), nn.Module):
                yield value
            elif issubclass(type(value), dict | list | tuple) and any(map(self._is_tensor, inside)):
                yield value
                if not self._loose or len(inside) > _LONGEST:
                    inside = [each for each in inside if not self._is_tensor(each)]
            is_data = type(value) in (dict, list, tuple, deque) and len(inside) > _LONGEST
            if depth < _DEEPEST and not is_data:
                waiting.extend((each, depth + 1) for each in inside)

    def _is_tensor(self, value: object) -> bool:
        # isinstance() would ask a proxy for its class.
        return issubclass(type(value), (Tensor, np.ndarray) if self._loose else Tensor)


def _is_machinery(module_name: object) -> bool:
    return is_machinery(module_name) or _OTHER_MACHINERY.match(str(module_name)) is not None


def _in_slots(value: Any) -> list[Any]:
    found = []
    for owner in type(value).__mro__:
        if "__slots__" in vars(owner) and not _is_machinery(owner.__module__):
            for slot in vars(owner).values():
                if type(slot) is MemberDescriptorType:
                    with suppress(AttributeError):  # It is not set yet.
                        found.append(slot.__get__(value))
    return found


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
