"""Walk nested values, such as a model's inputs and outputs or a dataset's samples, and name what is inside."""

import copy
import dataclasses
import enum
import numbers
from collections import UserString
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from logging import Logger
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

Children = list[tuple[Any, Any]]
"""The keys and values directly inside a container."""
SCALARS = frozenset({type(None), bool, int, float, str})


def children_of(value: Any) -> Children | None:
    """Return the children of a mapping, dataclass, sequence or nested tensor, and None for anything else."""
    # These are the commonest nodes by far, and the tests below are slow.
    if type(value) in SCALARS or (type(value) is Tensor and not value.is_nested):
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
    if type(value) in SCALARS or isinstance(value, nn.Module | type | ModuleType | Logger | enum.Enum):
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


def _values_inside(value: Any, path: str, seen: set[int], private: bool) -> Iterator[tuple[str, Any]]:
    """Yield the tensors in an object such as a key-value cache. Its counts and settings are ignored.

    With `private`, that includes its arrays, its private attributes and the floats in its own public ones.
    """
    if id(value) in seen:
        return
    is_outermost = not seen
    seen.add(id(value))
    for attribute, child in attributes_of(value, private).items():
        if private and is_outermost and isinstance(child, float | np.number) and not attribute.startswith("_"):
            yield _child_path(path, attribute), child
        for name, leaf in leaves(child, _child_path(path, attribute)):
            if isinstance(leaf, Tensor) or (private and isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc"):
                yield name, leaf
            else:
                yield from _values_inside(leaf, name, seen, private)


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


def flatten(tree: Any, private: bool = True) -> tuple[dict[str, Tensor | None], dict[str, str]]:
    """Return every value in a tree as a tensor or None, and the type of each object that could not be opened.

    Without `private`, as before version 3 of the rules, only an object's public tensors are found.
    """
    found: dict[str, Tensor | None] = {}
    opaque: dict[str, str] = {}
    for path, leaf in leaves(tree):
        tensor = _as_tensor(leaf)
        if tensor is not None or leaf is None:
            found[path] = tensor
        elif inside := dict(_values_inside(leaf, path, set(), private)):
            found |= {name: _as_tensor(value) for name, value in inside.items()}
        else:
            opaque[path] = type(leaf).__name__
    return found, opaque


def tensors_of(tree: Any, private: bool = True) -> dict[str, Tensor]:
    """The tensors in a tree by name, without the numbers, texts and arrays among them."""
    found: dict[str, Tensor] = {}
    map_tensors(found.setdefault, tree, private=private)
    return found


def map_tensors(
    convert: Callable[[str, Tensor], Any],
    value: Any,
    path: str = "",
    private: bool = True,
    parents: tuple[int, ...] = (),
) -> Any:
    """Return a tree with each tensor replaced by `convert(name, tensor)`. The names are those of `flatten`."""
    if isinstance(value, Tensor):
        return convert(path, value)
    if id(value) in parents:
        return value
    children = children_of(value)
    if children is None:
        if next(_values_inside(value, path, set(), private), None) is None:
            return value
        children = list(attributes_of(value, private).items())

    def mapped(key: Any, child: Any) -> Any:
        return map_tensors(convert, child, _child_path(path, key), private, (*parents, id(value)))

    return map_children(mapped, value, children)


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
