"""Checks one lane of a case against its golden."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from goldens.base.errors import CaseError, ImpossibleLane, MissingGolden, ModelError
from goldens.base.wording import FunctionAdvice, advising, current_advice, record_command
from goldens.capture.compiled import Compiled
from goldens.capture.deployed import Backend, Deployed
from goldens.capture.executors import EAGER, Executor
from goldens.capture.user_code import CannotRun, attempt
from goldens.judge.compare import compare_on_device
from goldens.judge.golden import Golden
from goldens.judge.outcome import Outcome, Verdict
from goldens.judge.steps import RecordedSteps
from goldens.numerics.summary import identical
from goldens.report.text import describe, older_rules
from goldens.spec.case import Case
from goldens.spec.decoding import is_scores
from goldens.spec.keys import Kind
from goldens.spec.lanes import FP64, Lane
from goldens.spec.options import BINDING
from goldens.store.files import load
from goldens.workflows.binding import bound
from goldens.workflows.decoder_checks import allowing_near_ties, with_sampler
from goldens.workflows.explaining import Failure, explained
from goldens.workflows.half_tables import with_rounded_tables
from goldens.workflows.hidden_rounding import with_hidden_rounding
from goldens.workflows.hints import hints
from goldens.workflows.input_writes import with_input_writes
from goldens.workflows.no_grad import has_no_grad_run, no_grad_case, no_grad_excuse, no_grad_golden
from goldens.workflows.observing import Observation, observe
from goldens.workflows.refusals import unopened_outputs
from goldens.workflows.rename_trial import tried_rename
from goldens.workflows.runnable import require_recorded, skip_if_too_wide, skipping_what_autocast_bans, why_not
from goldens.workflows.second_look import second_look, with_habits
from goldens.workflows.stepwise import SteppedRun, stepped_run
from goldens.workflows.training.checking import LoopRunner, judge_loop
from goldens.workflows.training.observing import observe_loop

_ROUNDING_MAY_EXPLAIN = (Verdict.PRECISION, Verdict.CHANGED, Verdict.MATH)


@dataclass(frozen=True, repr=False)
class Result(Outcome):
    """What `check` found. It is true if the check passed, and `str()` gives the report.

    Attributes:
        ok: Whether the check passed.
        verdict: "ok", "math", "precision", "changed", "structure" or "setup".
        culprit: The name of the module at fault, "" for the top module, or None.
        location: The source line at fault, as "path/to/file.py:12", or None.
        operation: The operation at fault, such as "mul" or "backward of mul", or None.
        step: For a training case, the first step that differs, from 0. Otherwise None.
        stage: For a training case, the part of that step that first differs. Otherwise None.
    """

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return describe(self)

    __repr__ = __str__


def check(
    case: Case,
    path: str | os.PathLike[str],
    device: str | torch.device = "cpu",
    dtype: torch.dtype = torch.float32,
    *,
    autocast: bool = False,
    compiled: bool = False,
    backend: Backend | None = None,
) -> Result:
    """Run a case in one lane, and compare the results with its golden.

    Args:
        case: What to run.
        path: The golden that `record` wrote for this case, or for the one that its `same_as` names.
        device: The lane's device, such as "cpu" or "cuda".
        dtype: The lane's dtype: torch.float64, float32, float16 or bfloat16.
        autocast: Keep the weights in fp32, and run under `torch.autocast` in `dtype`.
        compiled: Run the model through `torch.compile`.
        backend: Run the forward pass through another runtime, such as `goldens.export.OnnxRuntime()`.

    Returns:
        A result with `ok`, `verdict` and `culprit`, whose `str()` is the report. A mismatch does not raise.

    Raises:
        Unavailable: This machine lacks the device, the compiler or the back end.
        GoldenError: Nothing could be compared. The golden is missing, damaged or newer than this release, the lane
            was never recorded, or the model raised.

    Example:
        >>> result = goldens.check(case, "net.h5", dtype=torch.float16)
        >>> assert result.ok, str(result)
    """
    if compiled and backend:
        raise CaseError(f"{case.name}: a check is either compiled or through a back end, not both.")
    lane = Lane.of(device, dtype, autocast and not case.loop)  # A loop's half precision is always under autocast.
    executor = Deployed(backend) if backend else Compiled() if compiled else EAGER
    with advising(_advice_for(case, path, lane)):
        result = check_lane(case, load_golden(case, Path(path)), lane, executor)
        return replace(result, advice=current_advice())


def _advice_for(case: Case, path: str | os.PathLike[str], lane: Lane) -> FunctionAdvice:
    """The call of `record` after which this check can pass."""
    owner = case.recorded_as
    lacks_lane = lane.precision not in owner.precisions and not lane.precision.autocast
    dtypes = [*(owner.dtypes or ()), lane.dtype] if lacks_lane else []
    return FunctionAdvice(os.fspath(path), "case.same_as" if case.same_as else "case", tuple(map(str, dtypes)))


def load_golden(case: Case, path: Path) -> Golden:
    try:
        return load(path, case.recorded_as.name)
    except MissingGolden:
        name = case.recorded_as.name
        raise MissingGolden(f"{name} has no golden at {path}. Record it: {record_command(name)}") from None


def check_lane(case: Case, golden: Golden, lane: Lane, executor: Executor = EAGER) -> Result:
    """Check one lane. If weights have other names than the golden's, also try the likeliest rename."""
    with skipping_what_autocast_bans(case, golden, lane):
        result = _check_as_declared(case, golden, lane, executor)
    if result.ok and executor.eager:
        result.notes.extend(older_rules(case.recorded_as.name, golden))
    if result.verdict != Verdict.STRUCTURE or case.same_as:
        return result
    rename = tried_rename(case, golden, lane, partial(_check_as_declared, golden=golden, lane=lane, executor=executor))
    return replace(result, rename=rename, culprit=None) if rename else result


