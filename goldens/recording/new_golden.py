"""Makes a new golden: finds the truth, and measures each lane's tolerances."""

from dataclasses import replace

import torch

from goldens.base.errors import Refused
from goldens.base.torch_private import has_compiled
from goldens.checking.refusals import refuse_no_lanes, refuse_other_tensors
from goldens.judge.golden import Golden, Tolerances
from goldens.numerics.summary import identical
from goldens.recording.calibration import Calibrator
from goldens.recording.recorder import Recorder
from goldens.recording.truth import Truth
from goldens.run.lean.sizes import NoRoom
from goldens.run.probes import Eager
from goldens.run.runner import Observation
from goldens.run.user_code import CannotRun
from goldens.spec.case import Case
from goldens.spec.keys import Kind
from goldens.spec.lanes import FP64, Column, Lane, Precision


def measure(recorder: Recorder) -> Golden:
    """Run a case in each of its lanes, and return its golden. Raises Refused if that would protect nothing."""
    case, truth = recorder.case, recorder.truth()
    golden = recorder.begun(_without_lanes(case, truth), truth)
    calibrator = recorder.calibrator(golden, truth.lane, truth.found, truth.first_look)
    runs: dict[Precision, Observation] = {}
    errors = []
    for precision in dict.fromkeys([golden.truth, *case.precisions]):
        if precision in golden.impossible:
            continue
        lane = Lane(truth.lane.device, precision)
        own = truth.found if lane == truth.lane else recorder.own_run(calibrator.run, golden, lane)
        if isinstance(own, Observation):
            _add_lane(recorder, calibrator, golden, lane, own)
            runs[precision] = own
        elif (lane.half or case.rules.quantised or isinstance(own.error, NoRoom)) and not case.lists(precision):
            errors.append(own.error)
            golden.impossible[Column(precision)] = own.reason
        else:
            raise own.error
    if case.rules.quantised and errors and golden.precisions == [FP64]:  # That lane does not run its kernels.
        advice = "" if case.gradients == "none" else ". If its kernels have no backward pass, declare gradients='none'"
        raise Refused(f"{errors[0]}{advice}") from errors[0].__cause__
    refuse_no_lanes(case, golden)
    return recorder.finished(golden, runs)


def _without_lanes(case: Case, truth: Truth) -> Golden:
    notes = [f"the truth is the fp32 run, since there is no fp64 one: {why}" for why in truth.impossible.values()]
    if uncovered := ", ".join(sorted(truth.found.facts.uncovered)):
        notes.append(f"{uncovered}: not portable, so other devices and torch versions may differ")
    return Golden(
        name=case.name,
        torch_version=str(torch.__version__),
        libraries=truth.libraries,
        device=truth.lane.device_type,
        options=case.stored_options,
        rules=case.rules,
        truth=truth.lane.precision,
        tensors=truth.found.tensors | truth.traces,
        ties=truth.found.ties,
        draws=truth.found.facts.drew,
        precisions=[],
        impossible=dict(truth.impossible),
        tolerances={},
        output_dtypes={},
        notes=notes,
        renames=[dict(case.renamed)] if case.renamed else [],
    )


def _add_lane(recorder: Recorder, calibrator: Calibrator, golden: Golden, lane: Lane, own: Observation) -> None:
    case, column = recorder.case, lane.column.general
    noise = None if lane.precision == golden.truth else golden.truth_tolerances
    recorder.refuse_overflow(golden, lane, own)
    if lane.precision != FP64 and has_compiled():
        _refuse_miscompiled(calibrator, golden, lane, own, noise)
    golden.tolerances[column] = calibrator.tolerances(lane, own, noise) | golden.tolerances.get(column, {})
    outputs = golden.of_kind(Kind.OUTPUT)
    if dtypes := {key: s.dtype for key, s in own.tensors.items() if key in outputs and s.dtype}:
        golden.output_dtypes[lane.precision] = dtypes
    if lane.precision not in case.precisions:
        return
    comparison = calibrator.run.compare(golden, lane, own)
    if comparison.changes:
        refuse_other_tensors(case, golden, lane, comparison.changes[0])
    recorder.add_lane_facts(golden, lane, own, comparison)
    recorder.refuse_blind(replace(golden, segments={}), lane)
    golden.precisions.append(lane.precision)


def _refuse_miscompiled(
    calibrator: Calibrator, golden: Golden, lane: Lane, own: Observation, noise: Tolerances | None
) -> None:
    """A fault in compiled code leaves the eager truth intact, and would be measured as noise."""
    run = calibrator.run
    eager = run.attempt(lane, Eager())
    if isinstance(eager, CannotRun):
        return
    results = [key for key, summary in own.tensors.items() if golden.is_result(key) and summary.size]
    if all(key in eager.tensors and identical(own.tensors[key], eager.tensors[key]) for key in results):
        return
    held = replace(golden, tolerances={lane.column.general: calibrator.tolerances(lane, eager, noise)})
    for wrong in run.compare(held, lane, own).findings:
        if wrong.far_beyond_rounding:
            raise Refused(
                f"{run.case.name}: in {lane}, compiled code puts {wrong.key} off by {wrong.error:.1e}, "
                f"where eager code needs at most {wrong.allowed:.1e}. Fix that, or do not compile it."
            )
