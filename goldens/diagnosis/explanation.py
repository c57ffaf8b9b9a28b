"""Explains a failed check: whether the math changed or precision was lost, and where."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from goldens.base.torch_private import has_compiled
from goldens.diagnosis.compiler_stage import compiled_fault
from goldens.diagnosis.source_line import changed_math, located, lost_precision
from goldens.judge.blame import Layer, blame, blame_by_reference, first_to_differ, judged_layers
from goldens.judge.compare import Comparison, Finding, compare_on_device
from goldens.judge.elements import WrongElements, wrong_elements
from goldens.judge.golden import Golden
from goldens.judge.outcome import AnyOutcome, Verdict
from goldens.judge.verdicts import verdict_on_numbers
from goldens.run.executors.compiled import Compiled
from goldens.run.executors.eager import Executor
from goldens.run.fp64_device import where_fp64_fits
from goldens.run.hooks.trace import Tracer
from goldens.run.probes import Probe
from goldens.run.runner import Observation, observe
from goldens.run.user_code import CannotRun, attempt
from goldens.spec import keys
from goldens.spec.case import Case
from goldens.spec.events import Event
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import FP32, FP64, Lane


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
    segment_culprit: str | None = None
    """The module of the first half-precision segment that failed, if one did."""


def explained(result: AnyOutcome, failure: Failure) -> AnyOutcome:
    """Give a failure its verdict, its culprit and its line. This costs a few further runs."""
    lane, comparison = failure.lane, failure.comparison
    if comparison.setup:
        return replace(result, verdict=Verdict.SETUP, changes=comparison.setup)
    if comparison.structure and _only_this_lane_has_other_shapes(failure):
        note = "a shape depends on the values, and rounding has moved one of them across a threshold or lost it"
        result = replace(result, verdict=Verdict.PRECISION, changes=comparison.structure, notes=[*result.notes, note])
        first = first_to_differ(_layers(failure, shapes=True)) if failure.executor.eager else None
        return replace(result, culprit=first[0]) if first else result
    if comparison.structure:
        result = replace(result, verdict=Verdict.STRUCTURE, changes=comparison.structure)
        return _changed_structure(result, failure) if failure.executor.eager else result
    wide = _in_fp64(failure)
    if not isinstance(wide, str) and not wide.comparison.ok:
        if lane.precision != FP64 and wide.comparison.findings:
            result.notes.append("the errors are those of the fp64 run")
        return _changed_math(replace(result, verdict=Verdict.MATH), failure, wide)
    # The model may compile code of its own.
    eager_passes = (not failure.executor.runs_fp64 or has_compiled()) and _passes_eagerly(failure)
    verdict = verdict_on_numbers(None if isinstance(wide, str) else False, result.findings, eager_passes)
    result = replace(result, verdict=verdict, elements=_elements(failure), eager_passes=eager_passes)
    if eager_passes:
        return _only_when_converted(result, failure)
    if isinstance(wide, str):
        result.notes.append(f"there is no fp64 run to say why: {wide}")
    elif wide.lane.device != lane.device:
        result.notes.append(f"fp64 does not fit on {lane.device}, so the fp64 run that matches was made on the CPU")
    return _in_this_lane(result, failure)


def _only_this_lane_has_other_shapes(failure: Failure) -> bool:
    """Whether the same results came in other sizes, though the fp64 run still matches."""
    golden, found = failure.golden, failure.found.tensors
    pairs = [(was.shape, found[key].shape) for key, was in golden.of_kind(*keys.RESULTS).items() if key in found]
    resized = sum(was != now and was is not None and now is not None and len(was) == len(now) for was, now in pairs)
    if failure.lane.precision == FP64 or not failure.executor.runs_fp64 or resized < len(failure.comparison.structure):
        return False
    wide = _in_fp64(failure)
    return not isinstance(wide, str) and wide.comparison.ok


def _in_fp64(failure: Failure) -> Failure | str:
    """The fp64 run and its comparison with the golden, or why there is no such run."""
    if failure.lane.precision == FP64:
        return _in_fp64_on(failure, failure.lane.device)
    return where_fp64_fits(failure.lane.device, partial(_in_fp64_on, failure))


def _in_fp64_on(failure: Failure, device: str) -> Failure | str:
    case, golden, wide = failure.case, failure.golden, Lane(device, FP64)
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
    comparison, _ = compare_on_device(golden, wide, found.tensors, found.ties, failure.executor.kinds)
    return replace(failure, lane=wide, found=found, comparison=comparison)


def _changed_math(result: AnyOutcome, failure: Failure, wide: Failure) -> AnyOutcome:
    evidence = wide if wide.comparison.findings else failure
    result = replace(result, findings=evidence.comparison.findings, elements=_elements(evidence))
    result = _blamed(result, wide)
    # Inputs or kept weights that differ by rounding would make every value unknown.
    if wide.comparison.precision != FP64:
        return result
    failed = [finding.key for finding in result.findings if not finding.ok]
    return located(result, changed_math(wide.case, wide.golden, wide.lane.device, failed))


def _in_this_lane(result: AnyOutcome, failure: Failure) -> AnyOutcome:
    """Place a fault that the fp64 run does not show."""
    if failure.segment_culprit is not None:
        result = replace(result, culprit=failure.segment_culprit)
    elif failure.executor.eager:
        result = _blamed(result, failure)
    if result.verdict != Verdict.PRECISION or not failure.executor.eager:
        return result
    kinds = {finding.key.kind for finding in result.findings if not finding.ok}
    backward_only = kinds <= set(keys.GRADIENTS)
    if result.failed_segments:
        segment = result.failed_segments[0].segment
        backward_only = segment.backward if isinstance(segment, Event) else segment.kind in keys.GRADIENTS
    return located(result, lost_precision(failure.case, failure.golden, failure.lane, result.culprit, backward_only))


def _passes_eagerly(failure: Failure) -> bool:
    """Whether the numbers are wrong, and are right with nothing compiled or exported."""
    case, golden, lane = failure.case, failure.golden, failure.lane
    if failure.comparison.ok or (failure.executor.runs_fp64 and not failure.executor.eager):
        return False
    found = attempt(case, partial(observe, case, lane, golden.tensors, probes=[Probe()], draws=golden.draws))
    if isinstance(found, CannotRun):
        return False
    return compare_on_device(golden, lane, found.tensors, found.ties, failure.executor.kinds)[0].ok


def _only_when_converted(result: AnyOutcome, failure: Failure) -> AnyOutcome:
    """Explain the failure of a compiled or exported run whose eager run passes."""
    if not isinstance(failure.executor, Compiled):
        return result
    # Rounding that is a little too large builds up over many modules, so no one of them is to blame.
    is_bug = result.verdict == Verdict.MATH
    notes, culprit = compiled_fault(failure.case, failure.golden, failure.lane, find_module=is_bug)
    return replace(result, culprit=culprit, notes=[*result.notes, *notes])


def _elements(failure: Failure) -> list[WrongElements]:
    golden, comparison = failure.golden, failure.comparison
    lenient = comparison.precision != failure.lane.precision
    bounds = golden.fp32_bounds(failure.lane.device) if lenient else golden.bounds_for(failure.lane)
    failed = (finding.key for finding in comparison.findings if not finding.ok)
    found = (wrong_elements(k, golden.tensors[k], failure.found.tensors[k], bounds[k].distance) for k in failed)
    return list(filter(None, found))


def _blamed(result: AnyOutcome, failure: Failure) -> AnyOutcome:
    """Name the culprit by the traces of a run in the failure's lane."""
    layers, findings = _layers(failure), result.findings
    users, first = failure.found.facts.users, first_to_differ(layers)
    culprit = blame_by_reference(layers, findings, users) if failure.case.reference else blame(layers, findings)
    call = first[1].call.index if first and first[1].produced else None
    return replace(result, layers=layers, culprit=culprit, call=call)


