"""Measures how far rounding alone moves each tensor in a lane."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from goldens.base.torch_private import cpu_half_matmul_dtypes
from goldens.numerics.summary import UNBOUNDED, Gap, Summary, gap
from goldens.run.build.weights import Jitter
from goldens.run.dispatch.half_sums import HalfSums
from goldens.run.dispatch.other_kernels import OtherKernels
from goldens.run.hooks.trace import Tracer
from goldens.run.probes import FastHalf, Probe, Survey
from goldens.run.runner import Observation, observe
from goldens.run.user_code import CannotRun, attempt
from goldens.spec import keys
from goldens.spec.case import Case
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import FP32, Lane
from goldens.tolerance.results import SMALL, measured_bounds

JITTER_ULPS = 4
DITHER_ULPS = 0.5
"""In half precision: just enough to make the weights round differently."""
EXTRA_JITTERS = 5


def acts_on_ranks(run: Observation, survey: Survey) -> bool:
    """Whether a tie may flip in another kernel: the model routes by rank, or returns integers such as an argmax."""
    outputs = [summary for key, summary in run.tensors.items() if key.kind == Kind.OUTPUT and summary.size > 1]
    return survey.chose or any(not summary.inexact for summary in outputs)


def other_kernels(lane: Lane, jitter: Jitter) -> list[Probe]:
    """The probes that make a jittered run round as other kernels may."""
    if lane.precision == FP32:
        return [OtherKernels(1 if jitter.size > 0 else -1, jitter.draw)]
    if lane.half and lane.device_type == "cpu":
        return [HalfSums(), *([] if lane.dtype in cpu_half_matmul_dtypes() else [FastHalf()])]
    return []


@dataclass(frozen=True)
class Calibrator:
    """Runs a model again and again with its weights and inputs jittered, and turns the errors into tolerances."""

    case: Case
    truth: Mapping[Key, Summary]
    """With the layer traces, where there are any."""
    draws: bool
    chooses: bool
    """Whether the model acts on ranks, so that a tie may flip in another kernel."""
    reference: bool = False

    def own_run(self, lane: Lane, probes: Sequence[Probe] = ()) -> Observation:
        return observe(self.case, lane, self.truth, probes=probes, draws=self.draws, reference=self.reference)

    def bounds(self, lane: Lane, own: Observation, noise: Mapping[Key, Gap] | None) -> dict[Key, Gap]:
        errors: dict[Key, list[Gap]] = defaultdict(list)
        results = [key for key in self.truth if key.kind in keys.RESULTS]
        traces = [key for key in self.truth if key.kind == Kind.TRACE]
        small = [key for key in results if 0 < self.truth[key].size < SMALL and self.truth[key].inexact]

        def add(found: Mapping[Key, Summary], wanted: list[Key]) -> None:
            gaps: dict[Summary | None, Gap] = {}  # Traces share a summary only where their truths are identical.
            for key in wanted:
                summary = found.get(key)
                if summary not in gaps:
                    same_shape = summary is not None and summary.shape == self.truth[key].shape
                    gaps[summary] = gap(self.truth[key], found[key]) if same_shape else UNBOUNDED
                errors[key].append(gaps[summary])

        add(own.tensors, [key for key in self.truth if key.kind != Kind.TRACE])
        ulp = torch.finfo(lane.dtype).eps
        size = ulp * (DITHER_ULPS if lane.half else JITTER_ULPS)
        # The pair moves each near-tie both ways, so that one of the two flips it.
        pair = ulp * JITTER_ULPS if self.chooses else size
        plan = [(Jitter(sign * pair, 0), results) for sign in (1, -1)]
        plan += [(Jitter(size, draw + 1), small) for draw in range(EXTRA_JITTERS if small else 0)]
        for index, (jitter, wanted) in enumerate(plan):
            tracer = Tracer(self.truth)
            traced = bool(traces) and index < 2
            add(self._jittered_run(lane, jitter, [tracer] if traced else []).tensors, wanted)
            if traced:
                add({event.key: summary for event, summary in tracer.events.items()}, traces)
        return measured_bounds(self.truth, errors, lane, noise)

    def _jittered_run(self, lane: Lane, jitter: Jitter, probes: list[Probe]) -> Observation:
        run = partial(observe, self.case, lane, self.truth, draws=self.draws, reference=self.reference, jitter=jitter)
        kernels = other_kernels(lane, jitter)
        # Some operators refuse to run under a mode.
        if kernels and not isinstance(found := attempt(self.case, partial(run, probes=kernels + probes)), CannotRun):
            return found
        return run(probes=probes)
