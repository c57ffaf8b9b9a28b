"""Makes a new golden: finds the truth, and measures each lane's tolerances."""

import statistics
from dataclasses import replace
from functools import partial

import torch

from goldens.base.errors import Refused
from goldens.base.torch_private import has_compiled
from goldens.checking.hidden_rounding import with_hidden_rounding
from goldens.checking.no_grad import has_no_grad_run
from goldens.checking.refusals import (
    refuse_blind,
    refuse_lane,
    refuse_miscompiled,
    refuse_overflow,
    refuse_useless_truth,
)
from goldens.checking.rounded_tables import table_excuses
from goldens.decoding.keys import decodes
from goldens.decoding.verdict import excuse_sampler
from goldens.diagnosis.source_line import with_fingerprints
from goldens.half.segmented_run import SegmentedRun
from goldens.half.stored_segments import measured_run, segments_to_store, with_segments
from goldens.judge.compare import compare
from goldens.judge.golden import Golden
from goldens.numerics.summary import UNBOUNDED, identical
from goldens.recording.no_grad import with_no_grad_run
from goldens.recording.truth import Truth, find_truth
from goldens.run.build.subject import with_subject
from goldens.run.build.weight_holder import blueprint_of
from goldens.run.probes import Probe
from goldens.run.runner import Observation
from goldens.run.user_code import CannotRun, attempt
from goldens.spec import keys
from goldens.spec.case import Case
from goldens.spec.keys import Kind
from goldens.spec.lanes import FP32, FP64, Column, Lane, Precision, has_device
from goldens.tolerance.segments import RecordedSegments

_FAR_FROM_TRUTH = 1e-3


def measure(case: Case) -> Golden:
    """Run a case in each of its lanes, and return its golden. Raises Refused if that would protect nothing."""
    truth = find_truth(case, case.truth_device, case.reference is not None)
    refuse_useless_truth(case, truth.run)
    golden = Golden(
        name=case.name,
        torch_version=str(torch.__version__),
        device=truth.lane.device_type,
        options=case.stored_options,
        rules=case.rules,
        truth=truth.lane.precision,
        tensors=truth.run.tensors | truth.traces,
        ties=truth.run.ties,
        draws=truth.run.facts.drew,
        precisions=[],
        impossible=dict(truth.impossible),
        bounds={},
        output_dtypes={},
        notes=_notes(case, truth),
        renames=[dict(case.renamed)] if case.renamed else [],
    )
    segments: dict[Column, RecordedSegments] = {}
    runs: dict[Precision, Observation] = {}
    for precision in dict.fromkeys([golden.truth, *case.precisions]):
        lane = Lane(truth.lane.device, precision)
        if precision not in golden.impossible:
            segments |= _measure_lane(case, golden, truth, lane, runs)
    golden, own_runs = with_hidden_rounding(case, golden), runs
    if case.reference:
        golden, own_runs = _with_models_own(case, golden)
    if not golden.precisions:
        raise Refused(f"{case.name}: none of its lanes can run. {' '.join(golden.impossible.values())}")
    golden = with_provenance(case, golden)
    if decodes(golden.tensors):
        halves = [Column(precision) for precision in golden.precisions if precision.half and case.stepwise]
        golden = replace(golden, segments=dict.fromkeys(halves, RecordedSegments(unavailable="the model decodes")))
    else:
        golden = with_segments(case, golden, segments)
    for precision, run in own_runs.items():
        golden.excused.update(table_excuses(case, golden, Lane(case.home_device, precision), run))
    written = {name for run in (*runs.values(), *own_runs.values()) for name in run.facts.written}
    golden = replace(golden, writes=sorted(written))
    return with_no_grad_run(case.source_of_truth, golden, runs, measure) if has_no_grad_run(case) else golden


def _measure_lane(
    case: Case, golden: Golden, truth: Truth, lane: Lane, runs: dict[Precision, Observation]
) -> dict[Column, RecordedSegments]:
    """Add a lane to the golden and its run to `runs`, or else why it cannot run.

    Gives its segments, if one run could serve for both.
    """
    shares_run = (
        lane.half and lane.device == "cpu" and case.stepwise and not (case.reference or decodes(golden.tensors))
    )
    segmented = measured_run(case, golden, lane, False) if shares_run else None
    own: Observation | CannotRun
    if isinstance(segmented, SegmentedRun):
        own = segmented.found
    else:
        own = truth.run if lane == truth.lane else attempt(case, partial(truth.calibrator.own_run, lane))
    if isinstance(own, CannotRun):
        if not lane.half or case.lists(lane.precision):
            raise own.error
        golden.impossible[Column(lane.precision)] = own.reason
        return {}
    _add_lane(case, golden, truth, lane, own)
    runs[lane.precision] = own
    return {} if segmented is None else segments_to_store(case, golden, lane, segmented)


