"""Look inside a sample or a batch: any nesting of tensors, arrays, numbers, containers and plain objects."""

import hashlib
import operator
import pickle
import uuid
from collections import UserString
from collections.abc import Iterator, Mapping, Sequence
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch

from goldens.numerics.summary import dtype_name
from goldens.run.trees import Children, attributes_of, children_of, map_children, walk

_ARRAYS = (torch.Tensor, np.ndarray, np.generic)
_GLIMPSED = 64
_PHRASE, _MOST_PHRASES = 8, 64

Glimpse = dict[str, np.ndarray]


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
        elif not isinstance(node, Sequence) and not (isinstance(node, np.ndarray) and node.dtype == object):
            found.append(Trait("keys", path, f"keys {', '.join(sorted(dict(fields))) or '(none)'}"))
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


def field_digests(sample: Any) -> dict[str, bytes]:
    return {path: digest(leaf) for path, leaf in _leaves(sample)}


def phrases(sample: Any) -> set[int]:
    """Hashes of some runs of tokens in a sample, by which a text is known wherever it has been packed."""
    found: set[int] = set()
    for _, leaf in _leaves(sample):
        values = _values(leaf)
        if values is not None and values.dtype.kind in "iu" and values.ndim == 1 and len(values) >= _PHRASE:
            factors = np.random.default_rng(0).integers(2**63, size=_PHRASE, dtype=np.uint64)
            hashes = np.lib.stride_tricks.sliding_window_view(values.astype(np.uint64), _PHRASE) @ factors
            found.update(np.unique(hashes)[:_MOST_PHRASES].tolist())
    return found


def glimpse(sample: Any) -> Glimpse:
    """Return a few numbers from each field of a sample, by its path."""
    found = {path: values.reshape(-1) for path, leaf in _leaves(sample) if (values := _values(leaf)) is not None}
    return {path: flat[:: max(1, len(flat) // _GLIMPSED)].real.astype(np.float64) for path, flat in found.items()}


def is_distinctive(sample: Any) -> bool:
    """Say whether two copies of this sample suggest a fault. Labels and constant arrays repeat in healthy data."""
    arrays = (_values(leaf) for _, leaf in _leaves(sample))
    return any(values is not None and values.size > 1 and (values != values.flat[0]).any() for values in arrays)


def to_device(batch: Any, device: torch.device) -> Any:
    """Start copying every tensor to `device`, keeping the types of the containers."""
    if isinstance(batch, torch.Tensor):
        return batch.to(device, non_blocking=device.type == "cuda")
    if not isinstance(batch, Mapping | Sequence) and callable(getattr(batch, "to", None)):
        return batch.to(device)
    return map_children(lambda _, child: to_device(child, device), batch, _children(batch) or [])


def _walk(sample: Any) -> Iterator[tuple[str, Any, Children | None]]:
    return walk(sample, open_node=_fields, child_path=operator.add)


def _leaves(sample: Any) -> Iterator[tuple[str, Any]]:
    return ((path, node) for path, node, fields in _walk(sample) if fields is None)


def _fields(node: Any) -> Children | None:
    """Return a node's children under the Python expressions that reach them, such as `['x']` and `.image`."""
    if isinstance(node, np.ndarray) and node.dtype.names:
        node = {name: node[name] for name in node.dtype.names}
    elif isinstance(node, np.ndarray) and node.dtype == object:
        node = list(node.flat)
    children = None if isinstance(node, _ARRAYS) else _children(node)
    if children is None:
        return None
    if isinstance(node, Mapping):
        return [(f"[{key!r}]", child) for key, child in children]
    if not isinstance(node, Sequence):
        return [(f".{name}", child) for name, child in children]
    if children and not isinstance(node, tuple) and all(isinstance(item, int | float) for item in node):
        return None  # A list of numbers is one array.
    return [(f"[{index}]", child) for index, child in enumerate(node)]


def _children(node: Any) -> Children | None:
    """Open a container, or a plain object that holds arrays."""
    children = children_of(node)
    if children is not None or hasattr(node, "__array__"):
        return children
    attributes = attributes_of(node, private=True)
    return list(attributes.items()) if any(isinstance(value, _ARRAYS) for value in attributes.values()) else None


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
    if isinstance(leaf, str | bytes | bytearray | UserString):
        return None
    if isinstance(leaf, int | float | complex | Sequence) or hasattr(leaf, "__array__"):
        values = np.asarray(leaf)
        return values if values.dtype.kind in "biufc" else None
    return None


def _dtype_name(leaf: Any) -> str:
    if isinstance(leaf, torch.Tensor):
        return dtype_name(leaf.dtype)
    if leaf is None:
        return "None"
    if isinstance(leaf, str | bytes) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind in "SU"):
        return "text"
    values = _values(leaf)
    # Classes are not told apart: a JPEG and a PNG open as different ones.
    return "object" if values is None else values.dtype.name
