"""Checks one lane of a case against its golden."""

import os
from dataclasses import replace
from pathlib import Path

import torch

from goldens.base.errors import CaseError, MissingGolden
from goldens.base.wording import FunctionAdvice, advising, current_advice, record_command
from goldens.checking.result import Result
from goldens.judge.golden import Golden
from goldens.run.executors.compiled import Compiled
from goldens.run.executors.deployed import Backend, Deployed
from goldens.run.executors.eager import EAGER, Executor
from goldens.spec.case import Case
from goldens.spec.lanes import Lane
from goldens.store.files import load
from goldens.upgrades.numbers import with_numbers
from goldens.verbs.kinds import kind_of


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
    lane = Lane.of(device, dtype, autocast and not kind_of(case).checker.always_autocasts)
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
    """As `check`, for a golden that has been read."""
    checker = kind_of(case).checker(case, golden)
    return with_numbers(checker.check(lane, executor), checker, executor)
