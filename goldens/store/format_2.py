"""Decodes format 2: format 1's fields, with optional ones added. docs/methods/format.md describes it."""

import math
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from goldens.judge.golden import Golden
from goldens.numerics.segment_error import SegmentError
from goldens.spec.blueprint import Blueprint
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import Column, Precision
from goldens.spec.loop_keys import step_key
from goldens.spec.options import RecordedOptions
from goldens.spec.renames import is_valid
from goldens.spec.rules import Rules
from goldens.store import format_1
from goldens.store.index import fits, parsed, read_array, refuse_unknown, require
from goldens.tolerance.segments import RecordedSegments

_OPTIONS = format_1.INDEX["options"] | {
    "stepwise": bool,
    "seeding": int,
    "seed_names": {str: str},
    "loop": bool,
    "own_autocast": bool,
}
_ERRORS = {str: [(float, type(None))]}
_BLUEPRINT = {"buffers": {str: [int]}, "padding": {str: int}}
_ADDED: dict[str, tuple[Any, Any]] = {
    "model_ran": (bool, True),
    "steps": ({str: {"errors": _ERRORS, "own": _ERRORS, "noisy": {str: float}, "unavailable": str}}, {}),
    "fingerprints": ({"offset": int, "count": int}, {"offset": 0, "count": 0}),
    "renames": ([{str: str}], []),
    "autocast": ({str: [str]}, {}),
    "blueprint": (_BLUEPRINT, None),
}
"""Each added field's form, and what its absence means."""


def decode(data: bytes, index: dict[str, Any]) -> Golden:
    require(type(index.get("options")) is dict, "its index is malformed")
    refuse_unknown("field", index.keys() - format_1.INDEX.keys() - _ADDED.keys())
    refuse_unknown("option", index["options"].keys() - _OPTIONS.keys())
    options = asdict(RecordedOptions()) | {"seeding": 1, "seed_names": {}} | index["options"]
    added = {name: index.get(name, default) for name, (_, default) in _ADDED.items()}
    forms = {name: form for name, (form, _) in _ADDED.items()}
    forms["blueprint"] = type(None) if added["blueprint"] is None else _BLUEPRINT
    require(fits(options, _OPTIONS) and fits(added, forms), "its index is malformed")
    rules = Rules(options.pop("seeding"), options.pop("seed_names"), kept=frozenset())
    refuse_unknown("version of seeding", {rules.version} - {1, 2})
    require(all(map(is_valid, [rules.seed_names, *added["renames"]])), "a rename is malformed")
    shared = {name: value for name, value in index.items() if name not in _ADDED}
    golden = format_1.decode(data, shared | {"options": {name: options[name] for name in format_1.INDEX["options"]}})
    for key, summary in golden.of_kind(Kind.STEP).items():
        require(summary.inexact and summary.values is not None, "an optimiser step's tensor is malformed")
        parsed(lambda text: step_key(Key.parse(text)), key)
    return replace(
        golden,
        format=2,
        rules=rules,
        options=RecordedOptions(**options),
        model_ran=added["model_ran"],
        segments={parsed(Column.parse, column): _segments(stored) for column, stored in added["steps"].items()},
        fingerprints=_fingerprints(data, **added["fingerprints"]),
        renames=added["renames"],
        autocast={parsed(Precision, text): names for text, names in added["autocast"].items()},
        blueprint=added["blueprint"] and _blueprint(golden, **added["blueprint"]),
    )


def _blueprint(golden: Golden, buffers: dict[str, list[int]], padding: dict[str, int]) -> Blueprint:
    require(all(size >= 0 for shape in buffers.values() for size in shape), "a buffer's shape is malformed")
    for name, row in padding.items():
        table = golden.tensors.get(Key(Kind.WEIGHT, name))
        require(table is not None and 0 <= row < (table.shape or (0,))[0], "a padding row is malformed")
    return Blueprint(buffers, padding)


def _segments(stored: dict[str, Any]) -> RecordedSegments:
    def errors(rows: dict[str, list[float | None]]) -> dict[str, SegmentError]:
        figures = {name: [math.inf if value is None else value for value in row] for name, row in rows.items()}
        valid = all(
            len(row) == len(SegmentError._fields) and all(value >= 0 for value in row) for row in figures.values()
        )
        require(valid, "a segment's error is malformed")
        return {name: SegmentError(*row) for name, row in figures.items()}

    return RecordedSegments(errors(stored["errors"]), errors(stored["own"]), stored["noisy"], stored["unavailable"])


def _fingerprints(data: bytes, offset: int, count: int) -> np.ndarray:
    require(count >= 0, "its fingerprints are malformed")
    found = read_array(data, offset, "f8", (count,))
    require(bool(np.isfinite(found).all() and (found[:-1] < found[1:]).all()), "its fingerprints are malformed")
    return found
