"""Gives the verdict on one lane of a model: on its main run, and then on the further ones."""

from dataclasses import replace
from functools import partial

from goldens.base.errors import CaseError, ImpossibleLane, ModelError
from goldens.checking.checker import Checker
from goldens.checking.hidden_rounding import with_hidden_rounding
from goldens.checking.input_writes import with_input_writes
from goldens.checking.no_grad import has_no_grad_run, no_grad_case, no_grad_excuse, no_grad_golden
from goldens.checking.refusals import refuse_draws, unopened_outputs
from goldens.checking.result import Result, passed
from goldens.checking.rounded_tables import with_rounded_tables
from goldens.checking.runnable import skip_if_too_wide, why_not
from goldens.checking.second_look import second_look, with_habits, with_second_look
from goldens.decoding.keys import is_scores
from goldens.decoding.runner import DecodingRunner
from goldens.decoding.verdict import allowing_near_ties, with_sampler
from goldens.diagnosis.explanation import Failure, explained
from goldens.diagnosis.hints import hints
from goldens.half.segmented_run import SegmentedRun, segmented_run
from goldens.judge.golden import Golden
from goldens.judge.outcome import Verdict
from goldens.numerics.summary import identical
from goldens.quantised.layer_losses import loss_notes
from goldens.run.executors.compiled import Compiled
from goldens.run.executors.deployed import Deployed
from goldens.run.executors.eager import EAGER
from goldens.run.runner import Observation, Runner
from goldens.run.user_code import CannotRun, attempt
from goldens.spec.keys import Kind
from goldens.spec.lanes import FP64, Lane


class ModelChecker(Checker):
    """Checks a model, which is run forward and backward once."""

    runner = DecodingRunner

    def verdict(self, run: Runner, lane: Lane) -> Result:
        case, golden, executor = self.case, self.golden, run.executor
        if lane.precision == FP64 and not executor.runs_fp64:
            raise CaseError(
                f"{case.name}: the fp64 lane promotes each operation as it runs, so it is always eager. "
                f"Check the {executor.name} run in fp32."
            )
        if isinstance(executor, Deployed):
            refuse_draws(case, golden, executor.name)
        result = attempt(case, partial(judge, run, golden, lane))
        if isinstance(result, CannotRun):
            if executor.eager:
                skip_if_too_wide(run, golden, lane, result)
            raise result.error
        return self._allowing_for_port(result, run, lane) if case.same_as and not result.ok else result

    def _allowing_for_port(self, failed: Result, run: Runner, lane: Lane) -> Result:
        """Recording never saw whether a model with `same_as=` has a true fp64 form."""
        case, golden, eager = self.case, self.golden, run.through(EAGER)
        if lane.precision == FP64 and not case.lists(FP64) and (reason := why_not(eager, lane)):
            raise ImpossibleLane(f"{case.name} has no {lane} lane: {reason}")
        lenient = with_hidden_rounding(eager, golden, lane.device) if failed.verdict == Verdict.MATH else golden
        return failed if lenient is golden else judge(run, lenient, lane).noting(lenient.notes[-1])


def judge(run: Runner, golden: Golden, lane: Lane) -> Result:
    """Give the verdict on a lane's main run and on its further ones."""
    result, found = _judge_run(run, golden, lane)
    if not result.ok:
        result = allowing_near_ties(result, run, golden, found)
    return judge_further_runs(result, run, golden, found) if result.ok else result


def judge_further_runs(result: Result, run: Runner, golden: Golden, found: Observation) -> Result:
    """Go on from the result of a run that passed, to what the user's own runs would show besides."""
    executor, lane = run.executor, result.lane
    if executor.eager:
        result = with_input_writes(with_sampler(result, golden, found), run, golden, found)
    if executor.eager and result.ok:
        result = with_second_look(run, golden, partial(with_rounded_tables, result, run, golden, found))
    runs_no_grad = has_no_grad_run(run.case) and (executor.eager or isinstance(executor, Compiled))
    if not result.ok or not runs_no_grad or no_grad_excuse(lane.precision) in golden.excused:
        return result
    second = attempt(run.case, partial(judge_under_no_grad, run, golden, lane, found))
    if isinstance(second, CannotRun):
        raise ModelError(f"{second.error}. It does so only under torch.no_grad()") from second.error.__cause__
    remark = "this shows only under torch.no_grad(): with gradients on, the model still matches"
    return result.noting(*second.notes) if second.ok else replace(second, notes=[remark, *second.notes])


def judge_under_no_grad(run: Runner, golden: Golden, lane: Lane, with_grad: Observation) -> Result:
    """Give the verdict on a lane's run under no_grad. `with_grad` is its run with gradients."""
    case, held = no_grad_case(run.case), no_grad_golden(golden)
    run = replace(run, case=case, truth=held.tensors)
    # Hooks turn some fast paths off, so the segments are judged in a run of their own.
    result, found = _judge_run(replace(run, case=replace(case, stepwise=False)), held, lane)
    if not result.ok and case.reference and golden.of_kind(Kind.NO_GRAD):  # The other path may be the reference's.
        return _judge_run(run, no_grad_golden(golden, own_truth=False), lane)[0]
    if not result.ok:
        return allowing_near_ties(result, run, held, found)
    outputs = [key for key, summary in found.tensors.items() if key.kind == Kind.OUTPUT and summary.size]
    same_bits = all(
        key in with_grad.tensors and identical(found.tensors[key], with_grad.tensors[key]) for key in outputs
    )
    if not same_bits and run.executor.eager and case.stepwise and held.segments_for(lane):
        return _judge_run(run, held, lane)[0]
    return result


def _judge_run(run: Runner, golden: Golden, lane: Lane, first: bool = True) -> tuple[Result, Observation]:
    if not run.executor.eager:  # Only hooks can see the scores behind a model's tokens.
        golden = replace(golden, tensors={key: s for key, s in golden.tensors.items() if not is_scores(key)})
    run = replace(run, truth=golden.tensors)
    segmented = segmented_run(run, golden, lane)
    found = segmented.found if isinstance(segmented, SegmentedRun) else run(lane)
    comparison = run.compare(golden, lane, found)
    result = replace(passed(run.case, golden, lane, run.executor.name), findings=comparison.findings)
    failure = Failure(run, golden, lane, found, comparison)
    if not comparison.changes:
        result = result.noting(comparison.remark, *unopened_outputs(run.case, found))
        if end_to_end := segmented.measure() if isinstance(segmented, SegmentedRun) else segmented:
            result = result.noting(f"judged end to end only: {end_to_end}")
        elif isinstance(segmented, SegmentedRun):
            failed = segmented.failures()
            result = replace(result, failed_segments=failed, segmented=len(segmented.errors))
            failure = replace(failure, segment_culprit=segmented.module_of(failed[0].segment) if failed else None)
    blind, judged = golden.blind_tensors(golden.column_for(lane), stepwise=bool(result.segmented))
    result = replace(result, blind=len(blind), judged=judged)
    if comparison.ok and not result.failed_segments:
        return result, found
    del segmented  # It holds the lane's gradients, and the runs that follow make their own.
    may_be_habit = first and run.executor.eager and not comparison.changes
    if may_be_habit and (again := second_look(run, golden, lane, partial(_judge_run, run, golden, lane, first=False))):
        return with_habits(again[0][0], comparison.findings, again[1]), found
    result = explained(result, failure)
    return result.noting(*hints(failure, result.verdict), *loss_notes(run.case, golden, lane, most=3)), found
