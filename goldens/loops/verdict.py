"""Gives the verdict on one lane of a training case: the first optimiser step that differs, and the stage."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from goldens.base.errors import CaseError
from goldens.base.torch_private import has_compiled
from goldens.judge.compare import Finding, compare
from goldens.judge.curve import loss_curve
from goldens.judge.golden import Bounds, Golden
from goldens.judge.outcome import AnyOutcome, Verdict
from goldens.judge.verdicts import verdict_on_numbers
from goldens.loops.departure import (
    Departure,
    blind_from,
    clue_to,
    cuts_batches_anew,
    first_departure,
    loop_findings,
    starts_alike,
)
from goldens.loops.equal_loops import of_equal_loop, unpaired_yields
from goldens.loops.first_calls import CheckModel, fault_in_model
from goldens.loops.report import describe_blindness, describe_departure, describe_lost_autocast
from goldens.loops.runner import LoopRun, observe_loop
from goldens.loops.watch.steps import LoopLog
from goldens.run.fp64_device import where_fp64_fits
from goldens.run.probes import Probe
from goldens.run.user_code import CannotRun, attempt
from goldens.spec.case import Case
from goldens.spec.keys import Kind
from goldens.spec.lanes import FP32, FP64, Lane
from goldens.spec.loop_keys import Part, Stage


class LoopRunner(Protocol):
    def __call__(self, lane: Lane, *, probes: Sequence[Probe] = (), clues: bool = False) -> LoopRun: ...


@dataclass(frozen=True)
class Judgement:
    """One run of a loop, held against the golden."""

    lane: Lane
    run: LoopRun
    setup: list[str]
    structure: list[str]
    bounds: Bounds
    findings: list[Finding]
    remark: str = ""

    @property
    def departure(self) -> Departure | None:
        return first_departure(self.findings)

    @property
    def ok(self) -> bool:
        return not self.setup and not self.structure and self.departure is None


def judgement(case: Case, golden: Golden, lane: Lane, run: LoopRun) -> Judgement:
    given = compare(golden, lane, run.tensors, run.ties, kinds=())

    def within(bounds: Bounds, remark: str = "") -> Judgement:
        findings = [] if given.setup or given.structure else loop_findings(golden, bounds, run.tensors)
        if case.same_as:
            findings = of_equal_loop(findings, golden, bounds, run.tensors)
        return Judgement(lane, run, given.setup, given.structure, bounds, findings, remark)

    lenient = partial(within, golden.fp32_bounds(lane.device)) if lane.precision == FP64 else None
    if lenient and given.precision == FP32:
        return lenient("the kept weights differ by fp32 rounding, so fp32's tolerances applied")
    strict = within(golden.bounds_for(lane))
    if lenient and not strict.ok and lane.device_type != golden.device:
        found = lenient(f"fp64 on {lane.device_type} is only as accurate as fp32, so fp32's tolerances applied")
        # Either it passes, or its first departure is a real one and not that device's rounding.
        return found if found.ok else replace(found, remark="")
    return strict


def judge_loop(passed: AnyOutcome, case: Case, golden: Golden, run: LoopRunner, check: CheckModel) -> AnyOutcome:
    """Give the verdict on the loop in the lane of `passed`, which is the result of a pass.

    A failure costs further runs: one in fp64, and the model's first calls.
    """
    lane = passed.lane
    own = judgement(case, golden, lane, run(lane))
    if own.setup or own.structure:
        verdict = Verdict.SETUP if own.setup else Verdict.STRUCTURE
        return replace(passed, verdict=verdict, changes=own.setup or own.structure)
    column = golden.column_for(lane)
    blind, count = golden.blind_tensors(column)
    unjudged = blind_from(golden, column)
    notes = [own.remark, own.run.remark, "" if unjudged is None else describe_blindness(lane.precision, unjudged)]
    if case.same_as:
        notes += unpaired_yields(case.same_as.name, own.findings)
    result = replace(
        passed,
        findings=own.findings,
        blind=len(blind),
        judged=count,
        notes=list(filter(None, notes)),
        curve=loss_curve(golden.tensors, own.bounds, own.run.tensors),
    )
    departure, lost = own.departure, lost_autocast(golden, lane, own.run)
    if lost and (departure is None or lost[0] <= departure.step):
        changes = [describe_lost_autocast(lost[1], lane)]
        return replace(result, verdict=Verdict.STRUCTURE, step=lost[0], stage=Stage.FORWARD, changes=changes)
    return result if departure is None else _explained(result, case, golden, own, run, check)


def loop_excess(case: Case, golden: Golden, lane: Lane, probe: Probe) -> float:
    """The worst error over tolerance in a run with a probe. Above 1, the test would fail."""
    run = attempt(case, partial(observe_loop, case, lane, golden.tensors, [probe], draws=golden.draws))
    found = None if isinstance(run, CannotRun) else judgement(case, golden, lane, run)
    if found is None or found.setup or found.structure:
        return math.inf
    return max((finding.excess for finding in found.findings), default=0.0)


def refuse_dropout(case: Case, log: LoopLog, how: str) -> None:
    """Raise for a failed loop whose model cannot have drawn the recorded masks. `how` says what the loop does."""
    if log.model_drew:
        raise CaseError(
            f"{case.name}: the model draws random numbers, as active dropout does, and the loop {how}. "
            "It then draws other ones, so the two cannot be compared. Set dropout to 0 in this case."
        )


def lost_autocast(golden: Golden, lane: Lane, run: LoopRun) -> tuple[int, str] | None:
    """The first step in which a module that ran under autocast no longer does, and that module."""
    recorded, calls = golden.autocast.get(lane.precision, []), run.log.autocast
    nowhere = bool(recorded) and not any(calls.values())
    return next((place for place, was_on in calls.items() if not was_on and (nowhere or place[1] in recorded)), None)


def _explained(
    result: AnyOutcome,
    case: Case,
    golden: Golden,
    own: Judgement,
    run: LoopRunner,
    check: CheckModel,
) -> AnyOutcome:
    def with_clues(lane: Lane) -> Judgement | None:
        found = attempt(case, partial(run, lane, clues=True))
        return None if isinstance(found, CannotRun) else judgement(case, golden, lane, found)

    def passes_eagerly() -> bool:
        found = attempt(case, partial(run, own.lane, probes=[Probe()]))
        return not isinstance(found, CannotRun) and judgement(case, golden, own.lane, found).ok

    exact = None
    if golden.truth == FP64:
        exact = where_fp64_fits(own.lane.device, lambda device: with_clues(Lane(device, FP64)))
    if exact and exact.departure and not exact.run.facts.narrow:
        verdict, evidence = Verdict.MATH, exact
        result.notes.extend(["the errors are those of the fp64 run"] * (own.lane.precision != FP64))
    else:
        again = exact if own.lane.precision == FP64 else with_clues(own.lane)
        evidence = again if again and again.departure else own
        verdict = Verdict.PRECISION if exact and exact.ok else Verdict.CHANGED
    departure = evidence.departure
    assert departure
    if case.same_as and departure.follows_model and cuts_batches_anew(golden, evidence.bounds, evidence.run.tensors):
        refuse_dropout(case, evidence.run.log, f"cuts its batches in another way than {case.same_as.name}")
    if verdict != Verdict.MATH and own.lane.precision != FP64 and has_compiled() and passes_eagerly():
        verdict = verdict_on_numbers(False if exact else None, departure.failed, eager_passes=True)
        result = replace(result, eager_passes=True)
    elif verdict == Verdict.PRECISION and any(finding.far_beyond_rounding for finding in departure.failed):
        verdict = Verdict.CHANGED
        result.notes.append("fp64 still matches, so the fault is in what the loop does in this lane alone")
    return _placed(replace(result, verdict=verdict), case, golden, evidence, departure, check)


def _placed(
    result: AnyOutcome, case: Case, golden: Golden, evidence: Judgement, departure: Departure, check: CheckModel
) -> AnyOutcome:
    """Give a failure its step and its stage, and a module if the model is at fault."""
    found, log, bounds = evidence.run.tensors, evidence.run.log, evidence.bounds
    clue = clue_to(departure, golden, bounds, found)
    stage, fault = (clue or departure).part.stage, None
    is_explained = clue is not None and clue.part in (Part.COPY, Part.INPUT)
    if departure.follows_model and not is_explained and starts_alike(golden, bounds, found):
        fault = fault_in_model(case, golden, evidence.lane, log, check)
    if fault is not None:
        if stage == Stage.GRADIENTS:
            in_forward = any(finding.key.kind == Kind.OUTPUT and not finding.ok for finding in fault.findings)
            stage = Stage.FORWARD if in_forward else Stage.BACKWARD
        result = replace(
            result, culprit=fault.culprit, location=fault.location, operation=fault.operation, source=fault.source
        )
    stage, changes = describe_departure(golden, found, log.groups, departure, clue, stage, fault is not None)
    return replace(result, step=(clue or departure).step, stage=stage, changes=changes, findings=departure.findings)
