"""Explains a failed check: whether the math changed or precision was lost, and where."""

import math
from dataclasses import dataclass, replace

from goldens.base.torch_private import has_compiled
from goldens.base.wording import module_label, some_of
from goldens.diagnosis.compiler_stage import compiled_fault
from goldens.diagnosis.rejoined import first_causes
from goldens.diagnosis.source_line import changed_math, located, lost_precision
from goldens.judge.blame import Layer, blame, blame_by_reference, first_to_differ, judged_layers
from goldens.judge.compare import Comparison, Finding
from goldens.judge.elements import WrongElements, wrong_elements
from goldens.judge.golden import Golden
from goldens.judge.outcome import AnyOutcome, Verdict
from goldens.judge.verdicts import verdict_on_numbers
from goldens.run.executors.compiled import Compiled
from goldens.run.executors.eager import EAGER
from goldens.run.fp64_device import where_fp64_fits
from goldens.run.hooks.flow import Flow
from goldens.run.hooks.trace import Tracer
from goldens.run.probes import Eager
from goldens.run.runner import Observation, Runner
from goldens.run.user_code import CannotRun
from goldens.spec import keys
from goldens.spec.events import Event
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import FP64, Lane


@dataclass(frozen=True)
class Failure:
    """A run that did not match its golden."""

    run: Runner
    golden: Golden
    lane: Lane
    found: Observation
    comparison: Comparison
    segment_culprit: str | None = None
    """The module of the first half-precision segment that failed, if one did."""

    @property
    def eager_run(self) -> Runner:
        return self.run.through(EAGER)

    def in_fp64(self) -> "Failure | CannotRun":
        """The fp64 run and its comparison with the golden, or why there is no such run."""
        if self.lane.precision == FP64:
            return self._in_fp64_on(self.lane.device)
        return where_fp64_fits(self.lane.device, self._in_fp64_on)

    def passes_eagerly(self) -> bool:
        """Whether the numbers are wrong, and are right with nothing compiled or exported."""
        executor = self.run.executor
        is_converted = has_compiled() if executor.eager else not executor.runs_fp64
        if self.comparison.ok or not is_converted:
            return False
        found = self.eager_run.attempt(self.lane, Eager())
        return isinstance(found, Observation) and self.run.compare(self.golden, self.lane, found).ok

    def _in_fp64_on(self, device: str) -> "Failure | CannotRun":
        golden, wide, case = self.golden, Lane(device, FP64), self.run.case
        if (reason := golden.why_impossible(wide)) or golden.truth != FP64:
            return CannotRun.because(case, reason or "the golden was recorded in fp32")
        if self.lane == wide and not self.found.facts.narrow:
            return self
        found = (self.run if self.run.executor.runs_fp64 else self.eager_run).attempt_exactly(wide)
        if isinstance(found, CannotRun):
            return found
        return replace(self, lane=wide, found=found, comparison=self.run.compare(golden, wide, found))


def explained(result: AnyOutcome, failure: Failure) -> AnyOutcome:
    """Give a failure its verdict, its culprit and its line. This costs a few further runs."""
    lane, comparison = failure.lane, failure.comparison
    if comparison.setup:
        return replace(result, verdict=Verdict.SETUP, changes=comparison.setup, culprit=_requantised(failure))
    if comparison.structure and _only_this_lane_has_other_shapes(failure):
        note = "a shape depends on the values, and rounding has moved one of them across a threshold or lost it"
        result = replace(result, verdict=Verdict.PRECISION, changes=comparison.structure).noting(note)
        first = first_to_differ(_layers(failure, shapes=True)) if failure.run.executor.eager else None
        return replace(result, culprit=first[0]) if first else result
    if comparison.structure:
        result = replace(result, verdict=Verdict.STRUCTURE, changes=comparison.structure)
        return _changed_structure(result, failure) if failure.run.executor.eager else result
    wide = failure.in_fp64()
    if isinstance(wide, Failure) and not wide.comparison.ok:
        if lane.precision != FP64 and wide.comparison.findings:
            result = result.noting("the errors are those of the fp64 run")
        return _changed_math(replace(result, verdict=Verdict.MATH), failure, wide)
    eager_passes = failure.passes_eagerly()
    verdict = verdict_on_numbers(None if isinstance(wide, CannotRun) else False, result.findings, eager_passes)
    result = replace(result, verdict=verdict, elements=_elements(failure), eager_passes=eager_passes)
    if eager_passes:
        return _only_when_converted(result, failure)
    if isinstance(wide, CannotRun):
        result = result.noting(f"there is no fp64 run to say why: {wide.reason}")
    elif wide.lane.device != lane.device:
        result = result.noting(f"fp64 does not fit on {lane.device}, so the fp64 run that matches was made on the CPU")
    return _in_this_lane(result, failure)


def _requantised(failure: Failure) -> str | None:
    """The layer of a quantised model whose weight has other values. Its code for quantising is under test too."""
    weights = failure.golden.of_kind(Kind.WEIGHT) if failure.golden.rules.quantised else {}
    changed = next((key for key in weights if failure.comparison.setup[0].startswith(f"{key} ")), None)
    return changed and changed.name.rpartition(".")[0]