def with_provenance(case: Case, golden: Golden) -> Golden:
    """The golden with what other code needs from this model: its fingerprints, and the blueprint of its weights."""
    lane = Lane(case.truth_device, golden.truth)
    blueprint = with_subject(case, lane, blueprint_of, reference=True) if case.seeds != "keep" else None
    return replace(with_fingerprints(case, golden), blueprint=blueprint)


def _notes(case: Case, truth: Truth) -> list[str]:
    facts = truth.run.facts
    notes = [f"{key} ({kind}) cannot be opened, so it is not checked" for key, kind in facts.opaque.items()]
    results = [s for key, s in truth.run.tensors.items() if key.kind in keys.RESULTS and s.size]
    if not any(s.inexact for s in results) and any(s.inexact for s in truth.traces.values()):
        notes.append(
            "only integers are judged, since no scores behind them could be seen, so a small error will pass. "
            "Return the scores too"
        )
    notes += [
        f"input {name} takes no gradient, since the model raises if it does" for name in sorted(facts.constant_inputs)
    ]
    if truth.survey.strays:
        notes.append(
            f"the model does not hold {truth.survey.strays} of the parameters in use, "
            "so they are not seeded, cast or checked. "
            "Build them in model() as part of one module, with nn.ModuleList for a list"
        )
    if truth.impossible:
        notes.append(f"the truth is the fp32 run, since there is no fp64 one: {truth.impossible[Column(FP64)]}")
    if facts.uncovered:
        notes.append(
            f"{', '.join(sorted(facts.uncovered))}: not portable, so other devices and torch versions may differ"
        )
    if not case.reference and not truth.traces:
        notes.append("hooks change or break this model, so a failure will name no module")
    return notes


def _add_lane(case: Case, golden: Golden, truth: Truth, lane: Lane, own: Observation) -> None:
    if lane.precision != FP64 and has_compiled():
        _refuse_miscompiled(case, golden, truth, lane, own)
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
    excuse_sampler(golden, lane, own)
    errors = [f.error for f in comparison.findings if golden.tensors[f.key].inexact and not f.remark]
    if lane.precision == FP32 and errors and statistics.median(errors) > _FAR_FROM_TRUTH:
        golden.notes.append(
            f"fp32 is {statistics.median(errors):.0e} from the truth, so tolerances are wide: "
            "the model is ill-conditioned, or computes in a lower precision inside"
        )


def _refuse_miscompiled(case: Case, golden: Golden, truth: Truth, lane: Lane, own: Observation) -> None:
    eager = attempt(case, partial(truth.calibrator.own_run, lane, [Probe()]))
    if isinstance(eager, CannotRun):
        return
    results = [key for key, summary in own.tensors.items() if key.kind in keys.RESULTS and summary.size]
    if all(key in eager.tensors and identical(own.tensors[key], eager.tensors[key]) for key in results):
        return
    bounds = truth.calibrator.bounds(lane, eager, golden.bounds.get(Column(golden.truth)))
    held = replace(golden, bounds={lane.column.general: bounds})
    refuse_miscompiled(case, lane, compare(held, lane, own.tensors, own.ties).findings)


def _with_models_own(case: Case, golden: Golden) -> tuple[Golden, dict[Precision, Observation]]:
    """Add what only the model can give where the reference gave the truth: its traces, and the lanes that it lacks.

    Also gives the model's run in each lane.
    """
    device = case.home_device
    if not has_device(device):
        note = f"recorded without {device}, so a failure will name no module"
        return replace(golden, model_ran=False, notes=[*golden.notes, note]), {}
    model = find_truth(case, device, False, list(dict.fromkeys([FP64, FP32, *golden.precisions])))
    impossible, bounds, runs = golden.impossible | model.impossible, {}, {}
    for column, known in golden.bounds.items():
        lane, measured = Lane(device, column.precision), {}
        if column not in impossible or (column != FP64 and case.lists(column.precision)):
            own = attempt(case, partial(model.calibrator.own_run, lane))
            if not isinstance(own, CannotRun):
                measured, runs[lane.precision] = model.calibrator.bounds(lane, own, None), own
            elif case.lists(column.precision):
                raise own.error
            else:
                impossible[column] = own.reason
        bounds[column] = known | {key: measured.get(key, UNBOUNDED) for key in model.traces}
    return replace(
        golden,
        tensors=golden.tensors | model.traces,
        bounds=bounds,
        impossible=impossible,
        precisions=[precision for precision in golden.precisions if precision not in impossible],
        draws=golden.draws or model.run.facts.drew,
    ), runs
