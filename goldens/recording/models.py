"""What recording does for a model, beyond what it does for every kind of case."""

import statistics
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from goldens.checking.hidden_rounding import with_hidden_rounding
from goldens.checking.models import ModelChecker, judge_further_runs
from goldens.checking.no_grad import (
    has_no_grad_run,
    no_grad_case,
    no_grad_excuse,
    no_grad_golden,
    with_no_grad_tolerances,
)
from goldens.checking.refusals import refuse_lane, refuse_no_lanes
from goldens.checking.result import passed
from goldens.checking.rounded_tables import table_excuses
from goldens.decoding.keys import decodes
from goldens.decoding.verdict import excuse_sampler
from goldens.half.segmented_run import SegmentedRun, segmented_run
from goldens.half.stored_segments import calibrated_segments, measured_run, segments_to_store, with_segments
from goldens.invariants.gradients import backward_remark
from goldens.judge.blame import judged_layers
from goldens.judge.compare import Comparison, compare
from goldens.judge.golden import Golden
from goldens.judge.outcome import Verdict
from goldens.recording import format_upgrade
from goldens.recording.calibration import Calibrator, acts_on_ranks
from goldens.recording.device_calibration import calibrated
from goldens.recording.model_truth import model_truth, refuse_useless, truth_notes, with_models_own, with_provenance
from goldens.recording.no_grad import with_no_grad_run
from goldens.recording.output_weights import with_balanced_outputs, with_main_gradients
from goldens.recording.recorder import Recorder, Standing
from goldens.recording.truth import Truth
from goldens.report.segments import describe_segment
from goldens.run.first_look import FirstLook
from goldens.run.hooks.trace import Tracer
from goldens.run.runner import Observation, Runner
from goldens.run.user_code import CannotRun, attempt
from goldens.spec import keys
from goldens.spec.keys import Kind
from goldens.spec.lanes import FP32, FP64, Column, Lane, Precision
from goldens.tolerance.constants import FP32_FAR_FROM_TRUTH
from goldens.tolerance.segments import RecordedSegments


