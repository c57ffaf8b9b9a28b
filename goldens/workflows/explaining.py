"""Explains a failed check: whether the math changed or precision was lost, and in which module."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from goldens.capture.executors import Executor
from goldens.capture.trace import Tracer
from goldens.capture.user_code import CannotRun, attempt
from goldens.judge.blame import Layer, blame, blame_by_reference, first_to_differ, judged_layers
from goldens.judge.compare import Comparison, Finding, compare_on_device
from goldens.judge.golden import Golden
from goldens.judge.outcome import Outcome, Verdict
from goldens.spec.case import Case
from goldens.spec.keys import Kind
from goldens.spec.lanes import FP32, FP64, Lane
from goldens.workflows.observing import Observation, observe

AnyOutcome = TypeVar("AnyOutcome", bound=Outcome)


@dataclass(frozen=True)
class Failure:
    """A run that did not match its golden."""

    case: Case
    golden: Golden
    lane: Lane
    executor: Executor
    run: Callable[[Lane], Observation]
    """Runs the model again in some lane, through the same executor."""
    found: Observation
    comparison: Comparison
    step_culprit: str | None = None
    """The module of the first half-precision step that failed, if one did."""


def explained(result: AnyOutcome, failure: Failure) -> AnyOutcome:
    """Give a failure its verdict and culprit. This costs further runs: one in fp64, and one with hooks."""
    case, lane, comparison = failure.case, failure.lane, failure.comparison
    if comparison.setup:
        return replace(result, verdict=Verdict.SETUP, changes=comparison.setup)
    if comparison.structure:
        culprit = _structural_culprit(failure) if failure.executor.eager else None
        return replace(result, verdict=Verdict.STRUCTURE, changes=comparison.structure, culprit=culprit)
    wide = Lane(lane.device, FP64)
    exact = _in_fp64(failure, wide)
    if isinstance(exact, str):
        result.notes.append(f"there is no fp64 run to say why: {exact}")
        verdict, evidence, traced_lane = Verdict.CHANGED, comparison, lane
    elif exact.ok:
        verdict, evidence, traced_lane = Verdict.PRECISION, comparison, lane
    else:
        verdict, evidence, traced_lane = Verdict.MATH, exact, wide
    if verdict != Verdict.MATH and failure.step_culprit is not None:
        return replace(result, verdict=verdict, culprit=failure.step_culprit)
    # Hooks see eager code only, which says nothing of a fault that shows in no eager run.
    layers = _layers(failure, traced_lane, evidence) if verdict == Verdict.MATH or failure.executor.eager else []
    findings = evidence.findings or comparison.findings
    if verdict == Verdict.MATH and lane != wide and evidence.findings:
        result.notes.append("the errors are those of the fp64 run")
    users = failure.found.facts.users
    culprit = blame_by_reference(layers, findings, users) if case.reference else blame(layers, findings)
    return replace(result, verdict=verdict, findings=findings, layers=layers, culprit=culprit)


def _in_fp64(failure: Failure, wide: Lane) -> Comparison | str:
    """How the fp64 run compares with the golden, or why there is no such run."""
    case, golden = failure.case, failure.golden
    if (reason := golden.why_impossible(wide)) or golden.truth != FP64:
        return reason or "the golden was recorded in fp32"
    found: Observation | CannotRun
    if not failure.executor.runs_fp64:
        found = attempt(case, partial(observe, case, wide, golden.tensors, draws=golden.draws))
    else:
        found = failure.found if failure.lane == wide else attempt(case, partial(failure.run, wide))
    if isinstance(found, CannotRun):
        return found.reason
    if found.facts.narrow:
        return f"it runs {found.facts.narrow}"
    return compare_on_device(golden, wide, found.tensors, found.ties, failure.executor.kinds)[0]


def _structural_culprit(failure: Failure) -> str | None:
    """The first module to give another shape or other values, or else the owner of gradients that came or went."""
    golden, found, lane = failure.golden, failure.found, failure.lane
    if first := first_to_differ(_layers(failure, lane, failure.comparison, shapes=True)):
        return first[0]
    if found.ties != golden.ties:  # No one module owns a tie.
        return None
    gradients = {} if failure.case.reference else golden.of_kind(Kind.GRAD)
    moved = [key for key, truth in gradients.items() if found.tensors.get(key, truth).shape != truth.shape]
    return blame(_layers(failure, lane, failure.comparison), [Finding(key, math.inf, 0.0) for key in moved])


def _layers(failure: Failure, lane: Lane, evidence: Comparison, shapes: bool = False) -> list[Layer]:
    case, golden, tracer = failure.case, failure.golden, Tracer()
    traced = attempt(case, partial(observe, case, lane, golden.tensors, probes=[tracer], draws=golden.draws))
    if isinstance(traced, CannotRun):  # Hooks break this model. The verdict stands without a culprit.
        return []
    # On another device than the golden's, an earlier module may be only as accurate as fp32, and is not to blame.
    elsewhere = lane.precision == FP64 and lane.device_type != golden.device
    bounds = golden.fp32_bounds(lane.device) if elsewhere or evidence.precision == FP32 else golden.bounds_for(lane)
    return judged_layers(golden, bounds, tracer.events, shapes)
