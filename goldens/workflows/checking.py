"""Checks one lane of a case against its golden, and explains a failure."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from goldens.base.errors import CaseError, ImpossibleLane, MissingGolden
from goldens.base.wording import record_command
from goldens.capture.compiled import compiled as compiled_subject
from goldens.capture.deployed import Backend, execute_deployed
from goldens.capture.run import execute
from goldens.judge.blame import Layer, blame, blame_by_reference, first_to_differ, judged_layers
from goldens.judge.compare import Comparison, Finding, compare
from goldens.judge.golden import Golden
from goldens.judge.outcome import Outcome, Verdict
from goldens.report.text import describe
from goldens.spec import keys
from goldens.spec.case import Case
from goldens.spec.keys import Kind
from goldens.spec.lanes import FP64, Lane
from goldens.spec.options import BINDING
from goldens.store.files import load
from goldens.workflows.observing import Observation, observe, observe_with


@dataclass(frozen=True, repr=False)
class Result(Outcome):
    """`ok`, `verdict`, `culprit` and `str()` are public."""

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
    """Run one lane and compare it with the golden at `path`. Raises GoldenError when it cannot compare."""
    lane = Lane.of(device, dtype, autocast)
    return check_lane(case, load_golden(case, Path(path)), lane, compiled=compiled, backend=backend)


def load_golden(case: Case, path: Path) -> Golden:
    try:
        return load(path)
    except MissingGolden:
        raise MissingGolden(f"{case.name} has no golden at {path}. Record it: {record_command(case.name)}") from None


def check_lane(
    case: Case, golden: Golden, lane: Lane, *, compiled: bool = False, backend: Backend | None = None
) -> Result:
    via = backend.name if backend else "compiled" if compiled else ""
    if (mismatch := precheck(case, golden, lane, via)) is not None:
        return mismatch
    if compiled and backend:
        raise CaseError(f"{case.name}: a check is either compiled or through a back end, not both.")
    if compiled and lane.precision == FP64:
        raise CaseError(f"{case.name}: the fp64 lane widens each operation as it runs, so it is eager. Compile fp32.")
    if via:
        refuse_draws(case, golden, via)
    if backend:
        found = observe_with(case, lane, golden.tensors, partial(execute_deployed, backend=backend))
    elif compiled:
        found = observe_with(
            case, lane, golden.tensors, lambda subject: execute(compiled_subject(subject), draws=False)
        )
    else:
        found = observe(case, lane, golden.tensors, draws=golden.draws)
    return judge(case, golden, lane, found, via, (Kind.OUTPUT,) if backend else keys.RESULTS)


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


def judge(
    case: Case,
    golden: Golden,
    lane: Lane,
    found: Observation,
    via: str = "",
    kinds: tuple[Kind, ...] = keys.RESULTS,
    rerun: Callable[[Lane], Observation] | None = None,
) -> Result:
    """The verdict on one run. A failure costs further runs: in fp64 (by `rerun`, or else eagerly), and with hooks."""
    comparison = compare(golden, lane, found.tensors, found.ties, kinds)
    result = replace(_passed(case, golden, lane, via), findings=comparison.findings)
    if comparison.precision != lane.precision and not comparison.setup:
        result.notes.append("the inputs or kept weights differ by fp32 rounding, so fp32's tolerances applied")
    if comparison.ok:
        return result
    if comparison.setup:
        return replace(result, verdict=Verdict.SETUP, changes=comparison.setup)
    if comparison.structure:
        culprit = None if via else _structural_culprit(case, golden, lane, found, comparison)
        return replace(result, verdict=Verdict.STRUCTURE, changes=comparison.structure, culprit=culprit)
    wide = Lane(lane.device, FP64)
    exact = _in_fp64(case, golden, wide, found if lane == wide and (rerun or not via) else None, kinds, rerun)
    if isinstance(exact, str):
        result.notes.append(f"there is no fp64 run to say why: {exact}")
        verdict, evidence, traced_lane = Verdict.CHANGED, comparison, lane
    elif exact.ok:
        verdict, evidence, traced_lane = Verdict.PRECISION, comparison, lane
    else:
        verdict, evidence, traced_lane = Verdict.MATH, exact, wide
    # Hooks see eager code only, which says nothing of a fault that shows in no eager run.
    layers = _layers(case, golden, traced_lane, evidence) if verdict == Verdict.MATH or not via else []
    findings = evidence.findings or comparison.findings
    if verdict == Verdict.MATH and lane != wide and evidence.findings:
        result.notes.append("the errors are those of the fp64 run")
    culprit = blame_by_reference(layers, findings, found.seen.users) if case.reference else blame(layers, findings)
    return replace(result, verdict=verdict, findings=findings, layers=layers, culprit=culprit)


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


def _in_fp64(
    case: Case,
    golden: Golden,
    wide: Lane,
    found: Observation | None,
    kinds: tuple[Kind, ...],
    rerun: Callable[[Lane], Observation] | None,
) -> Comparison | str:
    """How the fp64 run compares, or why there is none."""
    if FP64 in golden.impossible or golden.truth != FP64:
        return golden.impossible.get(FP64, "the golden was recorded in fp32")
    try:
        found = found or (rerun(wide) if rerun else observe(case, wide, golden.tensors, draws=golden.draws))
    except CaseError as error:
        return error.reason(case.name)
    if found.seen.narrow:
        return f"it runs {found.seen.narrow}"
    return compare(golden, wide, found.tensors, found.ties, kinds)


def _structural_culprit(case: Case, golden: Golden, lane: Lane, found: Observation, evidence: Comparison) -> str | None:
    """The first module to give another shape, else other values, else the owner of gradients that came or went."""
    if first := first_to_differ(_layers(case, golden, lane, evidence, shapes=True)):
        return first[0]
    if found.ties != golden.ties:  # No one module owns a tie.
        return None
    gradients = {} if case.reference else golden.of_kind(Kind.GRAD)
    moved = [key for key, truth in gradients.items() if found.tensors.get(key, truth).shape != truth.shape]
    return blame(_layers(case, golden, lane, evidence), [Finding(key, math.inf, 0.0) for key in moved])


def _layers(case: Case, golden: Golden, lane: Lane, evidence: Comparison, shapes: bool = False) -> list[Layer]:
    try:
        events = observe(case, lane, golden.tensors, draws=golden.draws, trace=True).events
    except CaseError:  # The model does not bear hooks. The verdict stands without a culprit.
        return []
    return judged_layers(golden, golden.bounds_for(Lane(lane.device, evidence.precision)), events, shapes)
