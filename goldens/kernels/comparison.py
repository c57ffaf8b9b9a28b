"""Holds a candidate to its reference on one set of inputs."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import torch
from torch import Tensor

from goldens.base.errors import Refused
from goldens.capture.other_kernels import OtherKernels
from goldens.capture.probes import Probe
from goldens.capture.stepping import Disturbance
from goldens.capture.user_code import CannotRun, attempt
from goldens.judge.compare import Finding
from goldens.judge.tolerances import FP64_MARGIN
from goldens.kernels.executor import tensors_by_name
from goldens.kernels.expectation import Expectation, root_mean_square
from goldens.kernels.pair import Pair, Run, Trial
from goldens.spec.keys import GRADIENTS, Key, Kind
from goldens.spec.lanes import FP32, FP64, Lane
from goldens.workflows.calibration import JITTER_ULPS

_DRAWS = 3
_ZERO = 1e-10
"""A truth that is this small beside the run's other values is zero, but for fp64's own rounding."""
_ZERO_NOISE = 4
"""In machine epsilons of the run's other values: what a kernel may give where the truth is zero."""
_LEAST_ZERO_NOISE = 2**-10
"""For a gradient, as a share of the others. A norm over one element multiplies its rounding by 1 / sqrt(epsilon)."""
_HOPELESS = 0.1
"""A reference with this relative error does not cope with extreme inputs."""


@dataclass(frozen=True)
class Mismatch:
    """One run of the candidate that differs from the reference."""

    found: Run
    changes: list[str]
    """Differences other than in values."""
    findings: list[Finding] = field(default_factory=list)


