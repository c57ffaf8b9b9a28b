"""Decides whether a golden needs recording again, and what of the old one survives."""

from dataclasses import replace
from functools import partial

from goldens.base.errors import Refused
from goldens.base.progress import showing_progress
from goldens.base.wording import record_command
from goldens.checking.as_recorded import as_recorded
from goldens.checking.checker import USUAL_RUNS
from goldens.checking.runnable import why_not
from goldens.judge.golden import Golden
from goldens.numerics.summary import UNBOUNDED, Gap
from goldens.recording.new_rules import new_golden
from goldens.recording.recorder import Recorder, Standing
from goldens.run.runner import Runner
from goldens.run.user_code import CannotRun, attempt
from goldens.spec.keys import Key
from goldens.spec.lanes import FP64, Column, Lane, Precision, has_device
from goldens.spec.rules import Rules
from goldens.tolerance.results import wider


def refreshed(recorder: Recorder, stored: Golden, force: bool, accept_precision: bool, details: list[str]) -> Golden:
    """The stored golden itself if it is up to date, and otherwise a new one. `details` gains the reasons."""
    case, old = as_recorded(recorder.case, stored)
    recorder = type(recorder)(case)
    with showing_progress(case.name, USUAL_RUNS * len(old.precisions)):
        standings = _standings(recorder, replace(old, options=case.stored_options))
    failing = [precision for precision, standing in standings.items() if standing.fails]
    lossy = [precision for precision, standing in standings.items() if standing.lost_accuracy]
    truth_stands, flag = old.truth not in failing, record_command(case.name, "--accept-precision")
    if truth_stands and lossy and not accept_precision:
        raise Refused(
            f"{case.name}: the math is unchanged, but {', '.join(lossy)} lost accuracy. Recording would widen the "
            f"tolerances and hide that. The failing test says where. If it is intended: {flag}"
        )
    if force:
        reason: str | None = "it was forced"
        recorder = type(recorder)(case.under(Rules(seed_names=case.rules.seed_names)))
    elif failing:
        reason = f"{', '.join(failing)} no longer matched"
    else:
        reason = _why_stale(recorder, old, standings[old.truth].stale_clues)
    if reason is None:
        return recorder.upgraded(old, details)
    new = replace(new_golden(recorder), renames=old.renames)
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


def reference_failures(recorder: Recorder, golden: Golden) -> list[str]:
    """The report of the first lane in which a model does not match its reference, on the CPU."""
    case = recorder.case
    if not case.reference or "cpu" not in case.devices:
        return []
    results = (recorder.checker(case, golden).check(Lane("cpu", precision)) for precision in golden.precisions)
    failure = next((result for result in results if not result.ok), None)
    return [] if failure is None else ["the model does not match its reference:", *str(failure).splitlines()]


def _standings(recorder: Recorder, golden: Golden) -> dict[Precision, Standing]:
    """How the source of the truth stands in each precision. If the truth's own fails, no other is tried."""
    case, standings = recorder.case, {}
    for precision in dict.fromkeys([golden.truth, *(each for each in golden.precisions if each in case.precisions)]):
        standing = attempt(case, partial(recorder.standing, golden, Lane(case.truth_device, precision)))
        standings[precision] = Standing(fails=True) if isinstance(standing, CannotRun) else standing
        if standings[golden.truth].fails:
            break
    return standings


def _why_stale(recorder: Recorder, golden: Golden, stale_clues: bool | None) -> str | None:
    """Why a golden that still passes needs recording again, if it does."""
    case = recorder.case
    if case.stored_options != golden.options or case.name != golden.name:
        return "the options differ"
    if {precision for precision in case.precisions if precision not in golden.impossible} != set(golden.precisions):
        return "the lanes differ"
    if not has_device(case.home_device):  # Only the reference can run here.
        return None
    reason = _what_runs_now(recorder.runner(golden), golden)
    # Stale clues fail no test, but they would misdirect the next failure.
    if reason is None and (recorder.has_stale_clues(golden) if stale_clues is None else stale_clues):
        reason = recorder.stale_clues
    # The traces of a model that fails its reference would replace those that can name the culprit.
    return None if reason is None or (golden.model_ran and reference_failures(recorder, golden)) else reason


def _what_runs_now(run: Runner, golden: Golden) -> str | None:
    case = run.case
    if not golden.model_ran:
        return f"the model can run here, on {case.home_device}"
    sides = [(run, case.home_device), *([(replace(run, reference=True), case.truth_device)] if case.reference else [])]
    for column in golden.impossible:
        is_wanted = not column.device_type and column in (FP64, *case.precisions)
        if is_wanted and not any(why_not(side, Lane(device, column.precision)) for side, device in sides):
            return f"it now runs in {column}"
    return None


def _seeded_alike(old: Golden, new: Golden) -> bool:
    """Whether the runs of two goldens start from the same weights and upstream gradients, whatever their versions."""
    rules = old.rules, new.rules
    was, now = ((set(each.kept or ()), each.fills_padding, each.upstream, each.checkpoint) for each in rules)
    return was == now


def _with_devices_of(old: Golden, new: Golden) -> Golden:
    """A new golden of the same truth, with what the old one knew of single devices."""
    tolerances: dict[Column, dict[Key, Gap]] = {}
    for column in old.calibrated:
        known = old.tolerances[column]
        if general := new.tolerances.get(column.general):
            tolerances[column] = {key: wider(each, known.get(key, each)) for key, each in general.items()}
        elif column.general in new.impossible:
            tolerances[column] = {key: known.get(key, UNBOUNDED) for key in new.tensors}
    segments = dict(new.segments)
    for column, was in old.segments.items() if new.options.stepwise else ():
        now = new.segments.get(column)
        if column in tolerances or (column.device_type and now is None and column.general in new.segments):
            segments[column] = was
        elif now:  # A kernel stays held to its best accuracy. Only --calibrate accepts a worse one.
            segments[column] = replace(
                now, own={name: min(own, was.own.get(name, own)) for name, own in now.own.items()}
            )
    return replace(
        new,
        tolerances=new.tolerances | tolerances,
        segments=segments,
        impossible=new.impossible | {column: why for column, why in old.impossible.items() if column.device_type},
        timings=old.timings,
    )
