"""Adds one device's own rounding to a golden's tolerances for that device."""

from dataclasses import replace

from goldens.base.devices import has_fp64
from goldens.base.errors import Refused
from goldens.base.wording import record_command
from goldens.judge.golden import Golden
from goldens.recording.recorder import Recorder
from goldens.run.runner import Observation, Runner
from goldens.spec.keys import Kind
from goldens.spec.lanes import FP64, Lane, has_device
from goldens.tolerance.results import wider


def calibrated(recorder: Recorder, golden: Golden, device: str, accept_precision: bool = False) -> Golden:
    """The golden with the case's own errors on a device added to that device's tolerances."""
    new = _with_own_errors(recorder, golden, device, accept_precision)
    new = recorder.calibrated_further(new, device, accept_precision)
    return golden if new == golden else new


def _with_own_errors(recorder: Recorder, golden: Golden, device: str, accept_precision: bool) -> Golden:
    case, run = recorder.case, recorder.runner(golden)
    runs, impossible = _own_runs(run, golden, device)
    widest, first = next(iter(runs.items()))
    # Rounding is all that may be absorbed, so an fp64 run must still compute the recorded function.
    tolerable = (
        golden
        if golden.column_for(widest) in golden.tolerances
        else replace(golden, tolerances=golden.tolerances | {widest.column: golden.truth_tolerances})
    )
    comparison = run.compare(tolerable, widest, first, as_fp32=True)
    if comparison.changes or (widest.precision == FP64 and not comparison.ok):
        raise Refused(
            f"{case.name}: on {device} it differs from its golden by more than rounding. Run its tests to see how."
        )
    calibrator = recorder.calibrator(golden, widest, first)
    new = replace(
        golden, tolerances=dict(golden.tolerances), segments=dict(golden.segments), impossible=dict(golden.impossible)
    )
    for lane, reason in impossible.items():
        new.impossible[lane.column] = reason
    for lane, own in runs.items():
        if lane.precision not in case.precisions:
            continue
        recorder.refuse_overflow(golden, lane, own)
        suspects = _beyond_rounding(run, golden, lane, own)
        measured = calibrator.tolerances(lane, own, golden.truth_tolerances)
        known = golden.tolerances.get(golden.column_for(lane), measured)
        new.tolerances[lane.column] = {
            key: known[key] if key.kind == Kind.NO_GRAD else wider(known[key], measured[key]) for key in measured
        }
        new.impossible.pop(lane.column, None)
        suspects += recorder.calibrate_lane(new, lane)
        if suspects and not accept_precision:
            command = record_command(case.name, "--calibrate", lane.device, "--accept-precision")
            raise Refused(
                f"{case.name}: in {lane}, {suspects[0]}. "
                f"That looks like a bug, not like rounding. Run its tests to see more. If it is intended: {command}"
            )
        recorder.refuse_blind(new, lane)
    return new


def _own_runs(run: Runner, golden: Golden, device: str) -> tuple[dict[Lane, Observation], dict[Lane, str]]:
    """The case's run in each lane of a device, widest first, and why it has none in the others."""
    runs: dict[Lane, Observation] = {}
    impossible: dict[Lane, str] = {}
    case, errors = run.case, []
    for precision in dict.fromkeys([golden.truth, *(each for each in case.precisions if each != FP64)]):
        lane = Lane(device, precision)
        if precision == FP64 and has_device(device) and not has_fp64(device):
            continue
        own = run.attempt(lane)
        if isinstance(own, Observation):
            if own.facts.narrow:
                impossible[lane] = f"it runs {own.facts.narrow}"
            else:
                runs[lane] = own
            continue
        # A lane that ran on this device before must not be lost without a word.
        ran_here = lane.column in golden.tolerances or (
            lane.device_type == golden.device and golden.can_check(lane) and golden.model_ran
        )
        if (case.lists(precision) and precision not in golden.impossible) or (
            ran_here and precision in case.precisions
        ):
            raise own.error
        impossible[lane] = own.reason
        errors.append(own.error)
    if not runs:
        raise errors[-1] if errors else Refused(f"{case.name}: none of its lanes can run on {device}.")
    return runs, {lane: reason for lane, reason in impossible.items() if golden.can_check(lane)}


def _beyond_rounding(run: Runner, golden: Golden, lane: Lane, own: Observation) -> list[str]:
    """A bug in a kernel that only this lane runs leaves fp64 intact, and would be measured as noise."""
    if lane.precision == FP64 or lane.column.general not in golden.tolerances:
        return []
    suspects = [found for found in run.compare(golden, lane, own).findings if found.beyond_rounding]
    return [
        f"{found.key} is off by {found.error:.1e} where {found.allowed:.1e} is allowed"
        for found in sorted(suspects, key=lambda found: -found.excess)
    ]
