"""Measures what a golden stores of its half-precision lanes' segments."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch

from goldens.base.torch_private import cpu_half_matmul_dtypes
from goldens.half.segmented_run import HOOKS_FAIL, SegmentedRun
from goldens.judge.golden import Golden
from goldens.numerics.segment_error import NO_ERROR, SegmentError, largest
from goldens.numerics.summary import gap
from goldens.report.segments import describe_segment
from goldens.run.executors.eager import ForwardOnly
from goldens.run.runner import Runner
from goldens.run.user_code import CannotRun, attempt
from goldens.spec.keys import Kind
from goldens.spec.lanes import FP64, Column, Lane, has_device
from goldens.tolerance.constants import (
    ALL_NOISE,
    FP32_FLOOR,
    KERNEL_FLOOR,
    NOISY_EXCESS,
    ONE_ROUNDING,
    RECORDED_MARGIN,
    SMALL,
)
from goldens.tolerance.segments import (
    ANY_ERROR,
    RecordedSegments,
    SegmentFinding,
    each_figure,
    stored_name,
    widens_tolerance,
)


def with_segments(run: Runner, golden: Golden) -> Golden:
    """The golden with the segments of each half-precision lane that it has none for yet."""
    case, segments = run.case, dict(golden.segments)
    for precision in golden.precisions:
        if precision.half and case.stepwise and Column(precision) not in segments:
            lane = Lane(case.truth_device, precision)
            of_truth = measured_run(replace(run, reference=case.reference is not None), golden, lane)
            segments |= segments_to_store(golden, lane, of_truth)
    return replace(golden, segments=segments)


def segments_to_store(golden: Golden, lane: Lane, run: SegmentedRun | str) -> dict[Column, RecordedSegments]:
    """What a golden holds of one lane's segments. `run` is that of the reference, if the case has one."""
    if isinstance(run, str):
        return {lane.column.general: RecordedSegments(unavailable=run)}
    case, general = run.case, RecordedSegments(_notable(_by_name(run), lane) | _unjudgeable(run))
    if not case.reference:
        return {lane.column.general: replace(general, noisy=_described(run.failures(RecordedSegments())))}
    if not golden.model_ran or not has_device(case.home_device):
        return {lane.column.general: general}
    home = Lane(case.home_device, lane.precision)
    own = measured_run(replace(run.run, reference=False), golden, home)
    if isinstance(own, str):
        return {home.column: RecordedSegments(unavailable=own), lane.column.general: general}
    if run.called <= own.called:
        noisy = _described(_worse_than_reference(own, _by_name(run)), 1)
    else:  # One of its segments spans several of the reference's, with any ReLU between them that may flip.
        noisy = _described(own.failures(replace(general, own=_by_name(run))))
    of_model = replace(general, own=_by_name(own), noisy=noisy)
    return {home.column: of_model, lane.column.general: general}


def calibrated_segments(runner: Runner, golden: Golden, lane: Lane) -> tuple[RecordedSegments, list[SegmentFinding]]:
    """A lane's segments with the model's own errors on that device added, and the segments that failed before that."""
    known = golden.segments_for(lane) or RecordedSegments()
    run = measured_run(runner, golden, lane)
    if isinstance(run, str):
        return RecordedSegments(unavailable=run), []
    failures, own = run.failures(known), _by_name(run)
    return RecordedSegments(
        errors=_merged(known.errors, _notable(own, lane) | _unjudgeable(run)),
        own=_merged(known.own, own) if run.case.reference else {},
        noisy=known.noisy | _described(failures),
    ), failures


def measured_run(runner: Runner, golden: Golden, lane: Lane) -> SegmentedRun | str:
    """A lane's run with its segments measured, or why they cannot be."""
    if golden.truth != FP64:
        return "there is no fp64 run to follow it"
    case, on_cpu, segmented = runner.case, lane.device_type == "cpu", partial(SegmentedRun.of, runner, golden, lane)
    fast = on_cpu and lane.dtype not in cpu_half_matmul_dtypes() and not case.reference
    run = attempt(case, partial(segmented, fast=fast))
    if fast and isinstance(run, CannotRun):
        run = attempt(case, segmented)
    plain = runner.through(ForwardOnly()).attempt(lane)
    if isinstance(run, CannotRun) or isinstance(plain, CannotRun):
        return HOOKS_FAIL
    # A CPU repeats itself bit for bit. Another device may add in any order.
    hooked, tolerances = run.found.tensors, None if on_cpu else golden.tolerances_for(lane)
    for key in golden.of_kind(Kind.OUTPUT).keys() & plain.tensors.keys():
        if key not in hooked or gap(plain.tensors[key], hooked[key]).distance > (
            tolerances[key].distance if tolerances else 0
        ):
            return "hooks change what the model computes"
    return run.measure(with_sums=True) or run


def _worse_than_reference(run: SegmentedRun, of_reference: Mapping[str, SegmentError]) -> list[SegmentFinding]:
    """The segments that round more than the reference's may. They can be honest, so they are named and do not fail."""
    findings = []
    for segment, error in run.errors.items():
        value, known = run.values[segment], of_reference.get(stored_name(segment))
        in_fp32 = value.element_size() > 2 and not run.lane.autocast
        if known is not None and (in_fp32 or value.numel() >= SMALL):
            floor = FP32_FLOOR if in_fp32 and value.numel() < SMALL else KERNEL_FLOOR
            findings.append(SegmentFinding(segment, error, each_figure(known, RECORDED_MARGIN, floor)))
    return [finding for finding in findings if not finding.ok]


def _by_name(run: SegmentedRun) -> dict[str, SegmentError]:
    errors: dict[str, SegmentError] = {}
    for segment, error in run.errors.items():
        value = run.values[segment]
        if value.numel() < SMALL and torch.equal(value, value.to(run.lane.dtype).to(value.dtype)):
            error = largest(error, ONE_ROUNDING)  # It was rounded to half precision, however luckily.
        # Two decimals keep the file small, and equal where two machines differ in the last bits.
        rounded = SegmentError(*(math.ceil(100 * min(value, 1e9)) / 100 for value in error))
        errors[stored_name(segment)] = largest(errors.get(stored_name(segment), NO_ERROR), rounded)
    return errors


def _notable(errors: Mapping[str, SegmentError], lane: Lane) -> dict[str, SegmentError]:
    limit = ALL_NOISE / torch.finfo(lane.dtype).eps
    return {
        name: error if error.distance < limit else ANY_ERROR
        for name, error in errors.items()
        if widens_tolerance(error)
    }


def _unjudgeable(run: SegmentedRun) -> dict[str, SegmentError]:
    """The segments whose integers depend on the dtype already, as those of positions that were rounded do."""
    return {stored_name(finding.segment): ANY_ERROR for finding in run.wrong_integers(RecordedSegments())}


def _merged(first: Mapping[str, SegmentError], second: Mapping[str, SegmentError]) -> dict[str, SegmentError]:
    return {name: largest(first.get(name, NO_ERROR), second.get(name, NO_ERROR)) for name in {**first, **second}}


def _described(failures: list[SegmentFinding], least_excess: float = NOISY_EXCESS) -> dict[str, float]:
    worst: dict[str, float] = {}
    for finding in (finding for finding in failures if finding.excess > least_excess):
        words = describe_segment(finding.segment)
        worst[words] = max(worst.get(words, 0.0), round(min(finding.excess, 1e9), 1))
    return worst
