"""Holds one run's summaries against a golden."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from goldens.judge.golden import Bounds, Golden
from goldens.numerics.summary import Gap, Summary, gap
from goldens.spec import keys
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import FP32, FP64, Column, Lane, Precision
from goldens.tolerance.segments import ROUNDING_EXCESS

_WRONG_SCALE = "wrong scale"
_FAR_EXCESS = 100
_FAR_ERROR = 0.05


@dataclass(frozen=True)
class Finding:
    """One tensor's error and tolerance: relative to its norm, or for integers a count of elements."""

    key: Key
    error: float
    allowed: float
    remark: str = ""

    @property
    def ok(self) -> bool:
        return self.error <= self.allowed

    @property
    def excess(self) -> float:
        """Error over tolerance."""
        if self.allowed == math.inf or not self.error:
            return 0.0
        return self.error / self.allowed if self.allowed else math.inf

    @property
    def beyond_rounding(self) -> bool:
        """Whether it fails in a way that points to a bug, which calibration should not absorb unasked."""
        return self.excess > ROUNDING_EXCESS or self.remark == _WRONG_SCALE

    @property
    def far_beyond_rounding(self) -> bool:
        """Whether no kernel's rounding could explain it. Half tolerances are wide, so its size counts too."""
        return self.excess > _FAR_EXCESS or (self.beyond_rounding and self.error > _FAR_ERROR)


@dataclass(frozen=True)
class Comparison:
    setup: list[str]
    structure: list[str]
    findings: list[Finding]
    precision: Precision
    """Whose tolerances applied: fp32's in an fp64 lane whose inputs or kept weights differ by fp32 rounding."""

    @property
    def ok(self) -> bool:
        return not self.setup and not self.structure and all(finding.ok for finding in self.findings)


def finding(key: Key, truth: Summary, found: Summary, bound: Gap) -> Finding:
    error = gap(truth, found)
    if not truth.inexact:
        return Finding(key, error.distance, bound.distance, "elements" if error.distance else "")
    # A tensor that is itself rounding noise has no scale of its own.
    scale = truth.norm if truth.norm > 1e-3 * bound.distance else 1.0
    if truth.non_finite != found.non_finite:
        return Finding(key, math.inf, bound.distance / scale, _non_finite_change(truth, found))
    if error.distance <= bound.distance and error.along > bound.along:
        return Finding(key, error.along / scale, bound.along / scale, _WRONG_SCALE)
    return Finding(key, error.distance / scale, bound.distance / scale, "" if scale == truth.norm else "absolute")


def _non_finite_change(truth: Summary, found: Summary) -> str:
    was, now = (f"{s.non_finite.nan} NaN, {s.non_finite.positive + s.non_finite.negative} inf" for s in (truth, found))
    return f"{now} in other places" if was == now else f"{now} (was {was})" if any(truth.non_finite) else now


def _form(summary: Summary) -> str:
    return "None" if summary.shape is None else f"shape {list(summary.shape)}"


def _changed_forms(expected: Mapping[Key, Summary], found: Mapping[Key, Summary], bounds: Bounds) -> list[str]:
    changes = [f"{key} is new" for key in found if key not in expected]
    for key, truth in expected.items():
        if bounds[key].distance == math.inf:  # Calibration saw it come and go, as a rarely chosen expert's does.
            continue
        if key not in found:
            changes.append(f"{key} is gone")
        elif truth.shape != found[key].shape:
            changes.append(f"{key} had {_form(truth)}, now {_form(found[key])}")
        elif truth.inexact != found[key].inexact:
            changes.append(f"{key} was {truth.dtype}, now {found[key].dtype}")
    return changes


def _how_other(truth: Summary, found: Summary) -> str:
    if truth.values is None and found.values is not None:
        return "was seeded, and now keeps what model() loads or computes"
    if truth.values is not None and found.values is None:
        return "was loaded or computed by model(), and no longer is"
    return "has other values"


def _changed_values(expected: Mapping[Key, Summary], found: Mapping[Key, Summary], bounds: Bounds) -> list[str]:
    return [
        f"{key} {_how_other(truth, found[key])}"
        for key, truth in expected.items()
        if key in found and gap(truth, found[key]).distance > bounds[key].distance
    ]


def _changed_dtypes(golden: Golden, lane: Lane, found: Mapping[Key, Summary]) -> list[str]:
    if lane.autocast and lane.device_type != golden.device:  # Each device has its own list of what autocast casts.
        return []
    return [
        f"{key} was {dtype}, now {found[key].dtype}"
        for key, dtype in golden.output_dtypes.get(lane.precision, {}).items()
        if key in found and found[key].dtype not in (dtype, "") and found[key].inexact == golden.tensors[key].inexact
    ]


def compare(
    golden: Golden,
    lane: Lane,
    found: Mapping[Key, Summary],
    ties: list[list[str]],
    kinds: tuple[Kind, ...] = keys.RESULTS,
    *,
    as_fp32: bool = False,
) -> Comparison:
    """Compare a run with a golden.

    `kinds` says which results the run was meant to give: an exported model has outputs only. With `as_fp32`, an fp64
    run is held to fp32's tolerances.
    """
    bounds, precision = golden.bounds_for(lane), lane.precision
    given = golden.of_kind(*keys.SETUP)
    if precision == FP64 and (as_fp32 or (Column(FP32) in golden.bounds and _changed_values(given, found, bounds))):
        precision, bounds = FP32, golden.fp32_bounds(lane.device)

    def changed_forms(*wanted: Kind) -> list[str]:
        present = {key: summary for key, summary in found.items() if key.kind in wanted}
        return _changed_forms(golden.of_kind(*wanted), present, bounds)

    setup = changed_forms(Kind.INPUT) or _changed_values(golden.of_kind(Kind.INPUT), found, bounds)
    if setup:
        return Comparison(setup, [], [], precision)
    structure = changed_forms(Kind.WEIGHT) or changed_forms(*kinds) + _changed_dtypes(golden, lane, found)
    structure[:0] = [f"{' and '.join(group)} are no longer tied" for group in golden.ties if group not in ties]
    structure[:0] = [f"{' and '.join(group)} are now tied" for group in ties if group not in golden.ties]
    if structure:
        return Comparison([], structure, [], precision)
    setup = _changed_values(golden.of_kind(Kind.WEIGHT), found, bounds)
    findings = [
        finding(key, truth, found[key], bounds[key])
        for key, truth in golden.of_kind(*kinds).items()
        if not setup and truth.values is not None and key in found
    ]
    return Comparison(setup, [], findings, precision)


def compare_on_device(
    golden: Golden, lane: Lane, found: Mapping[Key, Summary], ties: list[list[str]], kinds: tuple[Kind, ...]
) -> tuple[Comparison, str]:
    """As `compare`, with a remark if fp32's tolerances applied to an fp64 run.

    Another device's kernels may take fp64 tensors and compute in fp32. So there, only more than that is an error.
    """
    comparison = compare(golden, lane, found, ties, kinds)
    if comparison.precision != lane.precision and not comparison.setup:
        return comparison, "the inputs or kept weights differ by fp32 rounding, so fp32's tolerances applied"
    if lane.precision == FP64 and lane.device_type != golden.device and comparison.findings and not comparison.ok:
        lenient = compare(golden, lane, found, ties, kinds, as_fp32=True)
        if lenient.ok:
            return lenient, f"fp64 on {lane.device_type} is only as accurate as fp32, so fp32's tolerances applied"
    return comparison, ""
