"""Makes a new golden: finds the truth and calibrates each lane."""

import math
import statistics
from dataclasses import dataclass, replace
from functools import partial

import torch

from goldens.base.errors import Refused
from goldens.capture.probes import Survey
from goldens.capture.trace import Tracer
from goldens.capture.user_code import CannotRun, attempt
from goldens.judge.compare import compare
from goldens.judge.golden import Golden
from goldens.judge.tolerances import wider
from goldens.numerics.summary import Gap, Summary, gap
from goldens.spec import keys
from goldens.spec.case import Case
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import FP32, FP64, Column, Lane
from goldens.workflows.calibration import Calibrator
from goldens.workflows.observing import Observation, observe
from goldens.workflows.refusals import (
    refuse_blind,
    refuse_lane,
    refuse_more_than_noise,
    refuse_overflow,
    refuse_useless_truth,
)

# How far two runs of one model may be apart, relative to the norm. Atomic sums on a GPU stay well below.
_SAME_RUN = {FP64: 1e-9, FP32: 1e-4}
_FAR_FROM_TRUTH = 1e-3


@dataclass(frozen=True)
class _Truth:
    lane: Lane
    run: Observation
    calibrator: Calibrator
    no_fp64: str | None
    survey: Survey


def home_device(case: Case) -> str:
    """Where a case is recorded: on the CPU, unless it does not run there."""
    return "cpu" if "cpu" in case.devices else next(iter(case.devices))


def measure(case: Case) -> Golden:
    reference = case.reference is not None
    truth = _find_truth(case, "cpu" if reference else home_device(case), reference)
    refuse_useless_truth(case, truth.run.tensors)
    golden = Golden(
        name=case.name,
        torch_version=str(torch.__version__),
        device=truth.lane.device_type,
        options=case.stored_options,
        truth=truth.lane.precision,
        tensors=dict(truth.calibrator.truth),
        ties=truth.run.ties,
        draws=truth.run.facts.drew,
        precisions=[],
        impossible={FP64: truth.no_fp64} if truth.no_fp64 else {},
        bounds={},
        output_dtypes={},
        notes=_notes(truth),
    )
    for precision in dict.fromkeys([golden.truth, *case.precisions]):
        if precision not in golden.impossible:
            _add_lane(case, golden, truth, Lane(truth.lane.device, precision))
    if reference:
        golden = _with_subject_traces(case, golden)
    if not golden.precisions:
        raise Refused(f"{case.name}: none of its lanes can run. {' '.join(golden.impossible.values())}")
    return golden


def calibrated(case: Case, golden: Golden, device: str, accept_precision: bool = False) -> Golden:
    """The golden with the subject's own noise on a device added to that device's tolerances."""
    first = Lane(device, golden.widest)
    survey = Survey()
    run = observe(case, first, golden.tensors, probes=[survey], draws=golden.draws)
    # Rounding is all that may be absorbed, so the fp64 run must still compute the recorded function.
    lenient = replace(
        golden, bounds=golden.bounds | {first.column: golden.bounds.get(Column(FP32), golden.truth_bounds)}
    )
    comparison = compare(lenient, first, run.tensors, run.ties)
    if comparison.setup or comparison.structure or (first.precision == FP64 and not comparison.ok):
        raise Refused(
            f"{case.name}: on {device} it differs from its golden by more than rounding. Run `goldens check`."
        )
    calibrator = Calibrator(case, golden.tensors, golden.draws, _chooses(run, survey))
    bounds = dict(golden.bounds)
    lanes = [Lane(device, precision) for precision in case.precisions if precision != FP64 or first.precision == FP64]
    for lane in lanes:
        own = attempt(case, partial(calibrator.own_run, lane))
        if isinstance(own, CannotRun):
            if lane.precision in golden.impossible:
                continue
            raise own.error
        refuse_overflow(case, golden, lane, own)
        if not accept_precision and lane.precision != FP64:  # fp64 was held to the golden above.
            refuse_more_than_noise(case, golden, lane, own)
        measured = calibrator.bounds(lane, own, golden.truth_bounds)
        known = bounds.get(lane.column) or bounds.get(lane.column.general) or measured
        bounds[lane.column] = {key: wider(known[key], measured[key]) for key in measured}
        refuse_blind(case, replace(golden, bounds=bounds), lane)
    return golden if bounds == golden.bounds else replace(golden, bounds=bounds)


def _chooses(run: Observation, survey: Survey) -> bool:
    outputs = [s for key, s in run.tensors.items() if key.kind == Kind.OUTPUT and s.size > 1]
    return survey.chose or any(not summary.inexact for summary in outputs)


def _surveyed(case: Case, lane: Lane, reference: bool, survey: Survey) -> Observation:
    run = observe(case, lane, None, probes=[survey], draws=False, reference=reference)
    if run.facts.uncovered:  # A fused kernel may have drawn, and it has a plain path.
        return observe(case, lane, None, probes=[survey], draws=True, reference=reference)
    return run


def _find_truth(case: Case, device: str, reference: bool) -> _Truth:
    lane, survey, no_fp64 = Lane(device, FP64), Survey(), case.no_fp64
    if not no_fp64:
        run = attempt(case, partial(_surveyed, case, lane, reference, survey))
        no_fp64 = run.reason if isinstance(run, CannotRun) else run.facts.narrow and f"it runs {run.facts.narrow}"
    if no_fp64:
        lane, survey = Lane(device, FP32), Survey()
        run = attempt(case, partial(_surveyed, case, lane, reference, survey))
    if isinstance(run, CannotRun):  # Either the model is broken, and raises again, or it refuses to run under a mode.
        run = observe(case, lane, None, draws=False, reference=reference)
    tensors = run.tensors | _traces(case, lane, run, reference)
    return _Truth(
        lane, run, Calibrator(case, tensors, run.facts.drew, _chooses(run, survey), reference), no_fp64, survey
    )


