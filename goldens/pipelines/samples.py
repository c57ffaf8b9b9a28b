"""Look inside a sample or a batch: any nesting of tensors, arrays, numbers, containers and plain objects."""

import copy
import dataclasses
import hashlib
import pickle
import uuid
from collections.abc import Iterator, Mapping, MutableMapping
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch

_ARRAYS = (torch.Tensor, np.ndarray, np.generic)


class Trait(NamedTuple):
    """Something that every sample should share: the "keys" or the "dtypes" at one path."""

    check: str
    path: str
    value: str


def traits(sample: Any, count_fields: bool = True) -> list[Trait]:
    """List a sample's keys and dtypes. Lengths are left out, except the number of fields in an outer tuple."""
    found = []
    if count_fields and isinstance(sample, tuple) and not all(isinstance(item, Number | str) for item in sample):
        found.append(Trait("keys", " (a tuple)", f"{len(sample)} fields"))
    for path, node, fields in _walk(sample):
        if fields is None:
            found.append(Trait("dtypes", path, _dtype_name(node)))
        elif not isinstance(node, list | tuple):
            found.append(Trait("keys", path, f"keys {', '.join(sorted(fields)) or '(none)'}"))
    return found


def find_nan(sample: Any) -> str | None:
    """Say where the first NaN is."""
    for path, leaf in _leaves(sample):
        values = _values(leaf)
        if values is not None and values.dtype.kind in "fc" and (nan := np.isnan(values)).any():
            if values.ndim == 0:
                return f"at {path or 'its only value'}"
            first = [int(index) for index in np.unravel_index(nan.argmax(), nan.shape)]
            return f"in {nan.sum()} of {nan.size} values, first at {path}{first}"
    return None


def digest(sample: Any) -> bytes:
    """Return equal bytes for equal contents. A sample that cannot be read equals no other."""
    result = hashlib.sha256()
    for path, leaf in _leaves(sample):
        values = _values(leaf)
        if values is not None:
            result.update(f"{path} {values.dtype} {values.shape}".encode() + values.tobytes())
        if values is None or getattr(leaf, "layout", torch.strided) != torch.strided:
            try:
                result.update(path.encode() + pickle.dumps(leaf))
            except Exception:
                return uuid.uuid4().bytes
    return result.digest()


def is_distinctive(sample: Any) -> bool:
    """Whether meeting this sample twice is telling. Labels and arrays filled with one value recur by nature."""
    arrays = (_values(leaf) for _, leaf in _leaves(sample))
    return any(values is not None and values.size > 1 and (values != values.flat[0]).any() for values in arrays)


def to_device(batch: Any, device: torch.device) -> Any:
    """Start copying every tensor to `device`, keeping the types of the containers."""
    if isinstance(batch, torch.Tensor):
        return batch.to(device, non_blocking=device.type == "cuda")
    if isinstance(batch, MutableMapping):
        batch = copy.copy(batch)
        for key in list(batch):
            batch[key] = to_device(batch[key], device)
    elif isinstance(batch, Mapping):
        batch = {key: to_device(value, device) for key, value in batch.items()}
    elif isinstance(batch, list | tuple):
        items = [to_device(item, device) for item in batch]
        batch = type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    elif callable(getattr(batch, "to", None)):
        batch = batch.to(device)
    elif attributes := _attributes(batch):
        batch = copy.copy(batch)
        for name, value in attributes.items():
            object.__setattr__(batch, name, to_device(value, device))
    return batch


def _leaves(sample: Any) -> Iterator[tuple[str, Any]]:
    return ((path, node) for path, node, fields in _walk(sample) if fields is None)


def _walk(node: Any, path: str = "", parents: tuple[int, ...] = ()) -> Iterator[tuple[str, Any, dict[str, Any] | None]]:
    if id(node) in parents:
        return
    fields = _fields(node)
    yield path, node, fields
    for step, child in (fields or {}).items():
        yield from _walk(child, path + step, (*parents, id(node)))


def _fields(node: Any) -> dict[str, Any] | None:
    """Map each step of a path to the child there, or return None for a leaf."""
    if isinstance(node, np.ndarray) and node.dtype.names:
        return {f"[{name!r}]": node[name] for name in node.dtype.names}
    if isinstance(node, np.ndarray) and node.dtype == object:
        node = list(node.flat)
    if isinstance(node, Mapping):
        return {f"[{key!r}]": value for key, value in node.items()}
    if isinstance(node, list) and node and all(isinstance(item, int | float) for item in node):
        return None
    if isinstance(node, list | tuple):
        return {f"[{index}]": item for index, item in enumerate(node)}
    return {f".{name}": value for name, value in _attributes(node).items()} or None


def _attributes(node: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name, None) for field in dataclasses.fields(node)}
    attributes = {} if isinstance(node, _ARRAYS) or hasattr(node, "__array__") else getattr(node, "__dict__", {})
    return dict(attributes) if any(isinstance(value, _ARRAYS) for value in attributes.values()) else {}


def _values(leaf: Any) -> np.ndarray | None:
    if isinstance(leaf, torch.Tensor):
        leaf = leaf.detach().cpu()
        if leaf.is_nested:
            leaf = torch.cat([part.flatten() for part in leaf.unbind()])
        elif leaf.layout != torch.strided:
            leaf = leaf.to_sparse_coo().coalesce().values()
        if leaf.is_quantized:
            leaf = leaf.dequantize()
        # NumPy has no bfloat16 or float8.
        narrow = leaf.is_floating_point() and leaf.element_size() < 4
        return (leaf.float() if narrow else leaf).numpy(force=True)
    if isinstance(leaf, int | float | complex | list) or hasattr(leaf, "__array__"):
        values = np.asarray(leaf)
        return values if values.dtype.kind in "biufc" else None
    return None


def _dtype_name(leaf: Any) -> str:
    if isinstance(leaf, torch.Tensor):
        return str(leaf.dtype).removeprefix("torch.")
    if leaf is None:
        return "None"
    if isinstance(leaf, str | bytes) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind in "SU"):
        return "text"
    values = _values(leaf)
    # Classes are not told apart: a JPEG and a PNG open as different ones.
    return "object" if values is None else values.dtype.name
