"""Reads a golden from its bytes.

The index gives each dataset's offset, so the HDF5 library never parses a file: it can crash or hang on a malformed
one, follows external links, and reads a virtual dataset with no source as zeros.
"""

import json
import math
import re
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from goldens.base.errors import DamagedGolden
from goldens.judge.golden import Golden
from goldens.numerics.summary import Gap, NonFinite, Summary
from goldens.spec import keys
from goldens.spec.keys import Key
from goldens.spec.lanes import FP32, FP64, Column, Precision
from goldens.spec.options import RecordedOptions
from goldens.store import limits, seal

T = TypeVar("T")

_STORED_TYPES = ("f8", "f4", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8")
# A type, a one-item list for "list of", a tuple for "one of", {str: x} for "dict of", or a dict of required fields.
_INDEX = {
    "name": str,
    "torch_version": str,
    "device": str,
    "options": {
        "train": bool,
        "weights": str,
        "gradients": str,
        "seed": int,
        "widen": {str: float},
        "allow": [str],
        "budget": (int, type(None)),
        "reference": bool,
    },
    "truth": str,
    "ties": [[str]],
    "draws": bool,
    "lanes": [str],
    "impossible": {str: str},
    "output_dtypes": {str: {str: str}},
    "timings": {str: {str: [float]}},
    "notes": [str],
    "tolerances": {"offset": int, "columns": [str]},
    "tensors": list,
}


def decode(data: bytes) -> Golden:
    index = _index(data)
    rows, columns = index["tensors"], index["tolerances"]["columns"]
    _require(len(rows) <= limits.MAX_TENSORS, f"it lists over {limits.MAX_TENSORS:,} tensors")
    _require(len(columns) <= limits.MAX_LANES, f"it lists over {limits.MAX_LANES} lanes")
    tensors = dict(_entry(row, data) for row in rows)
    _require(len(tensors) == len(rows), "it lists a tensor twice")
    stored = sum(summary.values.nbytes for summary in tensors.values() if summary.values is not None)
    _require(stored <= len(data), "its tensors overlap")
    table = _array(data, index["tolerances"]["offset"], "f8", (len(columns), len(rows), 2))
    _require(bool((table >= 0).all()), "a tolerance is negative or NaN")
    bounds = {
        _parsed(Column.parse, column): dict(zip(tensors, map(Gap._make, row), strict=True))
        for column, row in zip(columns, table.tolist(), strict=True)
    }
    fields = {name: index[name] for name in ("name", "torch_version", "device", "ties", "draws", "timings", "notes")}
    golden = Golden(
        tensors=tensors,
        bounds=bounds,
        options=RecordedOptions(**index["options"]),
        truth=_parsed(Precision, index["truth"]),
        precisions=[_parsed(Precision, text) for text in index["lanes"]],
        impossible={_parsed(Precision, text): why for text, why in index["impossible"].items()},
        output_dtypes={
            _parsed(Precision, text): {_parsed(Key.parse, key): dtype for key, dtype in dtypes.items()}
            for text, dtypes in index["output_dtypes"].items()
        },
        **fields,
    )
    _check_consistent(golden)
    return golden


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise DamagedGolden(f"is not a valid golden: {problem}. {seal.RESTORE}")


def _parsed(parse: Callable[[str], T], text: str) -> T:
    try:
        return parse(text)
    except ValueError:
        raise DamagedGolden(
            f"is not a valid golden: it lists an unknown lane or kind of tensor. {seal.RESTORE}"
        ) from None


def _index(data: bytes) -> dict[str, Any]:
    offset, length = seal.unseal(data)
    _require(length <= limits.MAX_INDEX_BYTES, f"its index is over {limits.MAX_INDEX_BYTES:,} bytes")
    _require(seal.SIZE <= offset <= len(data) - length, "its index lies outside the file")
    text = data[offset : offset + length]
    _require(_depth(text) <= limits.MAX_INDEX_DEPTH, f"its index nests deeper than {limits.MAX_INDEX_DEPTH}")
    try:
        index = json.loads(text.decode("ascii"))
    except ValueError:
        index = None
    _require(_fits(index, _INDEX), "its index is malformed")
    return index


def _depth(text: bytes) -> int:
    outside_strings = b"".join(re.sub(rb"\\.", b"", text).split(b'"')[::2])
    codes = np.frombuffer(outside_strings, dtype=np.uint8) | 0x20  # [ and ] become { and }.
    steps = (codes == ord("{")).astype(np.int8) - (codes == ord("}"))
    return int(steps.cumsum(dtype=np.int32).max(initial=0))


def _fits(value: Any, form: Any) -> bool:
    if isinstance(form, type):
        return type(value) is form
    if isinstance(form, tuple):
        return type(value) in form
    if isinstance(form, list):
        return type(value) is list and all(_fits(item, form[0]) for item in value)
    if type(value) is not dict:
        return False
    if str in form:
        return all(_fits(item, form[str]) for item in value.values())
    return value.keys() == form.keys() and all(_fits(value[name], form[name]) for name in form)


def _are_counts(values: Any, most: int) -> bool:
    return type(values) is list and len(values) <= most and all(type(n) is int and 0 <= n < 2**63 for n in values)


def _entry(row: Any, data: bytes) -> tuple[Key, Summary]:
    _require(type(row) is list and len(row) == 6, "a tensor's entry is malformed")
    key, shape, dtype, place, norm, non_finite = row
    _require(type(key) is str and type(dtype) is str, "a tensor's name is malformed")
    key = _parsed(Key.parse, key)
    _require(shape is None or _are_counts(shape, limits.MAX_DIMENSIONS), "a tensor's shape is malformed")
    _require(type(norm) is float and norm >= 0, "a tensor's norm is malformed")
    _require(non_finite is None or (_are_counts(non_finite, 4) and len(non_finite) == 4), "a count is malformed")
    if place is None:
        _require(shape is None or key.kind in keys.SETUP, "a result has no values")
        return key, Summary(None if shape is None else tuple(shape), dtype)
    _require(shape is not None and type(place) is list and len(place) == 3, "a tensor's place is malformed")
    offset, stored, buckets = place
    _require(_are_counts([offset, buckets], 2) and stored in _STORED_TYPES, "a tensor's place is malformed")
    _require(buckets in (0, 16, 256) and (stored == "f8" or not buckets), "a sketch is malformed")
    whole = (*shape, 2) if dtype.startswith("complex") else tuple(shape)
    values = _array(data, offset, stored, (buckets,) if buckets else whole)
    return key, Summary(tuple(shape), dtype, values, buckets, norm, NonFinite(*non_finite or ()))


def _array(data: bytes, offset: int, stored: str, shape: tuple[int, ...]) -> np.ndarray:
    dtype, count = np.dtype("<" + stored), math.prod(shape)
    _require(math.prod(size or 1 for size in shape) < 2**56, "a tensor is too large")
    if not count:
        return np.empty(shape, dtype)
    _require(seal.SIZE <= offset <= len(data) - count * dtype.itemsize, "a tensor lies outside the file")
    return np.frombuffer(data, dtype, count, offset).reshape(shape)


def _check_consistent(golden: Golden) -> None:
    _require(golden.truth in (FP64, FP32), "its truth is neither fp64 nor fp32")
    _require({golden.truth, *golden.precisions} <= golden.bounds.keys(), "a lane has no tolerances")
    _require(all(d.keys() <= golden.tensors.keys() for d in golden.output_dtypes.values()), "an output is missing")
    _require(all(1 <= factor < math.inf for factor in golden.options.widen.values()), "a widening is malformed")
    ratios = [ratio for rows in golden.timings.values() for ratio in rows.values()]
    _require(all(len(r) == 3 and all(0 < x < math.inf for x in r) for r in ratios), "a timing is malformed")
