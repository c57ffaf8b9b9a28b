"""Measures how far rounding alone moves each tensor in a lane."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import torch

from goldens.base.torch_private import cpu_half_matmul_dtypes
from goldens.numerics.summary import UNBOUNDED, Gap, Summary, gap
from goldens.run.dispatch.fast_half import FastHalf
from goldens.run.dispatch.half_sums import HalfSums
from goldens.run.dispatch.other_kernels import OtherKernels
from goldens.run.executors.eager import ForwardOnly
from goldens.run.first_look import FirstLook
from goldens.run.hooks.trace import Tracer
from goldens.run.probes import Eager, Probe
from goldens.run.runner import Observation, Runner
from goldens.run.subject.weights import Jitter
from goldens.spec import keys
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import FP32, FP64, Lane
from goldens.tolerance.constants import DITHER_ULPS, EXTRA_JITTERS, JITTER_ULPS, SMALL
from goldens.tolerance.results import measured_tolerances


def acts_on_ranks(run: Runner, lane: Lane, own: Observation, first_look: FirstLook | None = None) -> bool:
    """Whether a tie may flip in another kernel: the model routes by rank, or returns integers such as an argmax."""
    if first_look is None:
        run.attempt(lane, first_look := FirstLook())
    outputs = [summary for key, summary in own.tensors.items() if key.kind == Kind.OUTPUT and summary.size > 1]
    return first_look.chose or any(not summary.inexact for summary in outputs)


def _other_kernels(lane: Lane, jitter: Jitter) -> list[Probe]:
    """The probes that make a jittered run round as other kernels may."""
    if lane.precision == FP32:
        return [OtherKernels(1 if jitter.size > 0 else -1, jitter.pattern)]
    if lane.half and lane.device_type == "cpu":
        return [HalfSums(), *([] if lane.dtype in cpu_half_matmul_dtypes() else [FastHalf()])]
    return []


@dataclass(frozen=True)
class Calibrator:
    """Runs a case again and again with its weights and inputs jittered, and turns the errors into tolerances."""

    run: Runner
    chooses: bool
    """Whether the model acts on ranks, so that a tie may flip in another kernel."""

    @property
    def truth(self) -> Mapping[Key, Summary]:
        """With the layer traces, where there are any."""
        return self.run.truth or {}

    def tolerances(self, lane: Lane, own: Observation, noise: Mapping[Key, Gap] | None) -> dict[Key, Gap]:
        """A lane's tolerances. `noise` holds those of the truth's lane, or None if this is that lane."""
        errors: dict[Key, list[Gap]] = defaultdict(list)
        results = [key for key in self.truth if key.kind in keys.RESULTS]
        traces = [key for key in self.truth if key.kind == Kind.TRACE]
        small = [key for key in results if 0 < self.truth[key].size < SMALL and self.truth[key].inexact]
        self.add_errors(errors, own.tensors, [key for key in self.truth if key.kind != Kind.TRACE])
        is_checkpoint, jitters = self.run.case.rules.checkpoint, self.opposite_jitters(lane, 0)
        # fp64's margin is so wide that a second run adds nothing, unless it may flip a tie.
        for jitter in jitters[:1] if is_checkpoint and lane.precision == FP64 and not self.chooses else jitters:
            tracer = Tracer(self.truth)
            self.add_errors(errors, self.jittered_run(lane, jitter, *([tracer] if traces else [])).tensors, results)
            self.add_errors(errors, {event.key: summary for event, summary in tracer.events.items()}, traces)
        only_outputs = is_checkpoint and all(key.kind == Kind.OUTPUT for key in small)  # As a loss is.
        extra = replace(self, run=self.run.through(ForwardOnly())) if only_outputs else self
        for pattern in range(1, 1 + EXTRA_JITTERS) if small else ():
            self.add_errors(errors, extra.jittered_run(lane, Jitter(_jitter_size(lane), pattern)).tensors, small)
        return measured_tolerances(self.truth, errors, lane, noise)

    def add_errors(self, errors: Mapping[Key, list[Gap]], found: Mapping[Key, Summary], wanted: Iterable[Key]) -> None:
        """Add one run's error to those of each wanted tensor."""
        gaps: dict[Summary | None, Gap] = {}  # Traces share a summary only where their truths are identical.
        for key in wanted:
            summary = found.get(key)
            if summary not in gaps:
                same_shape = summary is not None and summary.shape == self.truth[key].shape
                gaps[summary] = gap(self.truth[key], found[key]) if same_shape else UNBOUNDED
            errors[key].append(gaps[summary])

    def opposite_jitters(self, lane: Lane, pattern: int) -> list[Jitter]:
        """A pair that moves each near-tie both ways, so that one of the two flips it."""
        size = torch.finfo(lane.dtype).eps * JITTER_ULPS if self.chooses else _jitter_size(lane)
        return [Jitter(size, pattern), Jitter(-size, pattern)]

    def jittered_run(self, lane: Lane, jitter: Jitter, *probes: Probe) -> Observation:
        """An eager run, which spares a compilation, with the rounding of other kernels added if the model bears it."""
        kernels = _other_kernels(lane, jitter)
        found = self.run.attempt(lane, *kernels, *probes, jitter=jitter) if kernels else None
        return found if isinstance(found, Observation) else self.run(lane, Eager(), *probes, jitter=jitter)


def _jitter_size(lane: Lane) -> float:
    return torch.finfo(lane.dtype).eps * (DITHER_ULPS if lane.half else JITTER_ULPS)