def _only_this_lane_has_other_shapes(failure: Failure) -> bool:
    """Whether the same results came in other sizes, though the fp64 run still matches."""
    golden, found = failure.golden, failure.found.tensors
    pairs = [(was.shape, found[key].shape) for key, was in golden.of_kind(*keys.RESULTS).items() if key in found]
    resized = sum(was != now and was is not None and now is not None and len(was) == len(now) for was, now in pairs)
    if (
        failure.lane.precision == FP64
        or not failure.run.executor.runs_fp64
        or resized < len(failure.comparison.structure)
    ):
        return False
    wide = failure.in_fp64()
    return isinstance(wide, Failure) and wide.comparison.ok


def _changed_math(result: AnyOutcome, failure: Failure, wide: Failure) -> AnyOutcome:
    evidence = wide if wide.comparison.findings else failure
    result = replace(result, findings=evidence.comparison.findings, elements=_elements(evidence))
    result = _blamed(result, wide)
    # Inputs or kept weights that differ by rounding would make every value unknown.
    if wide.comparison.precision != FP64:
        return result
    if wide.golden.format < 2:
        result = result.noting("this golden is too old to give the line, which one recorded today would")
    failed = [finding.key for finding in result.findings if not finding.ok]
    return located(result, changed_math(wide.eager_run, wide.golden, wide.lane.device, failed))


def _in_this_lane(result: AnyOutcome, failure: Failure) -> AnyOutcome:
    """Place a fault that the fp64 run does not show."""
    if failure.segment_culprit is not None:
        result = replace(result, culprit=failure.segment_culprit)
    elif failure.run.executor.eager:
        result = _blamed(result, failure)
    if result.verdict != Verdict.PRECISION or not failure.run.executor.eager:
        return result
    kinds = {finding.key.kind for finding in result.findings if not finding.ok}
    backward_only = kinds <= set(keys.GRADIENTS)
    if result.failed_segments:
        segment = result.failed_segments[0].segment
        backward_only = segment.backward if isinstance(segment, Event) else segment.kind in keys.GRADIENTS
    return located(result, lost_precision(failure.run, failure.lane, result.culprit, backward_only))


def _only_when_converted(result: AnyOutcome, failure: Failure) -> AnyOutcome:
    """Explain the failure of a compiled or exported run whose eager run passes."""
    if not isinstance(failure.run.executor, Compiled):
        return result
    # Rounding that is a little too large builds up over many modules, so no one of them is to blame.
    is_bug = result.verdict == Verdict.MATH
    notes, culprit = compiled_fault(failure.run, failure.golden, failure.lane, find_module=is_bug)
    return replace(result, culprit=culprit).noting(*notes)


def _elements(failure: Failure) -> list[WrongElements]:
    golden, tolerances = failure.golden, failure.comparison.tolerances
    failed = (finding.key for finding in failure.comparison.failed)
    found = (wrong_elements(k, golden.tensors[k], failure.found.tensors[k], tolerances[k].distance) for k in failed)
    return list(filter(None, found))


def _blamed(result: AnyOutcome, failure: Failure) -> AnyOutcome:
    """Name the culprit by the traces of a run in the failure's lane, and any separate change that they show."""
    layers, causes = _layers_with_causes(failure)
    users, first = failure.found.facts.users, first_to_differ(layers)
    culprit = blame_by_reference(layers, result.findings, users) if users else blame(layers, result.findings)
    call = first[1].call.index if first and first[1].produced else None
    others = [module_label(module) for module in dict.fromkeys(event.maker for event in causes) if module != culprit]
    note = f"a separate change, which that one does not explain, is in {some_of(others, 3)}" if others else None
    return replace(result, layers=layers, culprit=culprit, call=call).noting(note)


def _layers_with_causes(failure: Failure) -> tuple[list[Layer], list[Event]]:
    """Only fp64 is sharp enough to show that a value which differed has rejoined the recorded ones."""
    golden, lane, comparison = failure.golden, failure.lane, failure.comparison
    flow = Flow()
    is_sharp = comparison.precision == FP64 and lane.device_type == golden.device and golden.of_kind(Kind.TRACE)
    if not is_sharp or isinstance(failure.eager_run.attempt(lane, flow), CannotRun):
        return _layers(failure), []
    failed = [finding.key for finding in comparison.failed]
    failed = [key for key in failed if key.kind not in keys.GRADIENTS] or failed
    layers = judged_layers(golden, comparison.tolerances, flow.events, shapes=False)
    return first_causes(layers, flow, {node for key in failed for node in flow.of_results.get(key, ())})


def _changed_structure(result: AnyOutcome, failure: Failure) -> AnyOutcome:
    """Blame the first module to give another shape or other values, or the owner of gradients that came or went."""
    case, golden, found = failure.run.case, failure.golden, failure.found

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
    fault = changed_math(failure.run, golden, failure.lane.device, suspects)
    # A module that lost its gradients was blamed for want of better. The detach may be anywhere after it.
    return located(replace(result, culprit=None) if fault and fault.is_cut else result, fault)


def _layers(failure: Failure, shapes: bool = False) -> list[Layer]:
    golden, lane, tracer = failure.golden, failure.lane, Tracer()
    # If hooks break this model, the verdict stands without a culprit.
    if not golden.of_kind(Kind.TRACE) or isinstance(failure.eager_run.attempt(lane, tracer), CannotRun):
        return []
    # On another device than the golden's, an earlier module may be only as accurate as fp32, and is not to blame.
    elsewhere = lane.precision == FP64 and lane.device_type != golden.device
    tolerances = golden.fp32_tolerances(lane.device) if elsewhere else failure.comparison.tolerances
    return judged_layers(golden, tolerances, tracer.events, shapes)
