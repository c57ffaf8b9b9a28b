"""Holds a candidate's runs to its reference on one set of inputs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from goldens.base.devices import as_fp64
from goldens.base.errors import Refused
from goldens.judge.compare import Finding
from goldens.judge.second_opinions import Opinion, judged
from goldens.kernels.expectation import Expectation
from goldens.kernels.integers import Choices, IntegerExpectation, Nudge
from goldens.kernels.pair import Pair, Run, Trial, Variation
from goldens.kernels.parts import Given, has_huge_elements
from goldens.kernels.scratch import Write
from goldens.kernels.tolerance import Tolerance
from goldens.kernels.zeros import Zeros
from goldens.numerics.equality import differ
from goldens.run.dispatch.disturbance import Disturbance
from goldens.run.dispatch.other_kernels import OtherKernels
from goldens.run.fp64_device import where_fp64_fits
from goldens.run.probes import Probe
from goldens.run.trees import tensors_of
from goldens.run.user_code import CannotRun, attempt
from goldens.spec.keys import GRADIENTS, Key, Kind
from goldens.spec.lanes import FP32, FP64, Lane, Precision
from goldens.tolerance.constants import FP64_MARGIN, JITTER_ULPS

Results = Mapping[Key, Tensor | None]

_PATTERNS = 3
_TIE_PATTERNS = 12
"""One pattern misses a given near tie about one time in five, and a result may hold thousands."""
_OTHER_ROUNDINGS = 1024
"""In epsilons of fp32 or fp64. Inputs that have moved this far round differently throughout, even in long sums."""
_HOPELESS = 0.1
"""A reference with this relative error does not cope with extreme inputs."""


@dataclass(frozen=True)
class Mismatch:
    """One run of the candidate that differs from the reference."""

    standard: "Standard"
    found: Run
    writes: list[Write] = field(default_factory=list)
    """What it overwrote, though the reference does not and `scratch=` does not declare it."""
    changes: list[str] = field(default_factory=list)
    """Differences in shapes, dtypes, devices and the set of results. With any, no values are compared."""
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    advice: str | None = None
    """What to do, if the way in which it was found tells."""

    @property
    def failed(self) -> list[Finding]:
        return [finding for finding in self.findings if not finding.ok]


class Standard:
    """The truth and the reference's own results for one trial, against which runs of the candidate are judged."""

    def __init__(self, pair: Pair, trial: Trial) -> None:
        """Run the reference in the lane and in fp64. Raises GoldenError if it cannot be."""
        self.pair, self.trial = pair, trial
        self.usual = pair.run(trial)
        self.truth_lane, self.truth = self._find_truth()
        if self.truth.facts.drew and not pair.draws:
            pair.draws = True
            self.truth_lane, self.truth = self._find_truth()
            self.usual = pair.run(trial)
        inputs = tensors_of(trial.inputs)
        leftovers = [inputs[key.name].detach() for key in self.usual.tensors if key.kind == Kind.INPUT]
        given = Given(leftovers, bool(trial.scales), has_huge_elements(inputs.values()))
        self.floating: dict[Key, Expectation] = {}
        self.integers: dict[Key, IntegerExpectation] = {}
        for key, usual in self.usual.tensors.items():
            if usual is None or not usual.numel():
                continue
            truth = self._truth_of(key, usual)
            if usual.is_floating_point() or usual.is_complex() or usual.is_quantized:
                self.floating[key] = Expectation(key, truth, usual, pair.lane, given)
            else:
                self.integers[key] = IntegerExpectation(key, truth, usual)
        self.expectations: dict[Key, Expectation | IntegerExpectation] = {**self.floating, **self.integers}
        self.zeros = Zeros(self.floating, self.usual.call.given_upstream, trial, pair.lane)
        responses: list[Opinion[Key]] = [partial(self._allow_response, pattern) for pattern in range(_PATTERNS)]
        self._second_opinions = iter([self.zeros.allow_absolute_errors, *responses, self._expect_cancellation])
        """Each is taken once, however many runs of the candidate are judged."""
        self.passed: dict[Key, Finding] = {}
        """The findings of the last run that matched."""
        self.unwritten: list[Key] = []
        """The inputs that only the reference writes to. It may use them as scratch space, or update a cache."""
        self.unshared_weights = False
        """Whether the candidate uses weights that it does not hold and the reference does not use."""
        self._follows_strides = False
        """Whether a run with a strided upstream gradient has passed already."""

    @property
    def reference_copes(self) -> bool:
        """Whether the reference gives no NaN, and is finite wherever the truth is."""
        return not any(expectation.reference_breaks for expectation in self.floating.values())

    def matches_at_once(self, found: Run) -> bool:
        """Whether a run passes with no further run of either side."""
        if self._undeclared_writes(found) or any(self._changed_forms(found)):
            return False
        findings = {key: self._finding(key, tensor) for key, tensor in self._judged_tensors(found).items()}
        if all(finding.ok for finding in findings.values()):
            self.passed = findings
        return self.passed is findings

    def mismatch(self, found: Run, known: Results | None = None) -> Mismatch | None:
        """Judge a run of the candidate. `known` holds results that have matched already."""
        writes = self._undeclared_writes(found)
        if changes := list(self._changed_forms(found)):
            return Mismatch(self, found, writes, changes)
        findings = dict(self.passed) if known else {}
        waiting = {
            key: tensor
            for key, tensor in self._judged_tensors(found).items()
            if not known or not _same(tensor, known.get(key))
        }
        floating = {key: tensor for key, tensor in waiting.items() if key in self.floating}
        integers = {key: tensor for key, tensor in waiting.items() if key in self.integers}

        def judge(key: Key) -> Finding:
            return self._finding(key, waiting[key])

        findings |= judged(floating, judge, self._second_opinions)
        failing = [key for key in floating if not findings[key].ok]
        if failing and all(self._may_be_own_rounding(key, floating[key]) for key in failing):
            own_roundings = (partial(self._allow_own_rounding, floating, pattern) for pattern in range(_PATTERNS))
            findings |= judged(floating, judge, own_roundings)
        findings |= judged(integers, judge, self._near_ties(integers))
        if writes or not all(finding.ok for finding in findings.values()):
            return Mismatch(self, found, writes, [], list(findings.values()))
        self.passed = findings
        return None

    def strided_mismatch(self, passed: Run, known: Results | None) -> Mismatch | None:
        """After a run with a contiguous upstream gradient has passed, judge one with a gradient that is not.

        Only the second shows a backward pass that ignores strides. Only the first shows one that writes to
        `gradient.contiguous()`.
        """
        if self._follows_strides or all(gradient.numel() < 2 for gradient in passed.call.given_upstream.values()):
            return None
        return self.mismatch(self.pair.run(self.trial, candidate=True, strided_upstream=True), known)

    def rerun(
        self, variation: Variation, probes: Sequence[Probe] = (), candidate: bool = False, strided: bool = False
    ) -> Run | CannotRun:
        """Another run on this trial. A disturbance may make the inputs invalid, such as a probability above 1."""
        run = partial(
            self.pair.run, self.trial, variation, candidate=candidate, strided_upstream=strided, probes=probes
        )
        return attempt(self.pair.case, run)

    def results_of(self, variation: Variation, probes: Sequence[Probe] = (), candidate: bool = False) -> Results:
        run = self.rerun(variation, probes, candidate)
        return run.tensors if isinstance(run, Run) else {}

    def _find_truth(self) -> tuple[Lane, Run]:
        pair, reasons = self.pair, []

        def exact_run(precision: Precision, device: str) -> tuple[Lane, Run] | None:
            run = self.rerun(Variation(lane := Lane(device, precision)))
            if isinstance(run, Run) and not run.facts.narrow:
                return lane, run
            reasons.append(run.reason if isinstance(run, CannotRun) else f"the reference runs {run.facts.narrow}")
            return None

        found = where_fp64_fits(pair.lane.device, partial(exact_run, FP64), is_made=bool)
        if found := found or (exact_run(FP32, pair.lane.device) if pair.lane.half else None):
            return found
        raise Refused(
            f"{pair.case.name}: there is no fp64 run to take the truth from: {reasons[0]}. "
            "Write the reference in plain torch operations that take fp64. The candidate comes first, and it second."
        )

    def _truth_of(self, key: Key, usual: Tensor) -> Tensor:
        truth = self.truth.tensors.get(key)
        if truth is not None and truth.shape == usual.shape:
            return truth
        # The fp64 run took another course, as when a threshold selects other elements.
        return as_fp64(usual) if usual.is_floating_point() else usual

    def _judged_tensors(self, found: Run) -> dict[Key, Tensor]:
        return {key: tensor for key in self.expectations if (tensor := found.tensors.get(key)) is not None}

    def _finding(self, key: Key, tensor: Tensor) -> Finding:
        expectation = self.expectations[key]
        finding = expectation.judge(tensor)
        if finding.ok or not self.trial.scales or (key in self.floating and self.floating[key].non_finite(tensor)):
            return finding
        # Scaled inputs may saturate a softmax, whose gradient is then the rounding of terms that are huge.
        vanishes = key.kind in GRADIENTS and self.zeros.is_zero(key)
        return Finding(key, 0.0, 0.0) if vanishes or expectation.noise > _HOPELESS else finding

    def _undeclared_writes(self, found: Run) -> list[Write]:
        writes = (write for write in found.call.writes if write not in self.usual.call.writes)
        return [write for write in writes if not write.declared_as & self.pair.scratch]

    def _changed_forms(self, found: Run) -> Iterator[str]:
        self.unshared_weights = bool(found.call.captured.keys() - self.usual.call.captured.keys())
        self.unwritten = [key for key in self.usual.tensors if key.kind == Kind.INPUT and key not in found.tensors]
        for key in {**self.usual.tensors, **found.tensors}:
            usual, tensor = self.usual.tensors.get(key), found.tensors.get(key)
            if key.kind == Kind.INPUT:  # A candidate may leave alone what the reference uses as scratch space.
                if tensor is None and not any(k.kind == Kind.OUTPUT and k in self.expectations for k in found.tensors):
                    yield f"the reference writes its result to {key}, and the candidate does not"
            elif usual is None or tensor is None:
                side, only = ("reference", usual) if tensor is None else ("candidate", tensor)
                zero_gradient = key.kind in GRADIENTS and only is not None and not only.to_dense().any()
                unpaired = key.kind == Kind.GRAD and self.unshared_weights and key not in found.tensors
                if only is not None and not zero_gradient and not unpaired:
                    yield f"only the {side} gives {key}"
            else:
                for aspect in ("shape", "dtype", "device"):
                    was, now = (_form(each, aspect) for each in (usual, tensor))
                    if was != now:
                        yield f"{key} has {aspect} {now}, and the reference's has {was}"

    @property
    def _rounding(self) -> float:
        """How far a kernel's roundings may move a value, relative to it."""
        lane = self.pair.lane
        ulps = 1 if lane.half else JITTER_ULPS if lane.precision == FP32 else FP64_MARGIN
        return ulps * torch.finfo(lane.dtype).eps

    def _allow_response(self, pattern: int, failing: list[Key]) -> None:
        """Allow for how far rounding moves the truth, and for the reference's error on nearby inputs."""
        wide = self.truth_lane
        one_way, other_way = (Disturbance(sign * self._rounding, pattern) for sign in (1, -1))
        up, down = (self.results_of(Variation(wide, way)) for way in (one_way, other_way))
        # The reference may have been lucky on the given inputs.
        probes = [OtherKernels(1, pattern)] if self.pair.lane.precision == FP32 else []
        usual = self.results_of(Variation(None, one_way, rounded=True), probes)
        truth = self.results_of(Variation(wide, one_way, rounded=True))
        for key, expectation in self.floating.items():
            expectation.each_part(Tolerance.allow_response, up.get(key), down.get(key))
            expectation.each_part(Tolerance.allow_error_of, usual.get(key), truth.get(key))

    def _expect_cancellation(self, failing: list[Key]) -> None:
        in_fp32 = self.results_of(Variation(Lane(self.truth_lane.device, FP32))) if self.pair.lane.half else {}
        for key in (key for key in self.floating if key.kind in GRADIENTS):
            self.floating[key].each_part(Tolerance.expect_cancellation, in_fp32.get(key))

    def _may_be_own_rounding(self, key: Key, found: Tensor) -> bool:
        expectation = self.floating[key]
        return not expectation.non_finite(found) and all(expectation.each_part(Tolerance.may_be_own_rounding, found))

    def _allow_own_rounding(self, found: Mapping[Key, Tensor], pattern: int, failing: list[Key]) -> None:
        """Allow for the rounding of another order of operations, which no run of the reference can show."""
        lane = self.pair.lane
        disturbance = Disturbance((1 if lane.half else _OTHER_ROUNDINGS) * torch.finfo(lane.dtype).eps, pattern)
        variation = partial(Variation, disturbance=disturbance, rounded=True, inputs_only=True)
        strided = pattern == 0  # This saves a call of the candidate.
        nearby = self.rerun(variation(), candidate=True, strided=strided)
        if isinstance(nearby, CannotRun):
            return
        truth = self.results_of(variation(self.truth_lane))
        unexplained = []
        for key, tensor in found.items():
            there = nearby.tensors.get(key), truth.get(key)
            if not any(self.floating[key].each_part(Tolerance.allow_own_rounding, tensor, *there)):
                unexplained.append(key)
        if strided and not self._undeclared_writes(nearby):
            self._follows_strides = not any(key.kind in GRADIENTS for key in unexplained)

    def _near_ties(self, found: Mapping[Key, Tensor]) -> list[Opinion[Key]]:
        """The opinions that excuse integers which come out as the candidate's do when inputs and scores are nudged."""
        rounding = self._rounding if self.pair.lane.half else JITTER_ULPS * self._rounding

        def excuse(nudge: Nudge | None, failing: list[Key]) -> None:
            choices = Choices(nudge)
            nearby = self.results_of(Variation(self.truth_lane, nudge), [choices])
            for key, tensor in found.items():
                self.integers[key].excuse(tensor, nearby.get(key), choices.rankings, rounding)

        nudges = (Nudge(2 * sign * rounding, pattern) for pattern in range(_TIE_PATTERNS) for sign in (1, -1))
        return [partial(excuse, nudge) for nudge in (None, *nudges)]


def _form(tensor: Tensor, aspect: str) -> object:
    return list(tensor.shape) if aspect == "shape" else getattr(tensor, aspect)


def _same(first: Tensor, second: Tensor | None) -> bool:
    return second is not None and first.layout is second.layout is torch.strided and not differ(first, second)