class Matching:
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
        self.expectations = {
            key: Expectation(key, truth, usual, pair.lane)
            for key, usual in self.usual.tensors.items()
            if usual is not None and usual.numel() and (truth := self._truth_of(key, usual)) is not None
        }
        self._second_opinions = self._each_second_opinion()
        self.passed: list[Finding] = []
        """The findings of the last run that matched."""
        self.unwritten: list[Key] = []
        """The inputs that only the reference writes to. It may use them as scratch space, or update a cache."""
        self.unshared_weights = False
        """Whether the candidate uses weights that it does not hold and the reference does not use."""

    @property
    def reference_copes(self) -> bool:
        """Whether the reference gives no NaN, and is finite wherever the truth is."""
        return not any(expectation.reference_breaks for expectation in self.expectations.values())

    def is_zero(self, key: Key) -> bool:
        """Whether a result is mathematically zero, as a key bias's gradient is. It is all rounding."""
        return root_mean_square(self.expectations[key].truth) <= _ZERO * self._typical_size(key)

    def mismatch(self) -> Mismatch | None:
        """Run the candidate with a contiguous upstream gradient, and then with one that is not.

        Only the second shows a backward pass that ignores strides. Only the first shows one that writes to
        `gradient.contiguous()`.
        """
        found = self.pair.run(self.trial, candidate=True)
        self.unshared_weights = bool(found.watched.captured.keys() - self.usual.watched.captured.keys())
        self.unwritten = [key for key in self.usual.tensors if key.kind == Kind.INPUT and key not in found.tensors]
        mismatch = self._judged(found)
        if mismatch or all(gradient.numel() < 2 for gradient in found.watched.given_upstream.values()):
            return mismatch
        strided = self.pair.run(self.trial, candidate=True, strided_upstream=True)
        return self._judged(strided, known=found.tensors)

    def _find_truth(self) -> tuple[Lane, Run]:
        pair, reasons = self.pair, []
        lanes = [Lane(pair.lane.device, FP64), Lane("cpu", FP64), *[Lane(pair.lane.device, FP32)] * pair.lane.half]
        for lane in dict.fromkeys(lanes):
            run = attempt(pair.case, partial(pair.run, self.trial, promoted=lane))
            if isinstance(run, Run) and not run.facts.narrow:
                return lane, run
            reasons.append(run.reason if isinstance(run, CannotRun) else f"the reference runs {run.facts.narrow}")
        raise Refused(
            f"{pair.case.name}: there is no fp64 run to take the truth from: {reasons[0]}. "
            "Write the reference in plain torch operations that take fp64. The candidate comes first, and it second."
        )

    def _truth_of(self, key: Key, usual: Tensor) -> Tensor | None:
        truth = self.truth.tensors.get(key)
        if truth is not None and truth.shape == usual.shape:
            return truth
        # The fp64 run took another course, as when a threshold selects other elements.
        return usual.to(torch.promote_types(usual.dtype, torch.float64)) if usual.is_floating_point() else usual

    def _judged(self, found: Run, known: Mapping[Key, Tensor | None] | None = None) -> Mismatch | None:
        """`known` holds results that have matched already."""
        if changes := [*self._writes(found), *self._changed_forms(found)]:
            return Mismatch(found, changes)
        findings = {finding.key: finding for finding in self.passed} if known else {}
        waiting = {
            key: tensor
            for key in self.expectations
            if (tensor := found.tensors.get(key)) is not None and not (known and _same(tensor, known.get(key)))
        }
        while True:
            findings |= {key: self._finding(key, tensor) for key, tensor in waiting.items()}
            waiting = {key: tensor for key, tensor in waiting.items() if not findings[key].ok}
            if not waiting:
                self.passed = list(findings.values())
                return None
            if not next(self._second_opinions, False):
                return Mismatch(found, [], list(findings.values()))

    def _finding(self, key: Key, tensor: Tensor) -> Finding:
        expectation = self.expectations[key]
        if self.trial.scales and expectation.noise > _HOPELESS and not expectation.non_finite(tensor):
            return Finding(key, 0.0, 0.0)
        return expectation.judge(tensor)

    def _writes(self, found: Run) -> Iterator[str]:
        for key in found.tensors:
            if key.kind == Kind.INPUT and key not in self.usual.tensors:
                yield f"the candidate writes to {key}, and the reference does not"
        for name in found.watched.written_upstream:
            if name not in self.usual.watched.written_upstream:
                output = Key(Kind.OUTPUT, name)
                yield f"the candidate writes to the upstream gradient of {output}, and the reference does not"

    def _changed_forms(self, found: Run) -> Iterator[str]:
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

    def _each_second_opinion(self) -> Iterator[bool]:
        """Raise the bounds a little at a time. Only a candidate that is over the first bound pays for these runs."""
        self._allow_absolute_errors()
        yield True
        lane, wide = self.pair.lane, self.truth_lane
        ulps = 1 if lane.half else JITTER_ULPS if lane.precision == FP32 else FP64_MARGIN
        for draw in range(_DRAWS):
            one_way, other_way = (Disturbance(sign * ulps * torch.finfo(lane.dtype).eps, draw) for sign in (1, -1))
            up, down = self._rerun(wide, one_way), self._rerun(wide, other_way)
            # The reference's error on nearby inputs. It may have been lucky on the given ones.
            probes = [OtherKernels(1, draw)] if lane.precision == FP32 else []
            usual, truth = self._rerun(None, one_way, True, probes), self._rerun(wide, one_way, True)
            for key, expectation in self.expectations.items():
                expectation.allow_response(up.get(key), down.get(key))
                expectation.allow_error_of(usual.get(key), truth.get(key))
            yield True
        if lane.half:
            in_fp32 = self._rerun(Lane(wide.device, FP32), None)
            for key in (key for key in self.expectations if key.kind in GRADIENTS):
                self.expectations[key].allow_cancellation(in_fp32.get(key))
            yield True

    def _rerun(
        self,
        promoted: Lane | None,
        disturbance: Disturbance | None,
        rounded: bool = False,
        probes: Sequence[Probe] = (),
    ) -> Mapping[Key, Tensor | None]:
        run = partial(self.pair.run, promoted=promoted, disturbance=disturbance, rounded=rounded, probes=probes)
        # The disturbance may make the inputs invalid, such as a probability above 1.
        found = attempt(self.pair.case, partial(run, self.trial))
        return found.tensors if isinstance(found, Run) else {}

    def _allow_absolute_errors(self) -> None:
        """Some results are small because large terms cancel, and are only as accurate as those terms."""
        eps = torch.finfo(self.pair.lane.dtype).eps
        inexact = {key: each for key, each in self.expectations.items() if not each.exact}
        upstream = self.usual.watched.given_upstream
        for key, expectation in inexact.items():
            if self.is_zero(key):
                least = _LEAST_ZERO_NOISE if key.kind in GRADIENTS else 0.0
                expectation.allow_absolute(max(_ZERO_NOISE * eps, least) * self._typical_size(key))
            for name, gradient in upstream.items() if key.kind == Kind.INPUT_GRAD else ():
                # The backward passes of tanh, sigmoid and softmax subtract from 1 an output that has been rounded.
                output = inexact.get(Key(Kind.OUTPUT, name))
                if output and output.truth.shape == gradient.shape == expectation.truth.shape:
                    saturates = bool(output.truth.abs().max() <= 1)
                    expectation.allow_absolute(saturates * eps / 2 * root_mean_square(gradient * output.truth))

    def _typical_size(self, key: Key) -> float:
        """The scale for a result that has none of its own."""
        return self._typical_gradient if key.kind in GRADIENTS else self._largest_input

    @cached_property
    def _typical_gradient(self) -> float:
        upstream = max(map(root_mean_square, self.usual.watched.given_upstream.values()), default=0.0)
        sizes = [root_mean_square(each.truth) for key, each in self.expectations.items() if key.kind in GRADIENTS]
        return statistics.median([size for size in sizes if size > _ZERO * upstream] or [upstream])

    @cached_property
    def _largest_input(self) -> float:
        inputs = [tensor for tensor in tensors_by_name(self.trial.inputs).values() if tensor.is_floating_point()]
        return max((root_mean_square(tensor.detach()) for tensor in inputs), default=0.0)


def _form(tensor: Tensor, aspect: str) -> object:
    return list(tensor.shape) if aspect == "shape" else getattr(tensor, aspect)


def _same(first: Tensor, second: Tensor | None) -> bool:
    return second is not None and first.layout is second.layout is torch.strided and torch.equal(first, second)
