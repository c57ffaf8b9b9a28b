"""Decides whether a golden needs recording again, and what of the old one survives."""

from dataclasses import replace
from functools import partial

from goldens.base.errors import Refused
from goldens.base.wording import record_command
from goldens.checking.as_recorded import bound
from goldens.checking.lane import check_lane
from goldens.checking.model_lane import judge_further_runs, passed
from goldens.checking.runnable import why_not
from goldens.half.segmented_run import SegmentedRun, segmented_run
from goldens.half.stored_segments import with_segments
from goldens.judge.blame import judged_layers
from goldens.judge.compare import compare
from goldens.judge.golden import Golden
from goldens.judge.outcome import Verdict
from goldens.numerics.summary import UNBOUNDED, Gap
from goldens.recording import format_upgrade
from goldens.recording.new_golden import measure
from goldens.recording.new_rules import new_golden
from goldens.run.executors.eager import EAGER
from goldens.run.hooks.trace import Tracer
from goldens.run.runner import Observation, observe
from goldens.run.user_code import CannotRun, attempt
from goldens.spec.case import Case
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import FP64, Column, Lane, Precision, has_device
from goldens.spec.rules import Rules
from goldens.tolerance.results import wider
from goldens.tolerance.segments import RecordedSegments


def refreshed(case: Case, stored: Golden, force: bool, accept_precision: bool, details: list[str]) -> Golden:
    """The stored golden itself if it is up to date, and otherwise a new one. `details` gains the reasons."""
    case, old = bound(case, stored)
    failing, calls_differ = _failing_lanes(case, replace(old, options=case.stored_options))
    truth_stands = old.truth not in failing
    flag = record_command(case.name, "--accept-precision")
    lossy = [precision for precision, numbers_only in failing.items() if numbers_only]
    if truth_stands and lossy and not accept_precision:
        raise Refused(
            f"{case.name}: the math is unchanged, but {', '.join(lossy)} lost accuracy. Recording would widen the "
            f"tolerances and hide that. The failing test says where. If it is intended: {flag}"
        )
    reason = (
        "it was forced"
        if force
        else f"{', '.join(failing)} no longer matched"
        if failing
        else _why_stale(case, old, calls_differ)
    )
    if reason is None:
        return _upgraded(case, old, details)
    if force:
        case = case.under(Rules(seed_names=case.rules.seed_names))
    new = replace(new_golden(case, measure), renames=old.renames)
    lost = [precision for precision in old.precisions if precision in new.impossible and precision in case.precisions]
    if lost and old.model_ran and not accept_precision:
        why = new.impossible[Column(lost[0])]
        raise Refused(f"{case.name}: its {lost[0]} lane would be lost: {why}. If that is intended: {flag}")
    details.append(f"recorded again because {reason}")
    if truth_stands and _seeded_alike(old, new):
        return _with_devices_of(old, new)
    for device in dict.fromkeys(column.device_type for column in old.calibrated if column.device_type):
        command = record_command(case.name, "--calibrate", device)
        details.append(f"dropped the calibration of {device}. To measure it again: {command}")
    if old.timings:
        command = record_command(case.name, "--timings")
        details.append(f"dropped the timings on {'; '.join(old.timings)}. To measure them again: {command}")
    return new


def reference_failures(case: Case, golden: Golden) -> list[str]:
    """The report of the first lane in which a model does not match its reference, on the CPU."""
    if not case.reference or "cpu" not in case.devices:
        return []
    results = (check_lane(case, golden, Lane("cpu", precision)) for precision in golden.precisions)
    failure = next((result for result in results if not result.ok), None)
    return [] if failure is None else ["the model does not match its reference:", *str(failure).splitlines()]


def _failing_lanes(case: Case, golden: Golden) -> tuple[dict[Precision, bool], bool | None]:
    """The precisions in which the source of the truth fails, each with whether it is the numbers alone that do.

    Also whether the model's traces differ from the golden's, or None if none of these runs could tell.
    """
    failing, calls_differ = {}, None
    for precision in dict.fromkeys([golden.truth, *(p for p in golden.precisions if p in case.precisions)]):
        lane, run = Lane(case.truth_device, precision), None
        # An fp64 run is eager and under modes with or without hooks, so one run serves for both questions.
        if precision == FP64 and not case.reference and golden.of_kind(Kind.TRACE):
            traced = attempt(case, partial(_traced_run, case, golden, lane))
            if not isinstance(traced, CannotRun) and traced[0]:
                run, calls_differ = traced
        numbers_only = attempt(case, partial(_failure, case.source_of_truth, golden, lane, run))
        if numbers_only is not None:
            failing[precision] = numbers_only is True
        if golden.truth in failing:
            break
    return failing, calls_differ


def _failure(case: Case, golden: Golden, lane: Lane, run: Observation | None) -> bool | None:
    """None if a lane passes, and otherwise whether it is the numbers alone that fail. `run` is known to have passed."""
    if run is None:
        segmented = segmented_run(case, golden, lane)
        run = (
            segmented.found
            if isinstance(segmented, SegmentedRun)
            else observe(case, lane, golden.tensors, draws=golden.draws)
        )
        if not (comparison := compare(golden, lane, run.tensors, run.ties)).ok:
            return not comparison.setup and not comparison.structure
        recorded = golden.segments_for(lane) or RecordedSegments()
        if isinstance(segmented, SegmentedRun) and not segmented.measure() and segmented.failures(recorded):
            return True
    further = judge_further_runs(passed(case, golden, lane, ""), case, golden, EAGER, run)
    return None if further.ok else further.verdict != Verdict.STRUCTURE


