"""Finds the source line and the operation behind a failure. docs/methods/finding-the-line.md has the method."""

import linecache
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np

from goldens.decoding.keys import CHOICES, is_scores
from goldens.diagnosis.lost_precision import lossy_operation
from goldens.diagnosis.operation_errors import OperationErrors, Signatures
from goldens.diagnosis.value_log import ValueLog
from goldens.diagnosis.value_search import Search, Suspect, fingerprints_of
from goldens.judge.blame import first_to_differ, heals
from goldens.judge.compare import compare
from goldens.judge.golden import Golden
from goldens.judge.outcome import AnyOutcome, FaultyLine
from goldens.run.executors.eager import EAGER
from goldens.run.fp64_device import where_fp64_fits
from goldens.run.runner import Observation, Runner
from goldens.run.user_code import CannotRun
from goldens.spec import keys
from goldens.spec.events import Crossing
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import FP64, Lane, has_device
from goldens.spec.operations import Line

MOST_FINGERPRINTS = 20_000
"""A golden stores all of a run's fingerprints or none, since a missing one would be taken for a fault."""


def with_fingerprints(run: Runner, golden: Golden) -> Golden:
    """The golden with the fingerprints of its truth. With a reference, the model's are added if it is right."""
    case = run.case
    runs = [(case.truth_device, case.reference is not None)]
    if case.reference and has_device(case.home_device) and FP64 not in golden.impossible:
        runs.append((case.home_device, False))
    values = []
    for device, reference in runs if golden.truth == FP64 else ():
        lane = Lane(device, FP64)
        logged = _logged(replace(run, reference=reference), lane, ValueLog(finds_places=False))
        if logged is None or not (comparison := compare(golden, lane, logged[1])).ok or comparison.remark:
            break
        values += logged[0].values
    fingerprints = fingerprints_of(values)
    return replace(golden, fingerprints=fingerprints if len(fingerprints) <= MOST_FINGERPRINTS else np.empty(0))


def _logged(run: Runner, lane: Lane, log: ValueLog) -> tuple[ValueLog, Observation] | None:
    found = run.through(EAGER).attempt(lane, log)
    return None if isinstance(found, CannotRun) or not log.complete else (log, found)


def changed_math(run: Runner, golden: Golden, device: str, failed: Collection[Key]) -> Suspect | None:
    """Where the fp64 run first computes a value that the golden does not know, on the way to the `failed` results."""
    if not len(golden.fingerprints):
        return None
    case, logged = run.case, where_fp64_fits(device, lambda place: _logged(run, Lane(place, FP64), ValueLog()))
    if logged is None:
        return None
    log, users = logged[0], logged[1].facts.users
    own = [
        Key(key.kind, name)
        for key in failed
        for name in (users.get(key.name, ()) if users and key.kind in (Kind.GRAD, Kind.BUFFER) else [key.name])
    ]
    search = Search(log.values, golden.fingerprints, other_model=case.reference is not None)
    forward = [log.results[key] for key in own if key.kind not in keys.GRADIENTS and key in log.results]
    if any(map(is_scores, failed)):  # The model does not return its scores, so start from what was chosen among.
        forward += [old for new in log.values if new.operation and new.operation.name in CHOICES for old in new.sources]
    if search.unknown.intersection(forward):
        return search.in_forward(forward)
    gradients = [key for key in own if key.kind in keys.GRADIENTS]
    leaves = {Key(Kind.WEIGHT if key.kind == Kind.GRAD else Kind.INPUT, key.name) for key in gradients}
    return search.in_backward([log.results[key] for key in gradients if key in log.results], leaves)


def lost_precision(run: Runner, lane: Lane, module: str | None, backward_only: bool) -> Suspect | None:
    """The operation in a module's own code that loses the lane's precision. With no module, any may be it."""
    signatures = Signatures()

    def code_in_fp64(device: str) -> set[object] | None:
        if device != lane.device:  # The model may run other code there.
            return None
        wide = run.attempt(Lane(device, FP64), signatures)
        return None if isinstance(wide, CannotRun) else signatures.seen

    errors = OperationErrors(module, where_fp64_fits(lane.device, code_in_fp64))
    if isinstance(run.attempt(lane, errors), CannotRun):
        return None
    return lossy_operation(errors.losses, lane, backward_only)


def located(result: AnyOutcome, fault: Suspect | None) -> AnyOutcome:
    """Add a fault's place to a result, unless it lies outside the module that the result already blames."""
    if fault is None:
        return result
    operation = fault.operation
    # A harmless rewrite may mislead the traces. Values alone cannot show that: a flipped router picks known rows too.
    if result.culprit in fault.rewritten and heals(result.layers):
        result = replace(result, culprit=None, call=None)
    if result.culprit and result.culprit not in (call.module for call in operation.calls):
        return result
    if result.culprit is None and operation.calls:
        result = replace(result, culprit=operation.module)
    if fault.given:
        return result.noting(f"the {fault.given} has other values than it was recorded with")
    name = f"cast to {fault.cast_to}" if fault.cast_to else operation.name.strip("_")
    if operation.derived and operation.forward:
        name = f"backward of {operation.forward.name.strip('_')}"
    call = next((call.index for call in operation.calls if call.module == result.culprit), result.call)
    if handing := _line_that_passed(result, fault):
        source = FaultyLine(
            "an argument that is passed here changes the result of", _text(handing), None, None, fault.doubt
        )
        return replace(result, location=_place(handing), operation=name, source=source, call=call)
    if not operation.lines:
        return replace(result, operation=name)
    line, callers = operation.lines[0], [line for line in operation.lines if line != operation.lines[0]]
    made = fault.last_right.lines[:1] if fault.last_right else ()
    distant = [_place(other) for other in made if other.file != line.file or abs(other.number - line.number) > 1]
    source = FaultyLine(
        fault.what, _text(line), _place(callers[0]) if callers else None, next(iter(distant), None), fault.doubt
    )
    return replace(result, location=_place(line), operation=name, source=source, call=call)


def _line_that_passed(result: AnyOutcome, fault: Suspect) -> Line | None:
    """The line that called the operation's module, if the traces show that it passed a wrong, but known, argument."""
    first, operation = first_to_differ(result.layers), fault.operation
    if first is None or first[0] != result.culprit or first[1].phase != Crossing.ENTERED or operation.backward:
        return None
    call = first[1].call
    if call not in operation.calls or (fault.last_right and call in fault.last_right.calls):
        return None
    line = operation.call_lines[operation.calls.index(call)]
    return None if (line,) == operation.lines[:1] else line


def _text(line: Line) -> str:
    return linecache.getline(line.file, line.number).strip()


def _place(line: Line) -> str:
    """A path that is relative to the working directory, if the file is under it."""
    path, here = Path(line.file).resolve(), Path.cwd().resolve()
    return f"{path.relative_to(here) if path.is_relative_to(here) else path}:{line.number}"
