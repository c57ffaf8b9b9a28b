"""Lays a golden out as HDF5. Equal goldens give equal bytes."""

import hashlib
import io
import json
import math
import re
from typing import Any

import numpy as np

from goldens.judge.golden import Golden
from goldens.numerics.segment_error import SegmentError
from goldens.numerics.summary import UNBOUNDED
from goldens.spec.keys import Key
from goldens.spec.options import RecordedOptions
from goldens.store import seal
from goldens.store.format_4 import OPTIONAL_RULES
from goldens.tolerance.segments import RecordedSegments


def dataset_path(key: Key) -> str:
    """`grad head.weight` is /grad/head.weight. What HDF5 reserves is percent-escaped."""
    kind, name = key.kind, key.name
    escaped = re.sub(r"[%/\x00-\x1f\ud800-\udfff]|^\.", lambda match: f"%{ord(match[0]):02X}", name)
    if len(escaped) > 1000:
        escaped = f"{escaped[:200]}%{hashlib.sha256(escaped.encode()).hexdigest()}"
    return f"{kind}/{escaped or '%'}"


def encode(golden: Golden) -> bytes:
    import h5py  # Only writing needs it, and a check should not pay for the import.

    sketches = [s.values for s in golden.tensors.values() if s.buckets and s.values is not None]
    table = [[tolerances.get(key, UNBOUNDED) for key in golden.tensors] for tolerances in golden.tolerances.values()]
    arrays = {
        dataset_path(key): s.values for key, s in golden.tensors.items() if not s.buckets and s.values is not None
    }
    arrays |= {"sketches": np.concatenate([np.empty(0), *sketches]), "tolerances": np.array(table, dtype=np.float64)}
    arrays["fingerprints"] = golden.fingerprints.astype(np.float64)
    buffer = io.BytesIO()
    with h5py.File(buffer, "w", libver=("earliest", "v108"), userblock_size=seal.SIZE, track_order=False) as file:

        def add(path: str, array: np.ndarray) -> int:
            little = array.astype(array.dtype.newbyteorder("<"), copy=False)
            dataset = file.create_dataset(path, data=little, track_times=False, track_order=False)
            return dataset.id.get_offset() if array.size else 0

        offsets = {path: add(path, arrays[path]) for path in sorted(arrays)}
        index = json.dumps(_index(golden, offsets), separators=(",", ":")).encode("ascii")
        index_offset = add("index", np.array(index))
    return seal.seal(buffer.getvalue(), index_offset, len(index))


def _segments(segments: RecordedSegments) -> dict[str, Any]:
    def rows(errors: dict[str, SegmentError]) -> dict[str, list[float | None]]:
        return {name: [value if value < math.inf else None for value in error] for name, error in errors.items()}

    return vars(segments) | {"errors": rows(segments.errors), "own": rows(segments.own)}


def _index(golden: Golden, offsets: dict[str, int]) -> dict[str, Any]:
    rows, next_sketch = [], offsets["sketches"]
    for key, summary in golden.tensors.items():
        place = None
        if summary.values is not None:
            offset = next_sketch if summary.buckets else offsets[dataset_path(key)]
            next_sketch += 8 * summary.buckets
            place = [offset, summary.values.dtype.str[1:], summary.buckets]
        non_finite = list(summary.non_finite) if any(summary.non_finite) else None
        rows.append([key, summary.shape, summary.dtype, place, summary.norm, non_finite])
    defaults = vars(RecordedOptions())
    rules = {name: value for name, value in vars(golden.rules).items() if name not in OPTIONAL_RULES or value}
    return {
        "name": golden.name,
        "torch_version": golden.torch_version,
        "device": golden.device,
        "options": {name: value for name, value in vars(golden.options).items() if value != defaults[name]},
        "rules": rules | {"kept": sorted(golden.rules.kept or ())},
        "writes": golden.writes,
        "libraries": golden.libraries,
        "excused": golden.excused,
        "truth": golden.truth,
        "ties": golden.ties,
        "draws": golden.draws,
        "lanes": golden.precisions,
        "impossible": golden.impossible,
        "output_dtypes": golden.output_dtypes,
        "timings": golden.timings,
        "notes": golden.notes,
        "model_ran": golden.model_ran,
        "steps": {column: _segments(each) for column, each in golden.segments.items()},
        "fingerprints": {"offset": offsets["fingerprints"], "count": len(golden.fingerprints)},
        "renames": golden.renames,
        "blueprint": golden.blueprint and vars(golden.blueprint),
        **({"autocast": golden.autocast} if golden.autocast else {}),
        "tolerances": {"offset": offsets["tolerances"], "columns": list(golden.tolerances)},
        "tensors": rows,
    }
