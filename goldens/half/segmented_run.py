"""Judges a half-precision lane segment by segment. docs/methods/half-precision.md describes the method."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import product
from operator import attrgetter, le

import torch
from torch import Tensor

from goldens.base.devices import has_fp64
from goldens.half.choices import ChoiceGuide, ChoiceLog
from goldens.half.probes import LaneValues
from goldens.half.shadows import Shadows
from goldens.judge.blame import owner
from goldens.judge.golden import Golden
from goldens.judge.indices import WrongIndices
from goldens.judge.second_opinions import Opinion, judged
from goldens.numerics.segment_error import NO_ERROR, SegmentError, segment_error, segment_errors
from goldens.numerics.tensors import is_plain
from goldens.run.dispatch.disturbance import Disturbance
from goldens.run.dispatch.fast_half import FastHalfBackward
from goldens.run.dispatch.half_sums import HalfSums
from goldens.run.executors.eager import KeepingResults
from goldens.run.probes import Probe
from goldens.run.runner import Observation, Runner
from goldens.run.subject.weight_holder import WeightHolder
from goldens.run.user_code import CannotRun, OutOfMemory, attempt
from goldens.spec import keys
from goldens.spec.events import Event, Segment, parse_trace
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import Lane, require_device
from goldens.tolerance.constants import (
    DISTURBANCE,
    DISTURBANCES,
    DISTURBANCES_FOR_INTEGERS,
    FLOOR,
    MERGED_MARGIN,
    SAME_ARGUMENT,
)
from goldens.tolerance.segments import (
    ANY_ERROR,
    RecordedSegments,
    Response,
    SegmentFinding,
    segment_tolerance,
    stored_name,
)

HOOKS_FAIL = "the model compiles code of its own, or hooks break it"


@dataclass
class SegmentedRun:
    """A half-precision run, with every tensor that ended one of its segments."""

    run: Runner
    golden: Golden
    lane: Lane
    found: Observation
    values: dict[Segment, Tensor]
    errors: dict[Segment, SegmentError] = field(default_factory=dict)
    """Each segment's error: the boundaries in the order of the run, and then the results. `measure` fills it."""
    _sums: HalfSums | None = None
    """What has been learnt of torch's own half-precision sums, if anything."""
    _probes: Sequence[Probe] = ()
    """What the lane's run was given."""
    _fast: bool = False
    _other_integers: Collection[Segment] = ()

    def __post_init__(self) -> None:
        self.case, self.of_reference = self.run.case, self.run.reference
        self._shadows = Shadows(self.case, self.golden, self.lane, self.values, self.of_reference)

    @classmethod
    def of(
        cls, run: Runner, golden: Golden, lane: Lane, probes: Collection[Probe] = (), *, fast: bool = False
    ) -> "SegmentedRun":
        """Run the lane. `probes` are attached to this run only, and not to its fp64 shadows.

        `fast` spares a CPU its slowest kernels. It is for recording, since a check must run the real ones.
        """

        def keeping_values(on_host: bool) -> "SegmentedRun":
            executor, boundaries = KeepingResults(), LaneValues(compiles=not probes, on_host=on_host)
            found = run.through(executor)(lane, *probes, boundaries, *([FastHalfBackward()] if fast else []))
            results = {key: t for key, t in executor.kept.items() if t is not None and is_plain(t)}
            boundaries.values.update((key, t.cpu() if on_host else t) for key, t in results.items())
            return cls(run, golden, lane, found, boundaries.values, _probes=list(probes), _fast=fast)

        if lane.device_type == "cpu":
            return keeping_values(on_host=False)
        require_device(lane.device)
        with suppress(OutOfMemory):
            return keeping_values(on_host=not has_fp64(lane.device))
        return keeping_values(on_host=True)

    def measure(self, with_sums: bool = False) -> str | None:
        """Measure each segment against an fp64 run of the model, or else of its reference. Gives any reason why not.

        `with_sums` does some of the work of `failures` on the way, which pays where no errors were recorded yet.
        """
        self._sums = HalfSums() if with_sums else None
        probes = [self._sums] if self._sums else []
        # A model's own fp64 run has more segments in common with it. Where it is all one segment, its reference's is as
        # good, and does not share its mistakes.
        one_segment = not any(isinstance(segment, Event) and segment.call.module for segment in self.values)
        self._shadows.are_reference = self.of_reference or (one_segment and self.case.reference is not None)
        shadow = self._shadows.run(probes=probes, early=not with_sums)
        if isinstance(shadow, str) and self._shadows.early:
            self._shadows.early = ()
            shadow = self._shadows.run(probes=probes)
        if isinstance(shadow, str) and self.case.reference and not self.of_reference:
            self._shadows.are_reference = not self._shadows.are_reference
            shadow = self._shadows.run(probes=probes)
        if isinstance(shadow, str) and isinstance(self.case.reference, WeightHolder) and (other := self.case.same_as):
            # That reference only holds weights. A port with no fp64 form needs the other model itself.
            self._shadows.case = replace(self.case, reference=other.reference or other.model)
            self._shadows.are_reference = True
            shadow = self._shadows.run(probes=probes)
        if isinstance(shadow, str):
            return f"there is no fp64 run to follow it: {shadow}"
        errors = segment_errors(shadow.meter.norms(), self.lane.dtype)
        self.errors = {segment: error for segment, error in errors.items() if isinstance(segment, Event)}
        self.errors |= {
            segment: errors[segment] for segment in self.values if isinstance(segment, Key) and segment in errors
        }
        self._other_integers = shadow.other_integers() if self.case.rules.as_written else ()
        may_have_flipped = self._other_integers or not all(map(_is_below_floor, self.errors.values()))
        return self.measure(with_sums) if self._shadows.chose and may_have_flipped and self._log_choices() else None

    def _log_choices(self) -> bool:
        """Run the lane again, to learn how it ranks and rounds. False if that is known already, or cannot be."""
        if self._shadows.guides:
            return False
        log, dtype = ChoiceLog(), self.lane.dtype
        run = partial(self.of, self.run, self.golden, self.lane, fast=self._fast)
        again = attempt(self.case, partial(run, [*self._probes, log]))
        if isinstance(again, CannotRun):  # Some operators refuse to run under a mode.
            return False
        self.values = self._shadows.values = again.values
        self._shadows.guides = [
            ChoiceGuide(log, lambda own, theirs: all(map(le, segment_error(own, theirs, dtype), SAME_ARGUMENT)))
        ]
        return True

    def wrong_integers(self, recorded: RecordedSegments) -> list[SegmentFinding]:
        """The segments whose integers differ from the fp64 run's in elements that no disturbance moves."""
        suspects = [
            segment for segment in self._other_integers if recorded.errors.get(stored_name(segment)) != ANY_ERROR
        ]
        truths = self._shadows.kept(suspects) if suspects else {}
        wrong = {segment: truth != self.values[segment].to(truth.device) for segment, truth in truths.items()}

        def excuse_moved(pattern: int, sign: int, failing: list[Segment]) -> None:
            moved = self._disturbed(failing, sign, pattern)
            for segment in failing:
                wrong[segment] &= moved[segment] == truths[segment] if segment in moved else False

        opinions = (partial(excuse_moved, *each) for each in product(range(DISTURBANCES_FOR_INTEGERS), (1, -1)))
        findings = judged(wrong, lambda segment: WrongIndices.of(segment, int(wrong[segment].sum())), opinions)
        return [finding for finding in findings.values() if not finding.ok]

    def failures(self, recorded: RecordedSegments | None = None) -> list[SegmentFinding]:
        """The segments that err more than they may, in the order of the run. `recorded` replaces the golden's."""
        recorded = recorded or self._recorded
        found = [*self.wrong_integers(recorded), *self._wrong_values(recorded)]
        order = {segment: index for index, segment in enumerate(self.values)} if found else {}
        return sorted(found, key=lambda finding: order[finding.segment])

    def _wrong_values(self, recorded: RecordedSegments) -> list[SegmentFinding]:
        """The segments of floating values that err more than they may.

        A segment that is over the golden's tolerance gets a second one, from the present code: how far its result
        moves when all that it reads is disturbed. That costs three to five more fp64 runs.
        """
        responses: dict[Segment, Response] = defaultdict(Response)
        truths: dict[Segment, Tensor] = {}

        def allow_torchs_sums(failing: list[Segment]) -> None:
            sums = self._sums or HalfSums()
            if self._sums is None:
                truths.update(self._shadows.kept(failing, probes=[sums]))
                # The model may change a gradient once backward has ended.
                for segment in truths.keys() & self._shadows.early:
                    self.errors[segment] = segment_error(truths[segment], self.values[segment].cpu(), self.lane.dtype)
            for segment in failing:
                responses[segment] = Response(known=self._torchs_own_error(segment, sums.allowed))

        def allow_response(pattern: int, failing: list[Segment]) -> None:
            if not truths:
                truths.update(self._shadows.kept(failing))
            up, down = (self._disturbed(failing, sign, pattern) for sign in (1, -1))
            for segment in failing:
                response = self._response(truths.get(segment), up.get(segment), down.get(segment))
                responses[segment] = responses[segment].wider(response)

        # Only a kernel's own record can bring a tolerance below the floor.
        suspects = [segment for segment, error in self.errors.items() if recorded.own or not _is_below_floor(error)]
        opinions: list[Opinion[Segment]] = [allow_torchs_sums]
        opinions += [partial(allow_response, pattern) for pattern in range(DISTURBANCES)]
        findings = judged(suspects, lambda segment: self._finding(segment, recorded, responses[segment]), opinions)
        return [finding for finding in findings.values() if not finding.ok]

    def _disturbed(self, segments: Collection[Segment], sign: int, pattern: int) -> dict[Segment, Tensor]:
        return self._shadows.kept(segments, Disturbance(sign * DISTURBANCE * torch.finfo(self.lane.dtype).eps, pattern))

    def worst_excess(self) -> float:
        """The largest error over its tolerance. Above 1, the check would fail."""
        findings = [self._finding(segment, self._recorded, Response()) for segment in self.errors]
        return max((finding.excess for finding in self.failures() or filter(attrgetter("ok"), findings)), default=0.0)

    def _finding(self, segment: Segment, recorded: RecordedSegments, response: Response) -> SegmentFinding:
        name = stored_name(segment)
        value = self.values[segment]
        known, own = recorded.errors.get(name, NO_ERROR), recorded.own.get(name)
        # Under autocast, a half-precision kernel's result is often cast to fp32 afterwards.
        tolerance = segment_tolerance(
            known, own, response, value.numel(), value.element_size() > 2 and not self.lane.autocast
        )
        # `widen` names results. A boundary has no such name, so it takes the largest factor.
        widen = self.case.widen.items()
        factors = [factor for pattern, factor in widen if isinstance(segment, Event) or keys.matches(pattern, segment)]
        merged = bool(self._absorbing) and self.module_of(segment) in self._absorbing
        return SegmentFinding(
            segment, self.errors[segment], tolerance.times(max(factors, default=1) * (MERGED_MARGIN if merged else 1))
        )

    @property
    def _recorded(self) -> RecordedSegments:
        return self.golden.segments_for(self.lane) or RecordedSegments()

    @cached_property
    def called(self) -> set[str]:
        """The modules that the lane's run called."""
        return {event.call.module for event in self.values if isinstance(event, Event)}

    @cached_property
    def _absorbing(self) -> set[str | None]:
        """The modules whose own code has taken the place of modules that were called at recording."""
        traces = () if self.of_reference else map(parse_trace, self.golden.of_kind(Kind.TRACE))
        gone = {event.call.module for event in traces if event} - self.called
        return {owner([module], self.called) for module in gone}

    def module_of(self, segment: Segment) -> str:
        """The module whose own code a segment is."""
        if isinstance(segment, Event):
            return segment.maker
        if segment.kind not in (Kind.GRAD, Kind.BUFFER):
            return ""
        # A tied weight's gradient comes from every module that holds it.
        names = next((group for group in self.found.ties if segment.name in group), [segment.name])
        return owner(self.found.facts.users.get(segment.name, names), self.called) or ""

    def _torchs_own_error(self, segment: Segment, allowed: Mapping[str, float]) -> SegmentError:
        if isinstance(segment, Event) or segment.kind != Kind.GRAD or self.lane.device_type != "cpu":
            return NO_ERROR
        names = (
            [segment.name] if self._shadows.are_reference else self.found.facts.users.get(segment.name, [segment.name])
        )
        error = max(allowed.get(name, 0.0) for name in names)
        return SegmentError(error, 0.0, error)

    def _response(self, truth: Tensor | None, up: Tensor | None, down: Tensor | None) -> Response:
        if truth is None or up is None or down is None:  # The disturbance changed the run's course.
            return Response(jumps=ANY_ERROR)
        dtype = self.lane.dtype
        return Response.to(
            up - truth, down - truth, lambda move: segment_error(truth, truth + move, dtype), DISTURBANCE
        )


def _is_below_floor(error: SegmentError) -> bool:
    return all(map(le, error, FLOOR))


def segmented_run(run: Runner, golden: Golden, lane: Lane, *probes: Probe) -> SegmentedRun | str | None:
    """Run a lane so that its segments can be judged. Gives why they cannot be, or None where they are not to be."""
    recorded = golden.segments_for(lane) if run.case.stepwise else None
    if recorded is None:
        return None
    if not run.executor.eager:
        return f"hooks cannot follow the {run.executor.name} run"
    if recorded.unavailable:
        return recorded.unavailable
    segmented = attempt(run.case, partial(SegmentedRun.of, run, golden, lane, probes))
    return HOOKS_FAIL if isinstance(segmented, CannotRun) else segmented
