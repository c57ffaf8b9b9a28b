"""Records a case, and says what that did."""

import os
from collections.abc import Collection
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

import torch

from goldens.base.errors import DamagedGolden, MissingGolden, ModelError
from goldens.base.wording import FunctionAdvice, advising, printable, record_command
from goldens.checking.as_recorded import as_recorded
from goldens.diff.difference import difference
from goldens.diff.report import describe_difference
from goldens.judge.golden import Golden
from goldens.judge.outcome import Numbers
from goldens.recording.device_calibration import calibrated
from goldens.recording.new_rules import new_golden
from goldens.recording.refresh import reference_failures, refreshed
from goldens.report.segments import segment_remarks
from goldens.report.text import older_rules
from goldens.run.user_code import without_place
from goldens.spec.case import Case
from goldens.spec.lanes import FP64, Column, Lane, device_name, require_device
from goldens.store.files import load, save
from goldens.timing.cases import with_timings
from goldens.verbs.check import check_lane
from goldens.verbs.kinds import kind_of

RECORDING = ContextVar("recording", default=False)
"""Whether `record` is running. A case that reads its data only once then makes sure that it can be read again."""


NOT_ACCEPTED = "not accepted"
_ACCEPTED = {
    Numbers.SAME: "the numbers are the same",
    Numbers.CHANGED: "ACCEPTED a change of the numbers",
    Numbers.NOT_COMPARED: "ACCEPTED numbers that could not be compared with the old ones",
}


@dataclass(frozen=True)
class RecordFlags:
    """The keyword arguments of `record`."""

    dry_run: bool = False
    force: bool = False
    accept_precision: bool = False
    calibrate: str | None = None
    timings: bool = False
    same_numbers: bool = False


@dataclass(frozen=True)
class Recording:
    """What `record` did. `str()` gives the details.

    Attributes:
        status: "new", "changed" or "unchanged". With `same_numbers`, it is "not accepted" for a golden that was left.
        numbers: Whether the numbers were those of the old golden: "same", "changed" or "not compared".
    """

    case: str
    status: str
    details: list[str] = field(default_factory=list)
    failing: bool = False
    """The model does not match its reference, so its checks will fail."""
    numbers: Numbers = Numbers.SAME

    def __str__(self) -> str:
        return "\n".join([f"{printable(self.case)}: {self.status}", *(f"  {printable(line)}" for line in self.details)])


def record(
    case: Case,
    path: str | os.PathLike[str],
    dtypes: Collection[torch.dtype] | None = None,
    *,
    force: bool = False,
    accept_precision: bool = False,
    calibrate: str | None = None,
    timings: bool = False,
    dry_run: bool = False,
    same_numbers: bool = False,
) -> Recording:
    """Write a case's golden, unless the one at `path` is up to date.

    Args:
        case: What to record. A case with `same_as` has no golden of its own, so nothing is written for it.
        path: Where the golden is, or will be. An old one is replaced in one step.
        dtypes: The lanes' dtypes, in place of the case's.
        force: Also record a golden that is up to date or damaged.
        accept_precision: Accept lost accuracy, which widens tolerances.
        calibrate: A device, such as "cuda", whose own rounding is added to its tolerances.
        timings: Store this hardware's timing ratios.
        dry_run: Say what would change, and write nothing.
        same_numbers: Write the golden only if the old one's numbers are proven to be the same.

    Returns:
        A recording whose `status` is "new", "changed" or "unchanged", and whose `str()` says what changed.

    Raises:
        Unavailable: This machine lacks the device.
        GoldenError: The model raised, the old file is damaged, or the golden would protect nothing.

    Example:
        >>> print(goldens.record(case, "net.h5", dtypes=[torch.float32, torch.float16]))
        Net: new
    """
    if case.same_as:
        with advising(FunctionAdvice(os.fspath(path), "case.same_as")):
            remark = f"it is held to {case.same_as.name}'s golden. To record that: {record_command(case.same_as.name)}"
        return Recording(case.name, "unchanged", [remark])
    case = case if dtypes is None else replace(case, dtypes=dtypes)
    with advising(FunctionAdvice(os.fspath(path), dtypes=tuple(map(str, dtypes or ())))):
        token = RECORDING.set(True)
        try:
            return _recorded(
                case, Path(path), RecordFlags(dry_run, force, accept_precision, calibrate, timings, same_numbers)
            )
        finally:
            RECORDING.reset(token)


