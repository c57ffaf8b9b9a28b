"""Adds one device's own rounding to a golden's tolerances for that device."""

from dataclasses import replace
from functools import partial

from goldens.base.devices import has_fp64
from goldens.base.errors import Refused
from goldens.base.wording import record_command
from goldens.checking.no_grad import has_no_grad_run, no_grad_case, no_grad_excuse, no_grad_golden, with_no_grad_bounds
from goldens.checking.refusals import refuse_blind, refuse_overflow
from goldens.half.stored_segments import calibrated_segments
from goldens.judge.compare import compare
from goldens.judge.golden import Golden
from goldens.recording.calibration import Calibrator, acts_on_ranks
from goldens.report.segments import describe_segment
from goldens.run.probes import Survey
from goldens.run.runner import Observation, observe
from goldens.run.user_code import CannotRun, attempt
from goldens.spec.case import Case
from goldens.spec.keys import Kind
from goldens.spec.lanes import FP64, Lane, has_device
from goldens.tolerance.results import wider


def calibrated(case: Case, golden: Golden, device: str, accept_precision: bool = False) -> Golden:
    """The golden with the model's own errors on a device added to that device's tolerances."""
    new = _with_own_errors(case, golden, device, accept_precision)
    if has_no_grad_run(case) and no_grad_excuse(golden.truth) not in golden.excused:
        held = _with_own_errors(
            replace(no_grad_case(case), stepwise=False), no_grad_golden(new), device, accept_precision
        )
        new = with_no_grad_bounds(new, held)
    return golden if new == golden else new


def _with_own_errors(case: Case, golden: Golden, device: str, accept_precision: bool) -> Golden:
    runs, impossible = _own_runs(case, golden, device)
    widest, first = next(iter(runs.items()))
    # Rounding is all that may be absorbed, so an fp64 run must still compute the recorded function.
    tolerable = (
        golden
        if golden.column_for(widest) in golden.bounds
        else replace(golden, bounds=golden.bounds | {widest.column: golden.truth_bounds})
    )
    comparison = compare(tolerable, widest, first.tensors, first.ties, as_fp32=True)
    if comparison.setup or comparison.structure or (widest.precision == FP64 and not comparison.ok):
        raise Refused(
            f"{case.name}: on {device} it differs from its golden by more than rounding. Run its tests to see how."
        )
    survey = Survey()
    attempt(case, partial(observe, case, widest, golden.tensors, probes=[survey], draws=golden.draws))
    calibrator = Calibrator(case, golden.tensors, golden.draws, acts_on_ranks(first, survey))
    new = replace(
        golden, bounds=dict(golden.bounds), segments=dict(golden.segments), impossible=dict(golden.impossible)
    )
    for lane, reason in impossible.items():
        new.impossible[lane.column] = reason
    for lane, own in runs.items():
        if lane.precision not in case.precisions:
            continue
        refuse_overflow(case, golden, lane, own)
        suspects = _beyond_rounding(golden, lane, own)
        measured = calibrator.bounds(lane, own, golden.truth_bounds)
        known = golden.bounds.get(golden.column_for(lane), measured)
        new.bounds[lane.column] = {
            key: known[key] if key.kind == Kind.NO_GRAD else wider(known[key], measured[key]) for key in measured
        }
        new.impossible.pop(lane.column, None)
        if lane.half and case.stepwise:
            new.segments[lane.column], failures = calibrated_segments(case, new, lane)
            suspects += [
                f"{describe_segment(failure.segment)} errs {failure.excess:.1f} times as much as is allowed"
                for failure in failures
                if failure.beyond_rounding
            ]
        if suspects and not accept_precision:
            command = record_command(case.name, "--calibrate", lane.device, "--accept-precision")
            raise Refused(
                f"{case.name}: in {lane}, {suspects[0]}. "
                f"That looks like a bug, not like rounding. Run its tests to see more. If it is intended: {command}"
            )
        refuse_blind(case, new, lane)
    return new


def _own_runs(case: Case, golden: Golden, device: str) -> tuple[dict[Lane, Observation], dict[Lane, str]]:
    """The model's run in each lane of a device, widest first, and why it has none in the others."""
    runs: dict[Lane, Observation] = {}
    impossible: dict[Lane, str] = {}
    errors = []
    for precision in dict.fromkeys([golden.truth, *(each for each in case.precisions if each != FP64)]):
        lane = Lane(device, precision)
        if precision == FP64 and has_device(device) and not has_fp64(device):
            continue
        run = attempt(case, partial(observe, case, lane, golden.tensors, draws=golden.draws))
        if not isinstance(run, CannotRun):
            if run.facts.narrow:
                impossible[lane] = f"it runs {run.facts.narrow}"
            else:
                runs[lane] = run
            continue
        # A lane that ran on this device before must not be lost without a word.
        ran_here = lane.column in golden.bounds or (
            lane.device_type == golden.device and golden.can_check(lane) and golden.model_ran
        )
        if (case.lists(precision) and precision not in golden.impossible) or (
            ran_here and precision in case.precisions
        ):
            raise run.error
        impossible[lane] = run.reason
        errors.append(run.error)
    if not runs:
        raise errors[-1] if errors else Refused(f"{case.name}: none of its lanes can run on {device}.")
    return runs, {lane: reason for lane, reason in impossible.items() if golden.can_check(lane)}


def _beyond_rounding(golden: Golden, lane: Lane, own: Observation) -> list[str]:
    """A bug in a kernel that only this lane runs leaves fp64 intact, and would be measured as noise."""
    if lane.precision == FP64 or lane.column.general not in golden.bounds:
        return []
    suspects = [found for found in compare(golden, lane, own.tensors, own.ties).findings if found.beyond_rounding]
    return [
        f"{found.key} is off by {found.error:.1e} where {found.allowed:.1e} is allowed"
        for found in sorted(suspects, key=lambda found: -found.excess)
    ]