def _traces(case: Case, lane: Lane, truth: Observation, reference: bool) -> dict[Key, Summary]:
    """Runs again, which also shows that the run can be repeated. Traces count only if hooks changed nothing."""

    def differing(run: Observation) -> list[Key]:
        scale = max((s.norm for key, s in truth.tensors.items() if key.kind in keys.GRADIENTS), default=0.0)
        return [
            key
            for key, known in truth.tensors.items()
            if key not in run.tensors
            or gap(known, run.tensors[key]).distance
            > _SAME_RUN[lane.precision] * known.inexact * (scale if key.kind in keys.GRADIENTS else known.norm)
        ]

    if not reference:
        tracer = Tracer()
        traced = attempt(case, partial(observe, case, lane, truth.tensors, probes=[tracer], draws=truth.facts.drew))
        if not isinstance(traced, CannotRun) and not differing(traced):
            return {event.key: summary for event, summary in tracer.events.items()}
    if unstable := differing(observe(case, lane, truth.tensors, draws=truth.facts.drew, reference=reference)):
        raise Refused(
            f"{case.name}: two runs give different values for {unstable[0]}. "
            "Something is unseeded (np.random.default_rng(), the clock, torch.empty) or keeps state between runs. "
            "Seed it, or build it afresh in model() or inputs()."
        )
    return {}


def _notes(truth: _Truth) -> list[str]:
    facts = truth.run.facts
    notes = [f"{key} ({kind}) cannot be opened, so it is not checked" for key, kind in facts.opaque.items()]
    if truth.survey.strays:
        notes.append(
            f"the model does not hold {truth.survey.strays} of the parameters in use, "
            "so they are not seeded, cast or checked. "
            "Build them in model() as part of one module, with nn.ModuleList for a list"
        )
    if truth.no_fp64:
        notes.append(f"the truth is the fp32 run, since there is no fp64 one: {truth.no_fp64}")
    if facts.uncovered:
        notes.append(
            f"{', '.join(sorted(facts.uncovered))}: not portable, so other devices and torch versions may differ"
        )
    if not truth.calibrator.reference and truth.calibrator.truth.keys() == truth.run.tensors.keys():
        notes.append("hooks change or break this model, so a failure will name no module")
    return notes


def _add_lane(case: Case, golden: Golden, truth: _Truth, lane: Lane) -> None:
    own = truth.run if lane == truth.lane else attempt(case, partial(truth.calibrator.own_run, lane))
    if isinstance(own, CannotRun):
        if case.dtypes is not None or not lane.half:
            raise own.error
        golden.impossible[lane.precision] = own.reason
        return
    refuse_overflow(case, golden, lane, own)
    golden.bounds[lane.column.general] = truth.calibrator.bounds(lane, own, golden.bounds.get(Column(golden.truth)))
    outputs = golden.of_kind(Kind.OUTPUT)
    golden.output_dtypes[lane.precision] = {
        key: s.dtype for key, s in own.tensors.items() if key in outputs and s.dtype
    }
    if lane.precision not in case.precisions:
        return
    comparison = compare(golden, lane, own.tensors, own.ties)
    if changes := comparison.setup + comparison.structure:
        refuse_lane(case, lane, f"gives other tensors than {golden.truth} does ({changes[0]})")
    refuse_blind(case, golden, lane)
    golden.precisions.append(lane.precision)
    errors = [f.error for f in comparison.findings if golden.tensors[f.key].inexact and not f.remark]
    if lane.precision == FP32 and errors and statistics.median(errors) > _FAR_FROM_TRUTH:
        golden.notes.append(
            f"fp32 is {statistics.median(errors):.0e} from the truth, so tolerances are wide: "
            "the model is ill-conditioned, or computes in a lower precision inside"
        )


def _with_subject_traces(case: Case, golden: Golden) -> Golden:
    """The reference gave the truth. Culprits are the subject's modules, and the subject may lack some lanes."""
    device = home_device(case)
    if device != "cpu" and not torch.get_device_module(device).is_available():
        return replace(golden, notes=[*golden.notes, f"recorded without {device}, so a failure will name no module"])
    subject = _find_truth(case, device, reference=False)
    traces = {key: s for key, s in subject.calibrator.truth.items() if key.kind == Kind.TRACE}
    impossible = golden.impossible | ({FP64: subject.no_fp64} if subject.no_fp64 else {})
    bounds = {}
    for column, known in golden.bounds.items():
        precision = column.precision
        lane, measured = Lane(device, precision), {}
        if precision not in impossible:
            own = attempt(case, partial(subject.calibrator.own_run, lane))
            if not isinstance(own, CannotRun):
                measured = subject.calibrator.bounds(lane, own, None)
            elif case.dtypes is not None or not lane.half:
                raise own.error
            else:
                impossible[precision] = own.reason
        bounds[column] = known | {key: measured.get(key, Gap(math.inf, math.inf)) for key in traces}
    lanes = [precision for precision in golden.precisions if precision not in impossible]
    draws = golden.draws or subject.run.facts.drew
    return replace(
        golden, tensors=golden.tensors | traces, bounds=bounds, impossible=impossible, precisions=lanes, draws=draws
    )