class ModelRecorder(Recorder):
    """Records a model, which is run forward and backward once."""

    checker = ModelChecker
    stale_clues = "the module calls differ"

    def with_rules_decided(self) -> Recorder:
        return ModelRecorder(with_balanced_outputs(self.case))

    def truth(self) -> Truth:
        truth = model_truth(self.case, self.case.truth_device, self.case.reference is not None)
        refuse_useless(self.case, truth.found)
        return truth

    def begun(self, golden: Golden, truth: Truth) -> Golden:
        return replace(golden, notes=truth_notes(self.case, truth) + golden.notes)

    def calibrator(
        self, golden: Golden, lane: Lane, own: Observation, first_look: FirstLook | None = None
    ) -> Calibrator:
        # The first look is that of the truth, which comes from the reference if there is one.
        run = replace(self.runner(golden), reference=first_look is not None and self.case.reference is not None)
        return Calibrator(run, acts_on_ranks(run, lane, own, first_look))

    def own_run(self, run: Runner, golden: Golden, lane: Lane) -> Observation | CannotRun:
        """On the CPU, one run of a half-precision lane serves for its tolerances and for its segments."""
        case = self.case
        if not (lane.half and lane.device == "cpu" and case.stepwise) or case.reference or decodes(golden.tensors):
            return run.attempt(lane)
        segmented = measured_run(run, golden, lane)
        own = segmented.found if isinstance(segmented, SegmentedRun) else run.attempt(lane)
        if isinstance(own, Observation):
            self.refuse_overflow(golden, lane, own)
            golden.segments.update(segments_to_store(golden, lane, segmented))
        return own

    def refuse_blind(self, golden: Golden, lane: Lane) -> None:
        blind, judged = golden.blind_tensors(golden.column_for(lane))
        if judged and len(blind) == judged:
            remedy = ", use a smaller model, or keep large values such as float timesteps in fp32 with cast()"
            refuse_lane(self.case, lane, "is so noisy that zeros would pass for every tensor", remedy)

    def add_lane_facts(self, golden: Golden, lane: Lane, own: Observation, comparison: Comparison) -> None:
        excuse_sampler(golden, lane, own)
        errors = [f.error for f in comparison.findings if golden.tensors[f.key].inexact and not f.remark]
        if lane.precision == FP32 and errors and statistics.median(errors) > FP32_FAR_FROM_TRUTH:
            golden.notes.append(
                f"fp32 is {statistics.median(errors):.0e} from the truth, so tolerances are wide: "
                "the model is ill-conditioned, or computes in a lower precision inside"
            )

    def finished(self, golden: Golden, runs: Mapping[Precision, Observation]) -> Golden:
        case, own_runs = self.case, runs
        golden = with_hidden_rounding(self.runner(golden), golden)
        if case.reference:
            golden, own_runs = with_models_own(case, golden)
            refuse_no_lanes(case, golden)
        run = self.runner(golden)
        golden = with_provenance(run, golden)
        if decodes(golden.tensors):
            halves = [Column(precision) for precision in golden.precisions if precision.half and case.stepwise]
            golden = replace(golden, segments=dict.fromkeys(halves, RecordedSegments(unavailable="the model decodes")))
        golden = with_segments(run, golden)
        for precision, own in own_runs.items():
            golden.excused.update(table_excuses(run, golden, Lane(case.home_device, precision), own))
        written = {name for each in (*runs.values(), *own_runs.values()) for name in each.facts.written}
        golden.notes.extend(filter(None, [backward_remark(run, golden)]))
        golden = with_main_gradients(run, replace(golden, writes=sorted(written)))
        return with_no_grad_run(ModelRecorder(case.source_of_truth), golden, runs) if has_no_grad_run(case) else golden

    def remarks(self, golden: Golden) -> list[str]:
        gradients = golden.of_kind(*keys.GRADIENTS).values()
        if not gradients or decodes(golden.tensors) or any(summary.shape is not None for summary in gradients):
            return []
        return [
            "no gradient was computed, so only the forward pass is checked. "
            "Look for detach() or no_grad(), or declare gradients='none'"
        ]

    def standing(self, golden: Golden, lane: Lane) -> Standing:
        run, found, stale = ModelRecorder(self.case.source_of_truth).runner(golden), None, None
        # An fp64 run is eager and under modes with or without hooks, so one run serves for both questions.
        if lane.precision == FP64 and not self.case.reference and golden.of_kind(Kind.TRACE):
            traced = attempt(self.case, partial(self._traced_run, golden, lane))
            if not isinstance(traced, CannotRun) and traced[0]:
                found, stale = traced
        if found is None:
            segmented = segmented_run(run, golden, lane)
            found = segmented.found if isinstance(segmented, SegmentedRun) else run(lane)
            if not (comparison := run.compare(golden, lane, found)).ok:
                return Standing(True, lost_accuracy=not comparison.changes)
            if isinstance(segmented, SegmentedRun) and not segmented.measure() and segmented.failures():
                return Standing(True, lost_accuracy=True)
        further = judge_further_runs(passed(run.case, golden, lane, ""), run, golden, found)
        return Standing(not further.ok, further.verdict not in (Verdict.OK, Verdict.STRUCTURE), stale)

    def has_stale_clues(self, golden: Golden) -> bool:
        lane = Lane(self.case.home_device, golden.widest)
        is_traced = bool(golden.of_kind(Kind.TRACE)) and lane.column.general in golden.tolerances
        return is_traced and self._traced_run(golden, lane)[1]

    def upgraded(self, golden: Golden, details: list[str]) -> Golden:
        run = self.runner(golden)
        if golden.format == 1:
            details.append(format_upgrade.REASON)
            return format_upgrade.upgraded(run, golden)
        # A noisy segment has a wide tolerance, which must go once its fault is mended.
        noisy = {
            column: each.noisy for column, each in golden.segments.items() if each.noisy and not column.device_type
        }
        measured = with_segments(run, replace(golden, segments={})).segments if noisy else {}
        new = {column: each for column, each in measured.items() if column in noisy}
        if not any(noisy[column].keys() - each.noisy.keys() for column, each in new.items()):
            return golden
        details.append("measured the segments again, because one that was noisy no longer is")
        return replace(golden, segments=golden.segments | new)

    def calibrate_lane(self, golden: Golden, lane: Lane) -> list[str]:
        if not (lane.half and self.case.stepwise):
            return []
        golden.segments[lane.column], failures = calibrated_segments(self.runner(golden), golden, lane)
        return [
            f"{describe_segment(failure.segment)} errs {failure.excess:.1f} times as much as is allowed"
            for failure in failures
            if failure.beyond_rounding
        ]

    def calibrated_further(self, golden: Golden, device: str, accept_precision: bool) -> Golden:
        if not has_no_grad_run(self.case) or no_grad_excuse(golden.truth) in golden.excused:
            return golden
        inference = ModelRecorder(replace(no_grad_case(self.case), stepwise=False))
        return with_no_grad_tolerances(golden, calibrated(inference, no_grad_golden(golden), device, accept_precision))

    def _traced_run(self, golden: Golden, lane: Lane) -> tuple[Observation | None, bool]:
        """A run with hooks if it passes, and whether its traces differ from the golden's."""
        tracer = Tracer()
        found = self.runner(golden)(lane, tracer)
        comparison = compare(golden, lane, found)
        layers = judged_layers(golden, comparison.tolerances, tracer.events, shapes=False)
        same_calls = len(layers) == len(tracer.events) == len(golden.of_kind(Kind.TRACE))
        return found if comparison.ok else None, not (same_calls and all(layer.finding.ok for layer in layers))
