"""The backward pass agrees with the forward pass."""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from goldens.base.errors import CaseError, GoldenError, ImpossibleLane
from goldens.diagnosis.source_line import located
from goldens.invariants.invariant import Invariant, InvariantResult
from goldens.invariants.runs import Runs
from goldens.invariants.slopes import Direction, Projecting, Slope, differentiated
from goldens.invariants.true_slopes import SlopeRunner
from goldens.invariants.wrong_backward import module_with_wrong_backward, suspect_in
from goldens.judge.compare import Finding
from goldens.judge.golden import Golden
from goldens.numerics.summary import Shape
from goldens.report.places import culprit_words
from goldens.run.runner import Runner
from goldens.run.subject.builder import with_subject
from goldens.run.subject.weights import Jitter
from goldens.spec import keys
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import FP32, FP64, Lane
from goldens.tolerance.constants import OFF_THE_KINK

_MOST_POINTS = 6


@dataclass(frozen=True)
class GradCheck(Invariant):
    """Moves all weights and inputs a little along a few directions, and holds the backward pass to the difference.

    It takes a few runs, whatever the model's size.

    Example:
        >>> GradCheck().check(goldens.Case("Net", lambda: nn.Linear(8, 4), lambda: torch.randn(4, 8))).ok
        True
    """

    broken = "the backward pass does not agree with the forward pass"
    advice = "Fix the backward pass. If it is meant, as with a straight-through estimator, remove GradCheck()."

    def judge(self, runs: Runs) -> InvariantResult:
        case, lane = runs.case, runs.lane
        if lane.precision != FP64:
            raise ImpossibleLane(f"{case.name}: GradCheck needs an fp64 run, and there is none on {lane.device}")
        shapes = {} if case.gradients == "none" else with_subject(case, lane, differentiated, reference=True, lazy=True)
        if not shapes:
            raise CaseError(f"{case.name}: no weight or input takes a gradient, so GradCheck has nothing to check.")
        return self.on_shapes(SlopeRunner(case, {}, runs.draws), runs, shapes)

    def on_shapes(self, run: Runner, runs: Runs, shapes: Mapping[Key, Shape]) -> InvariantResult:
        """Measure near the given point until two measurements agree. One at which a kink was crossed does not count."""
        lane, found = runs.lane, list[bool]()
        for pattern in range(_MOST_POINTS):
            base, middle = Jitter(OFF_THE_KINK, pattern), Projecting()
            direction = Direction(run(lane, jitter=base).tensors, shapes, pattern)
            run.through(middle)(lane, jitter=base)
            measure = partial(direction.slope, run, lane, base, middle=middle)
            slope = measure(shapes)
            if not (slope.scale or slope.measured):
                raise CaseError(f"{runs.case.name}: no output depends on a weight or an input that takes a gradient.")
            if not slope.is_smooth:
                continue
            findings = [Finding(Key(Kind.GRAD, "along a direction"), slope.error, slope.allowed)]
            if slope.agrees in found:
                result = replace(self.passed(runs), findings=findings)
                return result if slope.agrees else self._blamed(result, run, base, list(shapes), measure)
            found.append(slope.agrees)
        raise CaseError(
            f"{runs.case.name}: GradCheck found no point at which the model is smooth. Something rounds outside torch, "
            "or it jumps at the smallest change. Check the parts that are smooth as cases of their own."
        )

    def _blamed(
        self, result: InvariantResult, run: Runner, base: Jitter, moved: list[Key], measure: Callable[..., Slope]
    ) -> InvariantResult:
        result = self.failed(result, result.findings, "a small move changes the outputs by other than it claims")
        culprit = module_with_wrong_backward(run, result.lane, base)
        if culprit is None:  # Every gradient between modules is right, so a module gets that of its own weight wrong.
            wrong = moved[max(bisect_left(range(len(moved)), True, key=lambda at: measure(moved[at:]).agrees) - 1, 0)]
            result = result.noting(f"{wrong} is wrong")
            if run.case.reference and not run.reference:  # That name is the reference's.
                return result
            culprit = wrong.name.rpartition(".")[0] if wrong.kind == Kind.GRAD else ""
        return located(replace(result, culprit=culprit), suspect_in(culprit, run, result.lane))


def backward_remark(run: Runner, golden: Golden) -> str | None:
    """What recording says if the truth's gradients do not agree with its outputs. If they do, it costs two runs."""
    case, lane = run.case, Lane(run.case.truth_device, FP64)
    if golden.truth != FP64 or not any(summary.size for summary in golden.of_kind(*keys.GRADIENTS).values()):
        return None
    run = SlopeRunner(case, {}, run.draws, reference=True)
    with suppress(GoldenError):  # The model cannot bear the move, or is not smooth anywhere.
        shapes = with_subject(case, Lane(lane.device, FP32), differentiated, reference=True, lazy=True)
        if Direction(golden.tensors, shapes, 0).slope(run, lane, Jitter(0.0, 0), shapes, None).agrees:
            return None
        result = GradCheck().on_shapes(run, Runs(case, lane, run.draws), shapes)
        if not result.ok:
            return (
                f"{GradCheck.broken}{culprit_words(replace(result, call=None))}. That is meant for a detach() or a "
                "straight-through estimator. Otherwise this golden now holds a bug, whose line GradCheck gives"
            )
    return None
