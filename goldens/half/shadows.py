"""Makes the fp64 runs that follow a half-precision run from one module boundary to the next."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial

from torch import Tensor

from goldens.base.devices import has_fp64
from goldens.half.probes import HasAll, Shadow, in_fp64
from goldens.judge.golden import Golden
from goldens.run.dispatch.disturbance import Disturbance, DisturbedKernels
from goldens.run.execution import execute
from goldens.run.lean.early_gradients import EarlyGradients
from goldens.run.lean.lazy_weight import NotLean
from goldens.run.probes import Probe
from goldens.run.state.environment import math_attention
from goldens.run.subject.builder import Subject, with_subject
from goldens.run.user_code import CannotRun, OutOfMemory, attempt
from goldens.spec.case import Case
from goldens.spec.events import Segment
from goldens.spec.keys import Key
from goldens.spec.lanes import Lane


@dataclass
class Shadows:
    """The fp64 runs of one half-precision run, and what they have shown so far."""

    case: Case
    golden: Golden
    lane: Lane
    values: Mapping[Segment, Tensor]
    """What the lane's run gave."""
    follow_reference: bool = False
    """Whether the lane's run was the reference's."""
    are_reference: bool = False
    """Whether the fp64 runs are the reference's."""
    guides: Sequence[Probe] = ()
    """What makes each run rank and round as the lane did, if anything must."""
    early: Collection[Segment] = ()
    """The gradients that were measured and freed before the backward pass had ended, which makes a check cheaper."""
    chose: bool = False
    """Whether a run ranked or rounded floating values."""
    _unfit_devices: set[str] = field(default_factory=set)
    """Where a run raised or had no room, though it could be made on another device."""

    def kept(
        self, segments: Collection[Segment], disturbance: Disturbance | None = None, probes: Collection[Probe] = ()
    ) -> dict[Segment, Tensor]:
        """The fp64 values of these segments, on the CPU. There are none if the run raises."""
        shadow = self.run(set(segments), disturbance, probes)
        return {} if isinstance(shadow, str) else shadow.kept

    def run(
        self,
        keep: Collection[Segment] = (),
        disturbance: Disturbance | None = None,
        probes: Collection[Probe] = (),
        early: bool = False,
    ) -> Shadow | str:
        """Make one fp64 run that follows the lane. Gives its probe, or why there is no such run.

        With `early`, it measures large gradients as they are made, and fails if the model cannot bear that.
        """
        # A disturbed value that an operator refuses is an exception on the CPU, and the end of a GPU's process.
        order = ("cpu", self.lane.device) if disturbance else (self.lane.device, "cpu")
        *first, last = [each for each in dict.fromkeys(order) if has_fp64(each) and each not in self._unfit_devices]
        run = partial(self.run_on, keep=keep, disturbance=disturbance, probes=probes, early=early)
        if not first:
            return run(last)
        shadow = None
        with suppress(OutOfMemory):
            shadow = run(first[0])
            if not isinstance(shadow, str) or (disturbance and not isinstance(run(first[0], disturbance=None), str)):
                return shadow
        if isinstance(other := run(last), str):
            return shadow or other
        self._unfit_devices.add(first[0])
        return other

    def run_on(
        self,
        device: str,
        keep: Collection[Segment],
        disturbance: Disturbance | None,
        probes: Collection[Probe],
        early: bool,
    ) -> Shadow | str:
        other_model = self.are_reference and not self.follow_reference
        shadow = Shadow(self.values, other_model=other_model, keep=keep, disturbance=disturbance)

        def measure(key: Key, own: Tensor | None) -> None:
            if own is not None and shadow.follows(key, own) and (not own.is_floating_point() or self._has_signal(key)):
                shadow.measure(key, own)

        def follow(subject: Subject) -> str | None:
            gradients, frees = EarlyGradients(measure), early or subject.is_lazy
            attached = [*probes, *self.guides, shadow, *([gradients] if frees else [])]
            attached += [DisturbedKernels(disturbance)] if disturbance else []
            try:
                with nullcontext() if self.lane.device_type == "cpu" else math_attention():
                    capture = execute(in_fp64(subject, disturbance), probes=attached, draws=self.golden.draws)
                if frees and not gradients.took_all(capture.tensors):
                    if subject.is_lazy:
                        raise NotLean("it goes backward more than once for a weight")
                    return "backward more than once for a weight"
                subject.module.zero_grad()  # So that each gradient is freed once it has been measured.
                for key in list(capture.tensors):
                    measure(key, capture.tensors.pop(key))
                self.chose = capture.facts.chose
                return capture.facts.narrow
            except HasAll:
                return None
            finally:
                self.early = gradients.watched or self.early
                shadow.undo()

        lane = replace(self.lane, device=device)
        build = partial(with_subject, reference=self.are_reference, lazy=True)
        narrow = attempt(self.case, partial(build, self.case, lane, follow))
        if isinstance(narrow, CannotRun):
            return narrow.reason
        return f"it runs {narrow}" if narrow else shadow

    def _has_signal(self, key: Key) -> bool:
        """False for a gradient that is mathematically zero, such as a key bias's. It is all rounding."""
        truth = self.golden.tensors.get(key)
        return truth is not None and truth.norm > self.golden.truth_tolerances[key].distance