def _recorded(case: Case, path: Path, flags: RecordFlags) -> Recording:
    if flags.calibrate:
        require_device(device_name(flags.calibrate))
    old, kind = _existing(path, case.name, flags.force), kind_of(case)
    against_old = cache(partial(_first_other_numbers, case, old))
    if flags.same_numbers and (other := against_old()):
        return Recording(case.name, NOT_ACCEPTED, other[1].splitlines(), numbers=other[0])
    details: list[str] = []
    if old and old.options.loop == case.stored_options.loop:
        golden = refreshed(kind(case), old, flags.force, flags.accept_precision, details)
    else:
        golden = new_golden(kind(case))
    recorder = kind(as_recorded(case, golden)[0])
    if flags.calibrate:
        golden = calibrated(recorder, golden, device_name(flags.calibrate), flags.accept_precision)
    if flags.timings:
        golden = with_timings(recorder.case, golden, details)
    failures = reference_failures(recorder, golden)
    details += older_rules(case.name, golden)
    if golden is old:
        return Recording(case.name, "unchanged", details + failures, bool(failures))
    numbers = Numbers.NOT_COMPARED
    if old:
        numbers = other[0] if golden.tensors is not old.tensors and (other := against_old()) else Numbers.SAME
        change = difference(_placeless(old), _placeless(golden))
        if numbers == Numbers.SAME:  # Weights with new names are seeded anew, which moves every value.
            change = replace(change, values=[], widened=[] if change.values else change.widened, undeclared={})
        details = [_ACCEPTED[numbers], *details, *describe_difference(change, limit=5)]
    if not flags.dry_run:
        save(_placeless(golden), path)
    details += recorder.remarks(golden) + _remarks(golden)
    return Recording(case.name, "changed" if old else "new", details + failures, bool(failures), numbers)


def _first_other_numbers(case: Case, golden: Golden | None) -> tuple[Numbers, str] | None:
    """Check the source of the truth in each lane of its old golden. Gives the first that is not the same, and why."""
    if golden is None:
        return Numbers.NOT_COMPARED, "it has no golden to compare the numbers with"
    source, compared = case.under(golden.rules).source_of_truth, False
    for precision in (each for each in golden.precisions if each in case.precisions):
        try:
            result = check_lane(source, golden, Lane(case.truth_device, precision))
        except ModelError as error:
            return Numbers.NOT_COMPARED, str(error)
        if result.numbers != Numbers.SAME:
            return result.numbers, str(result)
        compared = True
    return None if compared else (Numbers.NOT_COMPARED, "the case and its golden have no lane in common")


def _placeless(golden: Golden) -> Golden:
    """The golden without the files and lines in its reasons, so that moving code changes no file."""
    return replace(
        golden,
        notes=list(map(without_place, golden.notes)),
        impossible={column: without_place(why) for column, why in golden.impossible.items()},
        excused={what: without_place(why) for what, why in golden.excused.items()},
        segments={
            column: replace(s, unavailable=without_place(s.unavailable)) for column, s in golden.segments.items()
        },
    )


def _existing(path: Path, name: str, force: bool) -> Golden | None:
    try:
        return load(path, name)
    except MissingGolden:
        return None
    except DamagedGolden:
        if force:
            return None
        raise


def _remarks(golden: Golden) -> list[str]:
    remarks = [
        *golden.notes,
        *(f"no {lane} lane: {why}" for lane, why in golden.impossible.items() if lane != FP64 or golden.truth == FP64),
    ]
    remarks += [f"not checked: {what}, since {why}" for what, why in golden.excused.items()]
    for precision in golden.precisions:
        blind, judged = golden.blind_tensors(Column(precision))
        if blind:
            remarks.append(f"{precision} cannot judge {len(blind)} of {judged} tensors: zeros would pass for them")
    return remarks + segment_remarks(golden, limit=3)
