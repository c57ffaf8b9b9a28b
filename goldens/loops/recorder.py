"""What recording does for a training loop, beyond what it does for every kind of case."""

from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from goldens.base.errors import GoldenError, Refused
from goldens.base.wording import counted
from goldens.checking.refusals import refuse_lane, refuse_nan, refuse_other_tensors, refuse_unmatched_widen
from goldens.invariants.gradients import GradCheck
from goldens.judge.compare import Comparison
from goldens.judge.golden import Golden
from goldens.loops.calibration import LoopCalibrator
from goldens.loops.departure import blind_from, count_steps, first_clue, starts_alike
from goldens.loops.first_calls import first_calls_case
from goldens.loops.report import loop_remarks
from goldens.loops.runner import LoopRunner, as_loop_run
from goldens.loops.verdict import LoopChecker, lost_autocast
from goldens.loops.watch.steps import LoopLog
from goldens.recording.calibration import Calibrator
from goldens.recording.models import ModelRecorder
from goldens.recording.new_golden import measure
from goldens.recording.recorder import Recorder, Standing
from goldens.recording.truth import Truth, find_truth, refuse_unrepeatable, unrepeated
from goldens.run.first_look import FirstLook
from goldens.run.runner import Observation, Runner
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import Lane
from goldens.spec.loop_keys import Part, StepKey, is_judged, step_key


class _FirstLookAtDraws(FirstLook):
    """Leaves ranks to a first look at the model alone, since a loop also ranks values just to report an accuracy."""

    def during_forward(self) -> AbstractContextManager[Any]:
        return nullcontext()


class LoopRecorder(Recorder):
    """Records a training loop, with the ordinary golden of its first calls of the model."""

    checker = LoopChecker
    stale_clues = "the loop takes the same steps in another way"

    def runner(self, golden: Golden | None = None) -> LoopRunner:
        return replace(LoopRunner.of(self.case, golden) if golden else LoopRunner(self.case), clues=True)

    def truth(self) -> Truth:
        case, truth = self.case, find_truth(self.runner(), self.case.home_device, first_look=_FirstLookAtDraws)
        found = as_loop_run(truth.found)
        results = {key: summary for key, summary in found.tensors.items() if is_judged(key)}
        updates = [summary for key, summary in results.items() if step_key(key).part == Part.UPDATE]
        if not updates:
            raise Refused(
                f"{case.name}: the loop took no optimiser step with gradients, so there is nothing to check. "
                "Call backward(), and then step() on a torch.optim.Optimizer, in this process."
            )
        taken = {key: summary for key, summary in results.items() if step_key(key).step not in found.log.skipped_at}
        refuse_nan(case, taken, "the loop or its data")
        if "zeros" not in case.allow and not any(summary.norm for summary in updates):
            raise Refused(f"{case.name}: no optimiser step changed a weight. Fix the loop, or declare allow=['zeros'].")
        refuse_unmatched_widen(case, results)
        again = LoopRunner(case, found.tensors, found.facts.drew)(truth.lane)
        refuse_unrepeatable(case, unrepeated(results, again, truth.lane.precision, _group_of), "loop()")
        return truth

    def begun(self, golden: Golden, truth: Truth) -> Golden:
        log = as_loop_run(truth.found).log
        notes = [*_notes(log), *golden.notes]
        try:
            inner = measure(ModelRecorder(first_calls_case(self.case, truth.lane, log)))
        except GoldenError:
            inner = None
        if inner is None or inner.truth != golden.truth:
            note = "the model's first calls cannot be repeated outside the loop, so a failure will name no module"
            return replace(golden, notes=[*notes, note])
        notes += [note for note in inner.notes if note.startswith(GradCheck.broken)]
        names = ("options", "rules", "precisions", "impossible", "renames", "libraries")
        shared = {name: getattr(golden, name) for name in names}
        tensors, draws = inner.tensors | golden.tensors, inner.draws or golden.draws
        return replace(inner, tensors=tensors, draws=draws, notes=notes, **shared)

    def calibrator(
        self, golden: Golden, lane: Lane, own: Observation, first_look: FirstLook | None = None
    ) -> Calibrator:
        first_calls, of_model = first_calls_case(self.case, lane, as_loop_run(own).log), FirstLook()
        Runner(first_calls).attempt(lane, of_model)
        return LoopCalibrator(self.runner(golden), of_model.chose)

    def refuse_overflow(self, golden: Golden, lane: Lane, own: Observation) -> None:
        found = as_loop_run(own)
        skipped = [step for step in found.log.skipped_at if StepKey(step, Part.SKIPPED).key not in golden.tensors]
        if skipped and "overflow" not in self.case.allow:
            cause = f" ({found.remark})" if found.remark else ", whatever the loss scale"
            refuse_lane(self.case, lane, f"overflows at step {skipped[0]}{cause}")
        super().refuse_overflow(golden, lane, own)

    def refuse_blind(self, golden: Golden, lane: Lane) -> None:
        if blind_from(golden, golden.column_for(lane)) == 0:
            refuse_lane(self.case, lane, "is so noisy that zeros would pass for every gradient and update")

    def add_lane_facts(self, golden: Golden, lane: Lane, own: Observation, comparison: Comparison) -> None:
        found = as_loop_run(own)
        if lane.half:
            self._note_autocast(golden, lane, found.log)
        if comparison.failed or count_steps(own.tensors) != count_steps(golden.tensors):
            which = comparison.failed[0].key if comparison.failed else "the number of steps"
            refuse_other_tensors(self.case, golden, lane, which)
        if found.remark:
            golden.notes.append(f"in {lane.precision}, {found.remark}")

    def remarks(self, golden: Golden) -> list[str]:
        return loop_remarks(golden)

    def standing(self, golden: Golden, lane: Lane) -> Standing:
        run = self.runner(golden)
        found = run(lane)
        comparison, tensors = run.compare(golden, lane, found), found.tensors
        if not comparison.ok or lost_autocast(golden, lane, found):
            return Standing(True, lost_accuracy=not comparison.changes)
        same_keys = {key for key in tensors if key.kind == Kind.STEP} == golden.of_kind(Kind.STEP).keys()
        clues = (first_clue(golden, comparison.tolerances, tensors, step) for step in range(count_steps(tensors)))
        return Standing(
            stale_clues=not same_keys or not starts_alike(golden, comparison.tolerances, tensors) or any(clues)
        )

    def _note_autocast(self, golden: Golden, lane: Lane, log: LoopLog) -> None:
        case, calls = self.case, log.autocast
        without = {module for (_, module), was_on in calls.items() if not was_on}
        golden.autocast[lane.precision] = sorted({module for _, module in calls} - without)
        if not any(calls.values()):
            remedy = ", or give torch.autocast the lane's dtype" if case.own_autocast or log.loop_has_autocast else ""
            refuse_lane(case, lane, f"never calls a module of the model under autocast in {lane.dtype}", remedy)
        advice = "the loop turns autocast on by itself: declare own_autocast=True, so that losing it fails a test"
        if log.loop_has_autocast and not case.own_autocast and advice not in golden.notes:
            golden.notes.append(advice)


def _group_of(key: Key) -> Hashable:
    part = step_key(key).part
    return key if part == Part.YIELD else part


def _notes(log: LoopLog) -> list[str]:
    notes = [f"the yielded {kind} {name} cannot be opened, so it is not checked" for name, kind in log.opaque.items()]
    if log.strays:
        notes.append(
            f"the model does not hold {counted(len(log.strays), 'optimised weight')}, "
            "so those are not seeded and have no names. Build them in model() as part of one module"
        )
    return notes
