"""Decides whether a training case's golden needs recording again, and calibrates it on a device."""

from dataclasses import replace
from functools import partial

from goldens.base.devices import has_fp64
from goldens.base.errors import Refused
from goldens.base.wording import record_command
from goldens.checking.as_recorded import bound
from goldens.judge.golden import Golden
from goldens.loops.departure import count_steps, first_clue, starts_alike
from goldens.loops.new_golden import lane_bounds, measure_loop, own_run, refuse_overflow
from goldens.loops.verdict import Judgement, judgement, lost_autocast
from goldens.recording.new_rules import new_golden
from goldens.run.user_code import CannotRun, attempt
from goldens.spec.case import Case
from goldens.spec.keys import Kind
from goldens.spec.lanes import FP64, Column, Lane
from goldens.spec.rules import Rules
from goldens.tolerance.results import wider


def refreshed_loop(case: Case, stored: Golden, force: bool, accept_precision: bool, details: list[str]) -> Golden:
    """The stored golden itself if it is up to date, and otherwise a new one. `details` gains the reasons."""
    case, old = bound(case, stored)
    held = replace(old, options=case.stored_options)
    truth = _judged(case, held, Lane(case.home_device, old.truth))
    truth_stands = truth is not None and truth.ok
    failing = _failing_lanes(case, held) if truth_stands else [old.truth]
    flag = record_command(case.name, "--accept-precision")
    if truth_stands and failing and not accept_precision:
        raise Refused(
            f"{case.name}: the math is unchanged, but {', '.join(failing)} no longer matched. Recording would widen "
            f"the tolerances and hide that. See `goldens check`; if it is intended: {flag}"
        )
    if force or failing or truth is None:
        reason: str | None = "--force was given" if force else f"{', '.join(failing)} no longer matched"
    else:
        reason = _why_stale(case, old, truth)
    if reason is None:
        return old
    if force:
        case = case.under(Rules(seed_names=case.rules.seed_names))
    new = new_golden(case, measure_loop)
    lost = [precision for precision in old.precisions if precision in new.impossible and precision in case.precisions]
    if lost and not accept_precision:
        why = new.impossible[Column(lost[0])]
        raise Refused(f"{case.name}: its {lost[0]} lane would be lost: {why}. If that is intended: {flag}")
    details.append(f"recorded again because {reason}")
    for column in old.calibrated:
        if truth_stands and new.rules == old.rules and (general := new.bounds.get(column.general)):
            new.bounds[column] = {key: wider(each, old.bounds[column].get(key, each)) for key, each in general.items()}
        else:
            details.append(f"dropped the calibration of {column}; measure it again with --calibrate")
    return new


def calibrated_loop(case: Case, golden: Golden, device: str, accept_precision: bool) -> Golden:
    """The golden with the loop's own errors on a device added to that device's tolerances."""
    new = replace(golden, bounds=dict(golden.bounds))
    for precision in golden.precisions:
        if precision == FP64 and not has_fp64(device):
            continue
        lane = Lane(device, precision)
        own = own_run(case, golden, lane)
        refuse_overflow(case, golden, lane, own)
        found = judgement(case, golden, lane, own)
        if found.setup or found.structure or (precision == FP64 and not found.ok):
            raise Refused(
                f"{case.name}: on {device} it differs from its golden by more than rounding. Run `goldens check`."
            )
        suspect = next((finding for finding in found.findings if finding.beyond_rounding), None)
        if suspect and not accept_precision:
            command = record_command(case.name, "--calibrate", device, "--accept-precision")
            raise Refused(
                f"{case.name}: in {lane}, {suspect.key} is off by {suspect.error:.1e} where {suspect.allowed:.1e} is "
                f"allowed. That looks like a bug, not like rounding. See `goldens check`; if it is intended: {command}"
            )
        known, measured = golden.bounds[golden.column_for(lane)], lane_bounds(case, golden, lane, own)
        new.bounds[lane.column] = {key: wider(known[key], measured[key]) for key in known}
    return golden if new.bounds == golden.bounds else new


def _judged(case: Case, golden: Golden, lane: Lane) -> Judgement | None:
    run = attempt(case, partial(own_run, case, golden, lane))
    return None if isinstance(run, CannotRun) else judgement(case, golden, lane, run)


def _failing_lanes(case: Case, golden: Golden) -> list[str]:
    """The lanes below the truth that run, and fail."""
    lanes = [Lane(case.home_device, each) for each in golden.precisions if each in case.precisions]
    found = {lane: _judged(case, golden, lane) for lane in lanes if lane.precision != golden.truth}
    return [
        lane.precision
        for lane, each in found.items()
        if each is None or not each.ok or lost_autocast(golden, lane, each.run)
    ]


def _why_stale(case: Case, golden: Golden, truth: Judgement) -> str | None:
    """Why a golden that still passes needs recording again, if it does."""
    if case.stored_options != golden.options or case.name != golden.name:
        return "the options differ"
    if {precision for precision in case.precisions if precision not in golden.impossible} != set(golden.precisions):
        return "the lanes differ"
    for column in golden.impossible:
        if column.precision in (FP64, *case.precisions) and not (column == FP64 and case.no_fp64):
            run = attempt(case, partial(own_run, case, golden, Lane(case.home_device, column.precision)))
            if not isinstance(run, CannotRun) and not run.facts.narrow:
                return f"it now runs in {column}"
    # Stale clues fail no test, but they would name the wrong stage.
    found = truth.run.tensors
    same_keys = {key for key in found if key.kind == Kind.STEP} == golden.of_kind(Kind.STEP).keys()
    clues = (first_clue(golden, truth.bounds, found, step) for step in range(count_steps(found)))
    if not same_keys or not starts_alike(golden, truth.bounds, found) or any(clues):
        return "the loop takes the same steps in another way"
    return None