def _changed_structure(result: AnyOutcome, failure: Failure) -> AnyOutcome:
    """Blame the first module to give another shape or other values, or the owner of gradients that came or went."""
    case, golden, found = failure.case, failure.golden, failure.found

    def moved(*kinds: Kind) -> list[Key]:
        return [key for key, was in golden.of_kind(*kinds).items() if found.tensors.get(key, was).shape != was.shape]

    if first := first_to_differ(_layers(failure, shapes=True)):
        result = replace(result, culprit=first[0])
    elif found.ties == golden.ties:  # No one module owns a tie.
        owned = [] if case.reference else [Finding(key, math.inf, 0.0) for key in moved(Kind.GRAD)]
        layers = _layers(failure)
        result = replace(result, culprit=blame(layers, owned), layers=layers if first_to_differ(layers) else [])
    # With other weights, every value would be new.
    weights = {key for key in found.tensors if key.kind == Kind.WEIGHT}
    if weights != golden.of_kind(Kind.WEIGHT).keys() or moved(Kind.WEIGHT) or found.ties != golden.ties:
        return result
    if failure.comparison.precision != failure.lane.precision or not moved(Kind.OUTPUT, *keys.GRADIENTS):
        return result
    suspects = [*golden.of_kind(Kind.OUTPUT), *moved(*keys.GRADIENTS)]
    fault = changed_math(case, golden, failure.lane.device, suspects)
    # A module that lost its gradients was blamed for want of better. The detach may be anywhere after it.
    return located(replace(result, culprit=None) if fault and fault.is_cut else result, fault)


def _layers(failure: Failure, shapes: bool = False) -> list[Layer]:
    case, golden, lane, tracer = failure.case, failure.golden, failure.lane, Tracer()
    if not golden.of_kind(Kind.TRACE):
        return []
    traced = attempt(case, partial(observe, case, lane, golden.tensors, probes=[tracer], draws=golden.draws))
    if isinstance(traced, CannotRun):  # Hooks break this model. The verdict stands without a culprit.
        return []
    # On another device than the golden's, an earlier module may be only as accurate as fp32, and is not to blame.
    elsewhere = lane.precision == FP64 and lane.device_type != golden.device
    lenient = elsewhere or failure.comparison.precision == FP32
    bounds = golden.fp32_bounds(lane.device) if lenient else golden.bounds_for(lane)
    return judged_layers(golden, bounds, tracer.events, shapes)
