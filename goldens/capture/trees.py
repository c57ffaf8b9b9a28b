"""Opens nested inputs and outputs into named values."""

import copy
import dataclasses
import enum
import numbers
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


def _child_path(path: str, key: object) -> str:
    # Quoting keeps {"a.b": x} apart from {"a": {"b": x}}, and "0" from 0.
    part = key if isinstance(key, str) and key.isidentifier() else repr(key)
    return f"{path}.{part}" if path else part


def _items(value: Any) -> list[tuple[Any, Any]] | None:
    """A container's children, or None for anything else."""
    if isinstance(value, Mapping):
        return list(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return list(zip(value._fields, value, strict=True))
    if isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray):
        return list(enumerate(value))
    if isinstance(value, Tensor) and value.is_nested:
        return list(enumerate(value.unbind()))
    return None


def leaves(value: Any, path: str = "", parents: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    items = _items(value)
    if items is None:
        yield path, value
    elif id(value) not in parents:
        for key, child in items:
            yield from leaves(child, _child_path(path, key), (*parents, id(value)))


def _attributes(value: Any) -> dict[str, Any]:
    if isinstance(value, nn.Module | type | ModuleType):
        return {}
    slots = [slot for owner in type(value).__mro__ for slot in getattr(owner, "__slots__", ())]
    found = {slot: getattr(value, slot) for slot in slots if hasattr(value, slot)} | getattr(value, "__dict__", {})
    return {name: child for name, child in found.items() if not name.startswith("_")}


def _tensors_inside(value: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Tensor]]:
    """The tensors in an object such as a key-value cache. Its other attributes are bookkeeping."""
    if id(value) not in seen:
        seen.add(id(value))
        for name, leaf in leaves(_attributes(value), path):
            if isinstance(leaf, Tensor):
                yield name, leaf
            else:
                yield from _tensors_inside(leaf, name, seen)


def _as_tensor(value: Any) -> Tensor | None:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, enum.Enum | torch.dtype) or (type(value) is int and not -(2**63) <= value < 2**63):
        value = str(value)
    if isinstance(value, str):
        value = value.encode("utf-8", "surrogatepass")
    if isinstance(value, bytes | bytearray):
        value = np.frombuffer(value, dtype=np.uint8)
    if isinstance(value, numbers.Number | np.generic | np.ndarray):
        array = np.array(value, order="C")
        if array.dtype.kind in "biufc":
            return torch.from_numpy(array.astype(array.dtype.newbyteorder("=")))
    return None


def flatten(tree: Any) -> tuple[dict[str, Tensor | None], dict[str, str]]:
    """Every value in a tree as a tensor or None, and the type of each object that could not be opened."""
    found: dict[str, Tensor | None] = {}
    opaque: dict[str, str] = {}
    for path, leaf in leaves(tree):
        tensor = _as_tensor(leaf)
        if tensor is not None or leaf is None:
            found[path] = tensor
        elif inside := dict(_tensors_inside(leaf, path, set())):
            found.update(inside)
        else:
            opaque[path] = type(leaf).__name__
    return found, opaque


def map_tensors(convert: Callable[[str, Tensor], Any], value: Any, path: str = "") -> Any:
    """A copy of a tree with each tensor converted, under the names that `flatten` gives."""
    if isinstance(value, Tensor):
        return convert(path, value)
    items = _items(value)
    if items is None:
        if next(_tensors_inside(value, path, set()), None) is None:
            return value
        items = list(_attributes(value).items())
    children = {key: map_tensors(convert, child, _child_path(path, key)) for key, child in items}
    if isinstance(value, nn.utils.rnn.PackedSequence):  # torch refuses these on any device but the CPU.
        children["batch_sizes"] = value.batch_sizes
    if all(children[key] is child for key, child in items):
        return value
    if isinstance(value, Sequence):
        kind: Any = type(value)
        return kind(*children.values()) if hasattr(value, "_fields") else kind(children.values())
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return children
    result = copy.copy(value)
    for key, child in children.items():
        if isinstance(result, MutableMapping):
            result[key] = child
        else:
            object.__setattr__(result, key, child)
    return result
