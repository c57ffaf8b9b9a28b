"""Checks one lane of a case against its golden."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from goldens.base.errors import CaseError, ImpossibleLane, MissingGolden
from goldens.base.wording import FunctionAdvice, advising, current_advice, record_command
from goldens.checking.as_recorded import bound
from goldens.checking.hidden_rounding import with_hidden_rounding
from goldens.checking.model_lane import Result, judge, passed
from goldens.checking.rename_trial import tried_rename
from goldens.checking.runnable import require_recorded, skip_if_too_wide, skipping_what_autocast_bans, why_not
from goldens.checking.second_look import with_second_look
from goldens.judge.golden import Golden
from goldens.judge.outcome import Verdict
from goldens.loops.runner import observe_loop
from goldens.loops.verdict import LoopRunner, judge_loop
from goldens.report.text import older_rules
from goldens.run.executors.compiled import Compiled
from goldens.run.executors.deployed import Backend, Deployed
from goldens.run.executors.eager import EAGER, Executor
from goldens.run.runner import observe
from goldens.run.user_code import CannotRun, attempt
from goldens.spec.case import Case
from goldens.spec.lanes import FP64, Lane
from goldens.spec.options import BINDING
from goldens.store.files import load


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
    return with_second_look(case, golden, run, judged)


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