def _check_as_declared(case: Case, golden: Golden, lane: Lane, executor: Executor) -> Result:
    case, golden = bound(case, golden)
    if (mismatch := precheck(case, golden, lane, executor.name)) is not None:
        return mismatch
    if case.loop:
        if not executor.eager:
            raise CaseError(f"{case.name}: a training loop runs eagerly, so it has no {executor.name} check.")
        return check_loop(case, golden, lane, partial(observe_loop, case, truth=golden.tensors, draws=golden.draws))
    if lane.precision == FP64 and not executor.runs_fp64:
        raise CaseError(
            f"{case.name}: the fp64 lane promotes each operation as it runs, so it is always eager. "
            f"Check the {executor.name} run in fp32."
        )
    if isinstance(executor, Deployed):
        refuse_draws(case, golden, executor.name)
    run = partial(observe, case, truth=golden.tensors, executor=executor, draws=golden.draws)
    result = attempt(case, partial(judge, case, golden, lane, executor, run))
    if isinstance(result, CannotRun):
        if executor.eager:
            skip_if_too_wide(case, golden, lane, result)
        raise result.error
    if case.same_as and not result.ok:  # Recording never saw whether this model has a true fp64 form.
        if lane.precision == FP64 and not case.lists(FP64) and (reason := why_not(case, golden, lane)):
            raise ImpossibleLane(f"{case.name} has no {lane} lane: {reason}")
        lenient = with_hidden_rounding(case, golden, lane.device) if result.verdict == Verdict.MATH else golden
        if lenient is not golden:
            result = judge(case, lenient, lane, executor, run)
            result.notes.append(lenient.notes[-1])
    return result


def check_loop(case: Case, golden: Golden, lane: Lane, run: LoopRunner, via: str = "") -> Result:
    """Give the verdict on a training loop, which `run` runs."""
    judged = partial(judge_loop, passed(case, golden, lane, via), case, golden, run, check_lane)
    result = judged()
    if result.verdict in _ROUNDING_MAY_EXPLAIN and (again := second_look(case, golden, lane, run, judged)):
        return with_habits(again[0], result.findings, again[1])
    return result


def precheck(case: Case, golden: Golden, lane: Lane, via: str = "") -> Result | None:
    """Raise if the golden cannot judge this lane. Give a "setup" result if the case's options are not the golden's."""
    case, golden = bound(case, golden)
    if case.same_as and (reason := golden.why_impossible(lane)):
        raise ImpossibleLane(
            f"{case.name} is held to {case.same_as.name}, which has no {lane.precision} lane: {reason}"
        )
    require_recorded(case.recorded_as, golden, lane)
    was, now = vars(golden.options), vars(case.stored_options)
    changes = [f"option {name} was {was[name]!r}, now {now[name]!r}" for name in BINDING if was[name] != now[name]]
    return replace(passed(case, golden, lane, via), verdict=Verdict.SETUP, changes=changes) if changes else None


def refuse_draws(case: Case, golden: Golden, via: str) -> None:
    if golden.draws:
        raise CaseError(
            f"{case.name}: the model draws random numbers, as active dropout does, and a {via} run would draw others. "
            "Use eval mode or set dropout to 0."
        )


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
        result = with_rounded_tables(result, case, golden, found)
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
    # Hooks turn some fast paths off, so the steps are judged in a run of their own.
    result, found = _judge_run(replace(case, stepwise=False), held, lane, executor, run)
    if not result.ok and case.reference and golden.of_kind(Kind.NO_GRAD):  # The other path may be the reference's.
        held = no_grad_golden(golden, own_truth=False)
        return _judge_run(case, held, lane, executor, partial(run, truth=held.tensors))[0]
    outputs = [key for key, summary in found.tensors.items() if key.kind == Kind.OUTPUT and summary.size]
    same_bits = all(
        key in with_grad.tensors and identical(found.tensors[key], with_grad.tensors[key]) for key in outputs
    )
    if result.ok and not same_bits and executor.eager and case.stepwise and held.steps_for(lane):
        return _judge_run(case, held, lane, executor, run)[0]
    return result


def _judge_run(
    case: Case, golden: Golden, lane: Lane, executor: Executor, run: Callable[[Lane], Observation], first: bool = True
) -> tuple[Result, Observation]:
    if not executor.eager:  # Only hooks can see the scores behind a model's tokens.
        golden = replace(golden, tensors={key: s for key, s in golden.tensors.items() if not is_scores(key)})
    stepped = stepped_run(case, golden, lane, executor)
    found = stepped.found if isinstance(stepped, SteppedRun) else run(lane)
    comparison, remark = compare_on_device(golden, lane, found.tensors, found.ties, executor.kinds)
    result = replace(passed(case, golden, lane, executor.name), findings=comparison.findings)
    failure = Failure(case, golden, lane, executor, run, found, comparison)
    if not comparison.setup and not comparison.structure:
        result.notes.extend(filter(None, [remark, *unopened_outputs(case, found)]))
        end_to_end = stepped.measure() if isinstance(stepped, SteppedRun) else stepped
        if end_to_end:
            result.notes.append(f"judged end to end only: {end_to_end}")
        elif isinstance(stepped, SteppedRun):
            failed = stepped.failures(golden.steps_for(lane) or RecordedSteps())
            result = replace(result, failed_steps=failed, stepped=len(stepped.errors))
            failure = replace(failure, step_culprit=stepped.module_of(failed[0].step) if failed else None)
    blind, judged = golden.blind_tensors(golden.column_for(lane), stepwise=bool(result.stepped))
    result = replace(result, blind=len(blind), judged=judged)
    if comparison.ok and not result.failed_steps:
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
