"""Decodes format 1. docs/methods/format.md describes it."""

import math
from typing import Any

from goldens.judge.golden import Golden
from goldens.numerics.summary import ALL_FINITE, Gap, NonFinite, Summary
from goldens.spec import keys
from goldens.spec.keys import Key
from goldens.spec.lanes import FP32, FP64, Column, Precision
from goldens.spec.options import RecordedOptions
from goldens.spec.rules import Rules
from goldens.store import limits
from goldens.store.index import fits, parsed, read_array, require

_STORED_TYPES = ("f8", "f4", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8")
INDEX: dict[str, Any] = {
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


def decode(data: bytes, index: dict[str, Any]) -> Golden:
    require(fits(index, INDEX), "its index is malformed")
    rows, columns = index["tensors"], index["tolerances"]["columns"]
    require(len(rows) <= limits.MAX_TENSORS, f"it lists over {limits.MAX_TENSORS:,} tensors")
    require(len(columns) <= limits.MAX_LANES, f"it lists over {limits.MAX_LANES} lanes")
    tensors = dict(_entry(row, data) for row in rows)
    require(len(tensors) == len(rows), "it lists a tensor twice")
    stored = sum(summary.values.nbytes for summary in tensors.values() if summary.values is not None)
    require(stored <= len(data), "its tensors overlap")
    table = read_array(data, index["tolerances"]["offset"], "f8", (len(columns), len(rows), 2))
    require(bool((table >= 0).all()), "a tolerance is negative or NaN")
    tolerances = {
        parsed(Column.parse, column): dict(zip(tensors, map(Gap._make, row), strict=True))
        for column, row in zip(columns, table.tolist(), strict=True)
    }
    fields = {name: index[name] for name in ("name", "torch_version", "device", "ties", "draws", "timings", "notes")}
    golden = Golden(
        tensors=tensors,
        tolerances=tolerances,
        options=RecordedOptions(**index["options"]),
        truth=parsed(Precision, index["truth"]),
        precisions=[parsed(Precision, text) for text in index["lanes"]],
        impossible={parsed(Column.parse, text): why for text, why in index["impossible"].items()},
        output_dtypes={
            parsed(Precision, text): {parsed(Key.parse, key): dtype for key, dtype in dtypes.items()}
            for text, dtypes in index["output_dtypes"].items()
        },
        model_ran=not any(note.startswith("recorded without ") for note in index["notes"]),
        rules=Rules(1, kept=frozenset()),
        format=1,
        **fields,
    )
    _check_consistent(golden)
    return golden


def _are_counts(values: Any, most: int) -> bool:
    return type(values) is list and len(values) <= most and all(map(_is_count, values))


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _entry(row: Any, data: bytes) -> tuple[Key, Summary]:
    require(type(row) is list and len(row) == 6, "a tensor's entry is malformed")
    key, shape, dtype, place, norm, non_finite = row
    require(type(key) is str and type(dtype) is str, "a tensor's name is malformed")
    key = parsed(Key.parse, key)
    require(shape is None or _are_counts(shape, limits.MAX_DIMENSIONS), "a tensor's shape is malformed")
    require(type(norm) is float and norm >= 0, "a tensor's norm is malformed")
    require(non_finite is None or (_are_counts(non_finite, 4) and len(non_finite) == 4), "a count is malformed")
    if place is None:
        require(shape is None or key.kind in keys.SETUP, "a result has no values")
        return key, Summary(None if shape is None else tuple(shape), dtype)
    require(shape is not None and type(place) is list and len(place) == 3, "a tensor's place is malformed")
    offset, stored, buckets = place
    require(_is_count(offset) and _is_count(buckets) and stored in _STORED_TYPES, "a tensor's place is malformed")
    require(buckets in (0, 16, 256) and (stored == "f8" or not buckets), "a sketch is malformed")
    whole = (*shape, 2) if dtype.startswith("complex") else tuple(shape)
    values = read_array(data, offset, stored, (buckets,) if buckets else whole)
    return key, Summary(
        tuple(shape), dtype, values, buckets, norm, NonFinite(*non_finite) if non_finite else ALL_FINITE
    )


def _check_consistent(golden: Golden) -> None:
    require(golden.truth in (FP64, FP32), "its truth is neither fp64 nor fp32")
    require({golden.truth, *golden.precisions} <= golden.tolerances.keys(), "a lane has no tolerances")
    require(all(d.keys() <= golden.tensors.keys() for d in golden.output_dtypes.values()), "an output is missing")
    require(all(1 <= factor < math.inf for factor in golden.options.widen.values()), "a widening is malformed")
    ratios = [ratio for rows in golden.timings.values() for ratio in rows.values()]
    require(all(len(r) == 3 and all(0 < x < math.inf for x in r) for r in ratios), "a timing is malformed")