def _why_stale(case: Case, golden: Golden, calls_differ: bool | None) -> str | None:
    """Why a golden that still passes needs recording again, if it does."""
    if case.stored_options != golden.options or case.name != golden.name:
        return "the options differ"
    if {precision for precision in case.precisions if precision not in golden.impossible} != set(golden.precisions):
        return "the lanes differ"
    if not has_device(case.home_device):  # Only the reference can run here.
        return None
    reason = _what_runs_now(case, golden)
    if reason is None and (_calls_differ(case, golden) if calls_differ is None else calls_differ):
        reason = "the module calls differ"
    # The traces of a model that fails its reference would replace those that can name the culprit.
    return None if reason is None or (golden.model_ran and reference_failures(case, golden)) else reason


def _what_runs_now(case: Case, golden: Golden) -> str | None:
    if not golden.model_ran:
        return f"the model can run here, on {case.home_device}"
    for column in golden.impossible:
        lane = Lane(case.home_device, column.precision)
        if not column.device_type and column in (FP64, *case.precisions) and why_not(case, golden, lane) is None:
            # With a reference, it may be the reference that cannot.
            of_truth = partial(observe, case, Lane(case.truth_device, column.precision), golden.tensors)
            truth = attempt(case, partial(of_truth, draws=golden.draws, reference=True)) if case.reference else None
            if not isinstance(truth, CannotRun) and not (truth and truth.facts.narrow):
                return f"it now runs in {column}"
    return None


def _calls_differ(case: Case, golden: Golden) -> bool:
    """Whether the model's traces differ from the golden's. That fails no test, but would misdirect the next failure."""
    lane = Lane(case.home_device, golden.widest)
    if not golden.of_kind(Kind.TRACE) or lane.column.general not in golden.bounds:
        return False
    return _traced_run(case, golden, lane)[1]


def _traced_run(case: Case, golden: Golden, lane: Lane) -> tuple[Observation | None, bool]:
    """A run with hooks if it passes, and whether its traces differ from the golden's."""
    tracer = Tracer()
    run = observe(case, lane, golden.tensors, probes=[tracer], draws=golden.draws)
    comparison = compare(golden, lane, run.tensors, run.ties)
    bounds = golden.bounds_for(Lane(lane.device, comparison.precision))
    layers = judged_layers(golden, bounds, tracer.events, shapes=False)
    same_calls = len(layers) == len(tracer.events) == len(golden.of_kind(Kind.TRACE))
    return run if comparison.ok else None, not (same_calls and all(layer.finding.ok for layer in layers))


def _upgraded(case: Case, golden: Golden, details: list[str]) -> Golden:
    """Bring up to date all that can be without a new truth."""
    if golden.format == 1:
        details.append(format_upgrade.REASON)
        return format_upgrade.upgraded(case, golden)
    # A noisy segment has a wide bound, which must go once its fault is mended.
    noisy = {
        column: segments.noisy
        for column, segments in golden.segments.items()
        if segments.noisy and not column.device_type
    }
    if noisy:
        new = {column: segments for column, segments in with_segments(case, golden).segments.items() if column in noisy}
        if any(noisy[column].keys() - segments.noisy.keys() for column, segments in new.items()):
            details.append("measured the segments again, because one that was noisy no longer is")
            return replace(golden, segments=golden.segments | new)
    return golden


def _seeded_alike(old: Golden, new: Golden) -> bool:
    """Whether the runs of two goldens start from the same weights and upstream gradients, whatever their versions."""
    was, now = ((set(each.rules.kept or ()), each.rules.fills_padding, each.rules.upstream) for each in (old, new))
    return was == now


def _with_devices_of(old: Golden, new: Golden) -> Golden:
    """A new golden of the same truth, with what the old one knew of single devices."""
    bounds: dict[Column, dict[Key, Gap]] = {}
    for column in old.calibrated:
        known = old.bounds[column]
        if general := new.bounds.get(column.general):
            bounds[column] = {key: wider(each, known.get(key, each)) for key, each in general.items()}
        elif column.general in new.impossible:
            bounds[column] = {key: known.get(key, UNBOUNDED) for key in new.tensors}
    segments = dict(new.segments)
    for column, was in old.segments.items() if new.options.stepwise else ():
        now = new.segments.get(column)
        if column in bounds or (column.device_type and now is None and column.general in new.segments):
            segments[column] = was
        elif now:  # A kernel stays held to its best accuracy. Only --calibrate accepts a worse one.
            segments[column] = replace(
                now, own={name: min(own, was.own.get(name, own)) for name, own in now.own.items()}
            )
    return replace(
        new,
        bounds=new.bounds | bounds,
        segments=segments,
        impossible=new.impossible | {column: why for column, why in old.impossible.items() if column.device_type},
        timings=old.timings,
    )
