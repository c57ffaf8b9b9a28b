"""Decides whether a golden needs recording, and what of the old one survives."""

import os
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch

from goldens.base.errors import DamagedGolden, MissingGolden, Refused
from goldens.base.wording import printable, record_command
from goldens.capture.trace import Tracer
from goldens.capture.user_code import CannotRun, attempt
from goldens.judge.blame import judged_layers
from goldens.judge.compare import compare
from goldens.judge.difference import difference
from goldens.judge.golden import Golden
from goldens.judge.tolerances import wider
from goldens.numerics.summary import UNBOUNDED, Gap
from goldens.report.text import describe_difference
from goldens.spec import keys
from goldens.spec.case import Case
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import FP64, Column, Lane, Precision, device_name, require_device
from goldens.store.files import load, save
from goldens.timing.cases import with_timings
from goldens.workflows.checking import check_lane
from goldens.workflows.measuring import calibrated, home_device, measure
from goldens.workflows.observing import observe


@dataclass(frozen=True)
class Recording:
    """`status` ("new", "changed" or "unchanged") and `str()` are public."""

    case: str
    status: str
    details: list[str] = field(default_factory=list)
    failing: bool = False
    """The model does not match its reference, so its checks will fail."""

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
) -> Recording:
    """Write a case's golden, unless the one at `path` is up to date. The flags are those of `goldens record`."""
    case = case if dtypes is None else replace(case, dtypes=dtypes)
    if calibrate:
        require_device(device_name(calibrate))
    old = _existing(Path(path), force)
    details: list[str] = []
    golden = _refreshed(case, old, force, accept_precision, details) if old else measure(case)
    if calibrate:
        golden = calibrated(case, golden, device_name(calibrate), accept_precision)
    if timings:
        golden = with_timings(case, golden, details)
    failures = _reference_failures(case, golden)
    if golden is old:
        return Recording(case.name, "unchanged", details + failures, bool(failures))
    if old:
        details += describe_difference(difference(old, golden), limit=5)
    if not dry_run:
        save(golden, Path(path))
    return Recording(case.name, "changed" if old else "new", details + _remarks(golden) + failures, bool(failures))


def _existing(path: Path, force: bool) -> Golden | None:
    try:
        return load(path)
    except MissingGolden:
        return None
    except DamagedGolden:
        if force:
            return None
        raise


def _failing_lanes(case: Case, golden: Golden) -> dict[Precision, bool]:
    """The precisions in which the source of the truth fails, each with whether it is the numbers alone that do."""
    failing = {}
    for precision in dict.fromkeys([golden.truth, *(p for p in golden.precisions if p in case.precisions)]):
        lane = Lane("cpu" if case.reference else home_device(case), precision)
        from_reference = case.reference is not None
        run = attempt(case, partial(observe, case, lane, golden.tensors, draws=golden.draws, reference=from_reference))
        if isinstance(run, CannotRun):
            failing[precision] = False
        else:
            comparison = compare(golden, lane, run.tensors, run.ties)
            if not comparison.ok:
                failing[precision] = not comparison.setup and not comparison.structure
        if golden.truth in failing:
            break
    return failing


def _calls_differ(case: Case, golden: Golden) -> bool:
    """Stale traces fail no test, but they would blame the wrong module."""
    stored = golden.of_kind(Kind.TRACE)
    if not stored:
        return False
    lane = Lane(home_device(case), golden.widest)
    if lane.column.general not in golden.bounds:
        return False
    tracer = Tracer()
    run = observe(case, lane, golden.tensors, probes=[tracer], draws=golden.draws)
    precision = compare(golden, lane, run.tensors, run.ties).precision
    layers = judged_layers(golden, golden.bounds_for(Lane(lane.device, precision)), tracer.events, shapes=False)
    return not len(layers) == len(tracer.events) == len(stored) or not all(layer.finding.ok for layer in layers)


def _refreshed(case: Case, old: Golden, force: bool, accept_precision: bool, details: list[str]) -> Golden:
    options = case.stored_options
    failing = _failing_lanes(case, replace(old, options=options))
    truth_stands = old.truth not in failing
    flag = record_command(case.name, "--accept-precision")
    lossy = [precision for precision, numbers_only in failing.items() if numbers_only]
    if truth_stands and lossy and not accept_precision:
        raise Refused(
            f"{case.name}: the math is unchanged, but {', '.join(lossy)} lost accuracy. Recording would widen the "
            f"tolerances and hide that. See `goldens check`; if it is intended: {flag}"
        )
    asked = {precision for precision in case.precisions if precision not in old.impossible}
    reasons = {
        "--force was given": force,
        f"{', '.join(failing)} no longer matched": bool(failing),
        "the options differ": options != old.options or case.name != old.name,
        "the lanes differ": asked != set(old.precisions),
    }
    reason = next((reason for reason, holds in reasons.items() if holds), None)
    # The traces of a model that fails its reference would replace those that can name the culprit.
    if reason is None and (not _calls_differ(case, old) or _reference_failures(case, old)):
        return old
    new = measure(case)
    lost = [precision for precision in old.precisions if precision in new.impossible and precision in case.precisions]
    if lost and not accept_precision:
        raise Refused(
            f"{case.name}: its {lost[0]} lane would be lost: {new.impossible[lost[0]]}. If that is intended: {flag}"
        )
    details.append(f"recorded again because {reason or 'the module calls differ'}")
    extras = {
        column: bounds for column, bounds in old.bounds.items() if column not in new.bounds and column.device_type
    }
    if truth_stands:
        return replace(new, bounds=new.bounds | _carried(extras, new), timings=old.timings)
    if extras:
        details.append(f"dropped the calibration of {', '.join(extras)}; measure it again with --calibrate")
    if old.timings:
        details.append(f"dropped the timings on {'; '.join(old.timings)}; measure them again with --timings")
    return new


def _carried(extras: dict[Column, dict[Key, Gap]], new: Golden) -> dict[Column, dict[Key, Gap]]:
    """Devices' own tolerances, for the new golden's tensors and never below its general ones."""
    carried = {}
    for column, bounds in extras.items():
        if general := new.bounds.get(column.general):
            carried[column] = {key: wider(bound, bounds.get(key, bound)) for key, bound in general.items()}
        elif column.precision in new.impossible:
            carried[column] = {key: bounds.get(key, UNBOUNDED) for key in new.tensors}
    return carried


def _reference_failures(case: Case, golden: Golden) -> list[str]:
    if not case.reference or "cpu" not in case.devices:
        return []
    results = (check_lane(case, golden, Lane("cpu", precision)) for precision in golden.precisions)
    failure = next((result for result in results if not result.ok), None)
    return [] if failure is None else ["the model does not match its reference:", *str(failure).splitlines()]


def _remarks(golden: Golden) -> list[str]:
    remarks = [
        *golden.notes,
        *(f"no {lane} lane: {why}" for lane, why in golden.impossible.items() if lane != FP64 or golden.truth == FP64),
    ]
    gradients = golden.of_kind(*keys.GRADIENTS).values()
    if gradients and all(summary.shape is None for summary in gradients):
        remarks.append(
            "no gradient was computed, so only the forward pass is checked. "
            "Look for detach() or no_grad(), or declare gradients='none'"
        )
    for precision in golden.precisions:
        blind, judged = golden.blind_tensors(golden.widened(Column(precision)))
        if blind:
            remarks.append(f"{precision} cannot judge {len(blind)} of {judged} tensors: zeros would pass for them")
    return remarks
