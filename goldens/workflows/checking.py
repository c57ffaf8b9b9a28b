"""Checks one lane of a case against its golden."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from goldens.base.errors import CaseError, ImpossibleLane, MissingGolden
from goldens.base.wording import record_command
from goldens.capture.compiled import Compiled
from goldens.capture.deployed import Backend, Deployed
from goldens.capture.executors import EAGER, Executor
from goldens.judge.compare import compare
from goldens.judge.golden import Golden
from goldens.judge.outcome import Outcome, Verdict
from goldens.report.text import describe
from goldens.spec.case import Case
from goldens.spec.lanes import FP64, Lane
from goldens.spec.options import BINDING
from goldens.store.files import load
from goldens.workflows.explaining import Failure, explained
from goldens.workflows.observing import Observation, observe


@dataclass(frozen=True, repr=False)
class Result(Outcome):
    """What `check` found. It is true if the check passed, and `str()` gives the report.

    Attributes:
        ok: Whether the check passed.
        verdict: "ok", "math", "precision", "changed", "structure" or "setup".
        culprit: The name of the module at fault, "" for the top module, or None.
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
        path: The golden that `record` wrote for this case.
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
    lane = Lane.of(device, dtype, autocast)
    executor = Deployed(backend) if backend else Compiled() if compiled else EAGER
    return check_lane(case, load_golden(case, Path(path)), lane, executor)


def load_golden(case: Case, path: Path) -> Golden:
    try:
        return load(path)
    except MissingGolden:
        raise MissingGolden(f"{case.name} has no golden at {path}. Record it: {record_command(case.name)}") from None


def check_lane(
    case: Case,
    golden: Golden,
    lane: Lane,
    executor: Executor = EAGER,
    *,
    compiled: bool = False,
    backend: Backend | None = None,
) -> Result:
    executor = Deployed(backend) if backend else Compiled() if compiled else executor
    if (mismatch := precheck(case, golden, lane, executor.name)) is not None:
        return mismatch
    if lane.precision == FP64 and not executor.runs_fp64:
        raise CaseError(
            f"{case.name}: the fp64 lane promotes each operation as it runs, so it is always eager. "
            f"Check the {executor.name} run in fp32."
        )
    if not executor.eager:
        refuse_draws(case, golden, executor.name)
    return judge(
        case,
        golden,
        lane,
        executor,
        partial(observe, case, truth=golden.tensors, executor=executor, draws=golden.draws),
    )


def precheck(case: Case, golden: Golden, lane: Lane, via: str = "") -> Result | None:
    """Raises if the lane was not recorded, and gives a "setup" result if the case's options are not the golden's."""
    if not golden.can_check(lane):
        if lane.precision in golden.impossible:
            raise ImpossibleLane(f"{case.name} has no {lane.precision} lane: {golden.impossible[lane.precision]}")
        raise MissingGolden(
            f"{case.name}: {lane.precision} was never recorded, only {', '.join(golden.precisions)}. "
            f"Add it to the case's lanes and run: {record_command(case.name)}"
        )
    was, now = vars(golden.options), vars(case.stored_options)
    changes = [f"option {name} was {was[name]!r}, now {now[name]!r}" for name in BINDING if was[name] != now[name]]
    return replace(_passed(case, golden, lane, via), verdict=Verdict.SETUP, changes=changes) if changes else None


def refuse_draws(case: Case, golden: Golden, via: str) -> None:
    if golden.draws:
        raise CaseError(
            f"{case.name}: the model draws random numbers, as active dropout does, and a {via} run would draw others. "
            "Use eval mode or set dropout to 0."
        )


def judge(case: Case, golden: Golden, lane: Lane, executor: Executor, run: Callable[[Lane], Observation]) -> Result:
    """Give the verdict on `run(lane)`, which runs the model through `executor`."""
    found = run(lane)
    comparison = compare(golden, lane, found.tensors, found.ties, executor.kinds)
    result = replace(_passed(case, golden, lane, executor.name), findings=comparison.findings)
    if comparison.precision != lane.precision and not comparison.setup:
        result.notes.append("the inputs or kept weights differ by fp32 rounding, so fp32's tolerances applied")
    if comparison.ok:
        return result
    return explained(result, Failure(case, golden, lane, executor, run, found, comparison))


def _passed(case: Case, golden: Golden, lane: Lane, via: str) -> Result:
    blind, judged = golden.blind_tensors(golden.bounds_for(lane))
    return Result(
        case=case.name,
        lane=lane,
        via=via,
        verdict=Verdict.OK,
        recorded_with=golden.torch_version,
        checked_with=str(torch.__version__),
        blind=len(blind),
        judged=judged,
        has_reference=case.reference is not None,
    )
