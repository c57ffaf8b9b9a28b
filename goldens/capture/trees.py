"""Walk nested values, such as a model's inputs and outputs or a dataset's samples, and name what is inside."""

import copy
import dataclasses
import enum
import numbers
from collections import UserString
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

Children = list[tuple[Any, Any]]
"""The keys and values directly inside a container."""
_SCALARS = frozenset({type(None), bool, int, float, str})


def children_of(value: Any) -> Children | None:
    """Return the children of a mapping, dataclass, sequence or nested tensor, and None for anything else."""
    # These are the commonest nodes by far, and the tests below are slow.
    if type(value) in _SCALARS or (type(value) is Tensor and not value.is_nested):
        return None
    if isinstance(value, Mapping):
        return list(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return list(zip(value._fields, value, strict=True))
    if isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray | UserString):
        return list(enumerate(value))
    if isinstance(value, Tensor) and value.is_nested:
        return list(enumerate(value.unbind()))
    return None


def attributes_of(value: Any, private: bool = False) -> dict[str, Any]:
    """Return a plain object's attributes, slots included. Modules and classes are never opened."""
    if isinstance(value, nn.Module | type | ModuleType):
        return {}
    slots = [slot for owner in type(value).__mro__ for slot in getattr(owner, "__slots__", ())]
    found = {slot: getattr(value, slot) for slot in slots if hasattr(value, slot)} | getattr(value, "__dict__", {})
    return {name: child for name, child in found.items() if not name.startswith("__" if private else "_")}


def _child_path(path: str, key: object) -> str:
    # Goldens store these names, so they never change. Quoting keeps {"a.b": x} apart from {"a": {"b": x}}.
    part = key if isinstance(key, str) and key.isidentifier() else repr(key)
    return f"{path}.{part}" if path else part


def walk(
    value: Any,
    path: str = "",
    open_node: Callable[[Any], Children | None] = children_of,
    child_path: Callable[[str, Any], str] = _child_path,
    parents: tuple[int, ...] = (),
) -> Iterator[tuple[str, Any, Children | None]]:
    """Yield each node's path, the node and its children, parents first. A leaf's children are None.

    `open_node` decides what is a container, and `child_path` how paths are spelled. A container that holds itself is
    visited once.
    """
    if id(value) not in parents:
        children = open_node(value)
        yield path, value, children
        for key, child in children or ():
            yield from walk(child, child_path(path, key), open_node, child_path, (*parents, id(value)))


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the path and the value of everything in a tree that is not a container."""
    return ((name, node) for name, node, children in walk(value, path) if children is None)


def _tensors_inside(value: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors in an object such as a key-value cache. Its other attributes are ignored."""
    if id(value) not in seen:
        seen.add(id(value))
        for name, leaf in leaves(attributes_of(value), path):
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
    """Return every value in a tree as a tensor or None, and the type of each object that could not be opened."""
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
    """Return a tree with each tensor replaced by `convert(name, tensor)`. The names are those of `flatten`."""
    if isinstance(value, Tensor):
        return convert(path, value)
    children = children_of(value)
    if children is None:
        if next(_tensors_inside(value, path, set()), None) is None:
            return value
        children = list(attributes_of(value).items())
    return map_children(lambda key, child: map_tensors(convert, child, _child_path(path, key)), value, children)


def map_children(convert: Callable[[Any, Any], Any], value: Any, children: Children) -> Any:
    """Return a container of the same type, with each child replaced by `convert(key, child)`.

    `value` is never changed. It is returned as it is if no child was replaced.
    """
    converted = {key: convert(key, child) for key, child in children}
    if isinstance(value, nn.utils.rnn.PackedSequence):  # torch refuses these on any device but the CPU.
        converted["batch_sizes"] = value.batch_sizes
    if all(converted[key] is child for key, child in children):
        return value
    if isinstance(value, Sequence):
        kind: Any = type(value)
        return kind(*converted.values()) if hasattr(value, "_fields") else kind(converted.values())
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return converted
    result = copy.copy(value)
    for key, child in converted.items():
        if isinstance(result, MutableMapping):
            result[key] = child
        else:
            object.__setattr__(result, key, child)
    return result
