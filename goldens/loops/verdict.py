"""Gives the verdict on one lane of a training case: the first optimiser step that differs, and the stage."""

from dataclasses import replace
from functools import partial

from goldens.base.errors import CaseError
from goldens.checking.checker import Checker
from goldens.checking.result import Result, passed
from goldens.checking.second_look import with_second_look
from goldens.diagnosis.explanation import Failure
from goldens.judge.golden import Golden
from goldens.judge.outcome import Verdict
from goldens.judge.verdicts import verdict_on_numbers
from goldens.loops.curve import loss_curve
from goldens.loops.departure import Departure, blind_from, clue_to, cuts_batches_anew, first_departure, starts_alike
from goldens.loops.equal_loops import unpaired_yields
from goldens.loops.first_calls import fault_in_model
from goldens.loops.report import describe_blindness, describe_departure, describe_lost_autocast, loop_headline
from goldens.loops.runner import LoopRun, LoopRunner, as_loop_run
from goldens.loops.watch.steps import LoopLog
from goldens.run.executors.compiled import Compiled
from goldens.run.executors.deployed import Deployed
from goldens.run.runner import Runner
from goldens.run.user_code import CannotRun
from goldens.spec.case import Case
from goldens.spec.keys import Kind
from goldens.spec.lanes import FP64, Lane
from goldens.spec.loop_keys import Part, Stage


class LoopChecker(Checker):
    """Checks a training loop."""

    runner = LoopRunner
    always_autocasts = True

    def verdict(self, run: Runner, lane: Lane) -> Result:
        if isinstance(run.executor, Compiled | Deployed):
            raise CaseError(f"{self.case.name}: a training loop runs eagerly, so it has no {run.executor.name} check.")
        return with_second_look(run, self.golden, partial(judge_loop, run, self.golden, lane))


def judge_loop(run: Runner, golden: Golden, lane: Lane) -> Result:
    """Give the verdict on a loop. A failure costs further runs: one in fp64, and the model's first calls."""
    case, found = run.case, as_loop_run(run(lane))
    result, comparison = passed(case, golden, lane, run.executor.name), run.compare(golden, lane, found)
    if comparison.changes:
        verdict = Verdict.SETUP if comparison.setup else Verdict.STRUCTURE
        return replace(result, verdict=verdict, changes=comparison.changes)
    column = golden.column_for(lane)
    (blind, count), unjudged = golden.blind_tensors(column), blind_from(golden, column)
    curve = loss_curve(golden.tensors, comparison.tolerances, found.tensors)
    result = replace(result, findings=comparison.findings, blind=len(blind), judged=count, curve=curve).noting(
        comparison.remark,
        found.remark,
        None if unjudged is None else describe_blindness(lane.precision, unjudged),
        *(unpaired_yields(case.same_as.name, comparison.findings) if case.same_as else ()),
    )
    departure, lost = first_departure(comparison.findings), lost_autocast(golden, lane, found)
    if lost and (departure is None or lost[0] <= departure.step):
        changes = [describe_lost_autocast(lost[1], lane)]
        return _at(replace(result, verdict=Verdict.STRUCTURE, changes=changes), lost[0], Stage.FORWARD)
    return result if departure is None else _explained(result, Failure(run, golden, lane, found, comparison))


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


def _at(result: Result, step: int, stage: Stage) -> Result:
    return replace(result, step=step, stage=stage, headline=loop_headline(step, stage))


def _with_clues(failure: Failure) -> Failure:
    """The same failure, from a run that gathers clues."""
    run, golden, lane = failure.run, failure.golden, failure.lane
    found = run.attempt(lane)
    if isinstance(found, CannotRun) or not (comparison := run.compare(golden, lane, found)).failed:
        return failure
    return replace(failure, found=found, comparison=comparison)


def _explained(result: Result, own: Failure) -> Result:
    assert isinstance(own.run, LoopRunner)
    case, golden, lane = own.run.case, own.golden, own.lane
    own = replace(own, run=replace(own.run, clues=True))
    own = _with_clues(own) if lane.precision == FP64 else own
    wide = own.in_fp64()
    fp64_differs = bool(wide.comparison.failed) if isinstance(wide, Failure) and not wide.comparison.changes else None
    if isinstance(wide, Failure) and fp64_differs:
        evidence = wide
        result = result if lane.precision == FP64 else result.noting("the errors are those of the fp64 run")
    else:
        evidence = own if lane.precision == FP64 else _with_clues(own)
    found, departure = as_loop_run(evidence.found), first_departure(evidence.comparison.findings)
    assert departure
    if (
        case.same_as
        and departure.follows_model
        and cuts_batches_anew(golden, evidence.comparison.tolerances, found.tensors)
    ):
        refuse_dropout(case, found.log, f"cuts its batches in another way than {case.same_as.name}")
    eager_passes = not fp64_differs and lane.precision != FP64 and own.passes_eagerly()
    verdict = verdict_on_numbers(fp64_differs, departure.failed, eager_passes, knows_lane=True)
    if verdict == Verdict.CHANGED and fp64_differs is False:
        result = result.noting("fp64 still matches, so the fault is in what the loop does in this lane alone")
    return _placed(replace(result, verdict=verdict, eager_passes=eager_passes), evidence, departure)


def _placed(result: Result, evidence: Failure, departure: Departure) -> Result:
    """Give a failure its step and its stage, and a module if the model is at fault."""
    golden, tolerances = evidence.golden, evidence.comparison.tolerances
    found, log = evidence.found.tensors, as_loop_run(evidence.found).log
    clue = clue_to(departure, golden, tolerances, found)
    stage, fault = (clue or departure).part.stage, None
    is_explained = clue is not None and clue.part in (Part.COPY, Part.INPUT)
    if departure.follows_model and not is_explained and starts_alike(golden, tolerances, found):
        fault = fault_in_model(evidence.run.case, golden, evidence.lane, log)
    if fault is not None:
        if stage == Stage.GRADIENTS:
            in_forward = any(finding.key.kind == Kind.OUTPUT and not finding.ok for finding in fault.findings)
            stage = Stage.FORWARD if in_forward else Stage.BACKWARD
        result = replace(
            result, culprit=fault.culprit, location=fault.location, operation=fault.operation, source=fault.source
        )
    stage, changes = describe_departure(golden, found, log.groups, departure, clue, stage, fault is not None)
    return _at(replace(result, changes=changes, findings=departure.findings), (clue or departure).step, stage)
