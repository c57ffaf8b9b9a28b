"""Gives the verdict on the runs of one lane of a model: its main run, and then the further ones."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch

from goldens.base.errors import ModelError
from goldens.checking.input_writes import with_input_writes
from goldens.checking.no_grad import has_no_grad_run, no_grad_case, no_grad_excuse, no_grad_golden
from goldens.checking.refusals import unopened_outputs
from goldens.checking.rounded_tables import with_rounded_tables
from goldens.checking.second_look import second_look, with_habits, with_second_look
from goldens.decoding.keys import is_scores
from goldens.decoding.verdict import allowing_near_ties, with_sampler
from goldens.diagnosis.explanation import Failure, explained
from goldens.diagnosis.hints import hints
from goldens.half.segmented_run import SegmentedRun, segmented_run
from goldens.judge.compare import compare_on_device
from goldens.judge.golden import Golden
from goldens.judge.outcome import Outcome, Verdict
from goldens.numerics.summary import identical
from goldens.report.text import describe
from goldens.run.executors.compiled import Compiled
from goldens.run.executors.eager import Executor
from goldens.run.runner import Observation, observe
from goldens.run.user_code import CannotRun, attempt
from goldens.spec.case import Case
from goldens.spec.keys import Kind
from goldens.spec.lanes import Lane
from goldens.tolerance.segments import RecordedSegments


@dataclass(frozen=True, repr=False)
class Result(Outcome):
    """What `check` found. It is true if the check passed, and `str()` gives the report.

    Attributes:
        ok: Whether the check passed.
        verdict: "ok", "math", "precision", "changed", "structure" or "setup".
        culprit: The name of the module at fault, "" for the top module, or None.
        location: The source line at fault, as "path/to/file.py:12", or None.
        operation: The operation at fault, such as "mul" or "backward of mul", or None.
        segment: For a training case, the first segment that differs, from 0. Otherwise None.
        stage: For a training case, the part of that segment that first differs. Otherwise None.
    """

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return describe(self)

    __repr__ = __str__


def judge(case: Case, golden: Golden, lane: Lane, executor: Executor, run: Callable[[Lane], Observation]) -> Result:
    """Give the verdict on `run(lane)`, which runs the model through `executor`, and on the lane's further runs."""
    result, found = _judge_run(case, golden, lane, executor, run)
    if not result.ok:
        return allowing_near_ties(result, case, golden, executor, found)
    return judge_further_runs(result, case, golden, executor, found)


def judge_further_runs(result: Result, case: Case, golden: Golden, executor: Executor, found: Observation) -> Result:
    """Go on from the result of a run that passed, to what the user's own runs would show besides."""
    if executor.eager:
        result = with_input_writes(with_sampler(result, golden, found), case, golden, found)
    if executor.eager and result.ok:
        run = partial(observe, case, truth=golden.tensors, draws=golden.draws)
        result = with_second_look(case, golden, run, partial(with_rounded_tables, result, case, golden, found))
    runs_no_grad = has_no_grad_run(case) and (executor.eager or isinstance(executor, Compiled))
    if not result.ok or not runs_no_grad or no_grad_excuse(result.lane.precision) in golden.excused:
        return result
    second = attempt(case, partial(judge_under_no_grad, case, golden, result.lane, executor, found))
    if isinstance(second, CannotRun):
        raise ModelError(f"{second.error}. It does so only under torch.no_grad()") from second.error.__cause__
    remark = "this shows only under torch.no_grad(): with gradients on, the model still matches"
    if second.ok:
        return replace(result, notes=list(dict.fromkeys([*result.notes, *second.notes])))
    return replace(second, notes=[remark, *second.notes])


def judge_under_no_grad(case: Case, golden: Golden, lane: Lane, executor: Executor, with_grad: Observation) -> Result:
    """Give the verdict on a lane's run under no_grad. `with_grad` is its run with gradients."""
    case, held = no_grad_case(case), no_grad_golden(golden)
    run = partial(observe, case, truth=held.tensors, executor=executor, draws=golden.draws)
    # Hooks turn some fast paths off, so the segments are judged in a run of their own.
    result, found = _judge_run(replace(case, stepwise=False), held, lane, executor, run)
    if not result.ok and case.reference and golden.of_kind(Kind.NO_GRAD):  # The other path may be the reference's.
        held = no_grad_golden(golden, own_truth=False)
        return _judge_run(case, held, lane, executor, partial(run, truth=held.tensors))[0]
    outputs = [key for key, summary in found.tensors.items() if key.kind == Kind.OUTPUT and summary.size]
    same_bits = all(
        key in with_grad.tensors and identical(found.tensors[key], with_grad.tensors[key]) for key in outputs
    )
    if result.ok and not same_bits and executor.eager and case.stepwise and held.segments_for(lane):
        return _judge_run(case, held, lane, executor, run)[0]
    return result


def _judge_run(
    case: Case, golden: Golden, lane: Lane, executor: Executor, run: Callable[[Lane], Observation], first: bool = True
) -> tuple[Result, Observation]:
    if not executor.eager:  # Only hooks can see the scores behind a model's tokens.
        golden = replace(golden, tensors={key: s for key, s in golden.tensors.items() if not is_scores(key)})
    segmented = segmented_run(case, golden, lane, executor)
    found = segmented.found if isinstance(segmented, SegmentedRun) else run(lane)
    comparison, remark = compare_on_device(golden, lane, found.tensors, found.ties, executor.kinds)
    result = replace(passed(case, golden, lane, executor.name), findings=comparison.findings)
    failure = Failure(case, golden, lane, executor, run, found, comparison)
    if not comparison.setup and not comparison.structure:
        result.notes.extend(filter(None, [remark, *unopened_outputs(case, found)]))
        end_to_end = segmented.measure() if isinstance(segmented, SegmentedRun) else segmented
        if end_to_end:
            result.notes.append(f"judged end to end only: {end_to_end}")
        elif isinstance(segmented, SegmentedRun):
            failed = segmented.failures(golden.segments_for(lane) or RecordedSegments())
            result = replace(result, failed_segments=failed, segmented=len(segmented.errors))
            failure = replace(failure, segment_culprit=segmented.module_of(failed[0].segment) if failed else None)
    blind, judged = golden.blind_tensors(golden.column_for(lane), stepwise=bool(result.segmented))
    result = replace(result, blind=len(blind), judged=judged)
    if comparison.ok and not result.failed_segments:
        return result, found
    if first and executor.eager and not comparison.setup and not comparison.structure:
        judge_again = partial(_judge_run, case, golden, lane, executor, run, first=False)
        if again := second_look(case, golden, lane, run, judge_again):
            return with_habits(again[0][0], comparison.findings, again[1]), found
    result = explained(result, failure)
    result.notes.extend(hints(failure, result.verdict))
    return result, found


def passed(case: Case, golden: Golden, lane: Lane, via: str) -> Result:
    return Result(
        case=case.name,
        lane=lane,
        via=via,
        verdict=Verdict.OK,
        recorded_with=golden.torch_version,
        checked_with=str(torch.__version__),
        has_reference=case.reference is not None,
        same_as=case.same_as.name if case.same_as else None,
    )
