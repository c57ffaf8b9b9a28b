"""Results as JSON. docs/failures.md lists the fields."""

import json
import math
from collections.abc import Sequence
from typing import Any

from goldens.judge.blame import Layer
from goldens.judge.checked import ERROR, FAILED, PASSED, SKIPPED, Checked, Status
from goldens.judge.compare import Finding
from goldens.judge.elements import WrongElements
from goldens.judge.outcome import Outcome
from goldens.numerics.segment_error import MEASURES
from goldens.report.segments import describe_segment
from goldens.tolerance.segments import SegmentFinding

FORMAT = 1
_COPIED = (
    *("verdict", "numbers", "culprit", "call", "location", "operation", "step", "stage"),
    *("changes", "notes", "blind", "judged", "recorded_with", "checked_with", "renamed", "libraries"),
)


def counts(checks: Sequence[Checked]) -> dict[Status, int]:
    return {status: sum(check.status == status for check in checks) for status in (PASSED, FAILED, ERROR, SKIPPED)}


def as_json(checks: Sequence[Checked]) -> str:
    """Strict JSON in ASCII, so that any parser and any encoding will do."""
    rows = [
        {
            "case": check.case,
            "lane": check.label,
            "status": check.status,
            "message": check.message,
            "result": None if check.result is None else _result(check.result),
        }
        for check in checks
    ]
    return json.dumps({"format": FORMAT, "counts": counts(checks), "checks": rows}, allow_nan=False) + "\n"


def _result(outcome: Outcome) -> dict[str, Any]:
    elements = {wrong.key: _elements(wrong) for wrong in outcome.elements}
    return {name: getattr(outcome, name) for name in _COPIED} | {
        "location_is_certain": outcome.source and not outcome.source.doubt,
        "tensors": [{"name": f.key, **_measured(f), "worst": elements.get(f.key)} for f in outcome.findings],
        "stepped": outcome.segmented,
        "failed_steps": [_segment(finding) for finding in outcome.failed_segments],
        "layers": [_layer(layer) for layer in outcome.layers],
    }


def _elements(wrong: WrongElements) -> dict[str, Any]:
    """Values that JSON has no number for, such as NaN, are given as text."""
    expected, found = (
        str(value) if isinstance(value, complex) or not math.isfinite(value) else value
        for value in (wrong.expected, wrong.found)
    )
    confined = [wrong.confined.get(dim) for dim in range(len(wrong.index))]
    return {"index": wrong.index, "expected": expected, "found": found, "confined": confined}


def _segment(finding: SegmentFinding) -> dict[str, Any]:
    error, allowed = (figures[finding.measure] for figures in (finding.error, finding.allowed))
    return {
        "name": describe_segment(finding.segment),
        "error": error,
        "allowed": allowed,
        "remark": MEASURES[finding.measure],
    }


def _layer(layer: Layer) -> dict[str, Any]:
    event = layer.event
    place = {"module": event.call.module, "call": event.call.index, "phase": event.phase, "path": event.path}
    return place | _measured(layer.finding)


def _measured(finding: Finding) -> dict[str, Any]:
    error, allowed = map(finite_or_none, (finding.error, finding.allowed))
    return {"ok": finding.ok, "error": error, "allowed": allowed, "remark": finding.remark}


def finite_or_none(value: float) -> float | None:
    """Strict JSON has no infinity and no NaN."""
    return value if math.isfinite(value) else None
