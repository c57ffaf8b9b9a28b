"""Holds one run's summaries against a golden."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Protocol

from goldens.judge.golden import Golden, Tolerances
from goldens.numerics.summary import Gap, Summary, gap
from goldens.spec import keys
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import FP32, FP64, Column, Lane, Precision
from goldens.tolerance.constants import FAR_ERROR, FAR_EXCESS, ROUNDING_EXCESS

_WRONG_SCALE = "wrong scale"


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
        return self.excess > FAR_EXCESS or (self.beyond_rounding and self.error > FAR_ERROR)


class Summarised(Protocol):
    """What a run was given and what it produced, whoever made it."""

    @property
    def tensors(self) -> Mapping[Key, Summary]: ...

    @property
    def ties(self) -> list[list[str]]: ...


@dataclass(frozen=True)
class Comparison:
    """One run, held against a golden. Where the set-up or the structure changed, there are no findings."""

    setup: list[str]
    structure: list[str]
    findings: list[Finding]
    tolerances: Tolerances
    """The tolerances that applied."""
    precision: Precision
    """How exact the run is taken to be: fp32 in an fp64 lane that fp32's rounding has reached."""
    remark: str = ""
    """Why other tolerances than the lane's applied, if they did."""

    @property
    def changes(self) -> list[str]:
        """What kept the numbers from being compared."""
        return self.setup + self.structure

    @property
    def failed(self) -> list[Finding]:
        return [finding for finding in self.findings if not finding.ok]

    @property
    def ok(self) -> bool:
        return not self.changes and not self.failed

    @property
    def excess(self) -> float:
        """The worst error over its tolerance. Above 1, the run fails."""
        return math.inf if self.changes else max((finding.excess for finding in self.findings), default=0.0)


def finding(key: Key, truth: Summary, found: Summary, tolerance: Gap) -> Finding:
    error = gap(truth, found)
    if not truth.inexact:
        return Finding(key, error.distance, tolerance.distance, "elements" if error.distance else "")
    # A tensor that is itself rounding noise has no scale of its own.
    scale = truth.norm if truth.norm > 1e-3 * tolerance.distance else 1.0
    if truth.non_finite != found.non_finite:
        return Finding(key, math.inf, tolerance.distance / scale, _non_finite_change(truth, found))
    if error.distance <= tolerance.distance and error.along > tolerance.along:
        return Finding(key, error.along / scale, tolerance.along / scale, _WRONG_SCALE)
    return Finding(key, error.distance / scale, tolerance.distance / scale, "" if scale == truth.norm else "absolute")


def _non_finite_change(truth: Summary, found: Summary) -> str:
    was, now = (f"{s.non_finite.nan} NaN, {s.non_finite.positive + s.non_finite.negative} inf" for s in (truth, found))
    return f"{now} in other places" if was == now else f"{now} (was {was})" if any(truth.non_finite) else now


def _form(summary: Summary) -> str:
    return "None" if summary.shape is None else f"shape {list(summary.shape)}"


def _changed_forms(expected: Mapping[Key, Summary], found: Mapping[Key, Summary], tolerances: Tolerances) -> list[str]:
    changes = [f"{key} is new" for key in found if key not in expected]
    for key, truth in expected.items():
        if tolerances[key].distance == math.inf:  # Calibration saw it come and go, as a rarely chosen expert's does.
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


def _changed_values(expected: Mapping[Key, Summary], found: Mapping[Key, Summary], tolerances: Tolerances) -> list[str]:
    return [
        f"{key} {_how_other(truth, found[key])}"
        for key, truth in expected.items()
        if key in found and gap(truth, found[key]).distance > tolerances[key].distance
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
    found: Summarised,
    kinds: tuple[Kind, ...] = keys.RESULTS,
    *,
    as_fp32: bool = False,
    more: Callable[[Tolerances], list[Finding]] = lambda tolerances: [],
) -> Comparison:
    """Compare a run with a golden.

    `kinds` says which results the run was meant to give: an exported model has outputs only. `more` judges any others,
    by the tolerances that it is given. With `as_fp32`, an fp64 run is held to fp32's tolerances.
    """

    def within(tolerances: Tolerances, precision: Precision) -> Comparison:
        setup, structure = _changes(golden, lane, found, kinds, tolerances)
        if setup or structure:
            return Comparison(setup, structure, [], tolerances, precision)
        findings = [
            finding(key, truth, found.tensors[key], tolerances[key])
            for key, truth in golden.of_kind(*kinds).items()
            if truth.values is not None and key in found.tensors
        ]
        return Comparison([], [], findings + more(tolerances), tolerances, precision)

    def as_exact_as_fp32(why: str) -> Comparison:
        comparison = within(golden.fp32_tolerances(lane.device), FP32)
        return comparison if comparison.setup else replace(comparison, remark=f"{why}, so fp32's tolerances applied")

    tolerances = golden.tolerances_for(lane)
    if lane.precision != FP64:
        return within(tolerances, lane.precision)
    if as_fp32 or (
        Column(FP32) in golden.tolerances and _changed_values(golden.of_kind(*keys.SETUP), found.tensors, tolerances)
    ):
        return as_exact_as_fp32("the inputs or kept weights differ by fp32 rounding")
    strict = within(tolerances, FP64)
    if not strict.failed or lane.device_type == golden.device:
        return strict
    # Another device's kernels may take fp64 tensors and compute in fp32. So there, only more than that is an error.
    lenient = as_exact_as_fp32(f"fp64 on {lane.device_type} is only as accurate as fp32")
    return lenient if lenient.ok else replace(lenient, precision=FP64, remark="")


def _changes(
    golden: Golden, lane: Lane, found: Summarised, kinds: tuple[Kind, ...], tolerances: Tolerances
) -> tuple[list[str], list[str]]:
    """The changes of the set-up, and those of the structure. The first that is met hides the later ones."""
    tensors, ties = found.tensors, found.ties

    def changed_forms(*wanted: Kind) -> list[str]:
        present = {key: summary for key, summary in tensors.items() if key.kind in wanted}
        return _changed_forms(golden.of_kind(*wanted), present, tolerances)

    if setup := changed_forms(Kind.INPUT) or _changed_values(golden.of_kind(Kind.INPUT), tensors, tolerances):
        return setup, []
    structure = [f"{' and '.join(group)} are now tied" for group in ties if group not in golden.ties]
    structure += [f"{' and '.join(group)} are no longer tied" for group in golden.ties if group not in ties]
    structure += changed_forms(Kind.WEIGHT) or changed_forms(*kinds) + _changed_dtypes(golden, lane, tensors)
    return ([], structure) if structure else (_changed_values(golden.of_kind(Kind.WEIGHT), tensors, tolerances), [])
