"""Measures how far rounding alone moves each tensor of a loop."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

from goldens.loops.noise import loop_tolerances
from goldens.loops.runner import LoopRunner, as_loop_run
from goldens.loops.watch.nudges import Nudge
from goldens.numerics.summary import UNBOUNDED, Gap
from goldens.recording.calibration import Calibrator
from goldens.run.probes import Eager
from goldens.run.runner import Observation
from goldens.spec import keys
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import FP64, Lane
from goldens.spec.loop_keys import Part, step_key
from goldens.tolerance.constants import NUDGED_SHARE
from goldens.tolerance.results import measured_tolerances


@dataclass(frozen=True)
class LoopCalibrator(Calibrator):
    """Jitters a loop's first weights, and in half precision also nudges its gradients."""

    run: LoopRunner

    def tolerances(self, lane: Lane, own: Observation, noise: Mapping[Key, Gap] | None) -> dict[Key, Gap]:
        steps = {key: summary for key, summary in self.truth.items() if key.kind == Kind.STEP}
        given = {key: summary for key, summary in self.truth.items() if key.kind in keys.SETUP}
        errors: dict[Key, list[Gap]] = defaultdict(list)
        self.add_errors(errors, own.tensors, steps | given)
        for pattern in range(1 if lane.precision == FP64 else 2):
            for jitter in self.opposite_jitters(lane, pattern):
                self.add_errors(errors, self.jittered_run(lane, jitter).tensors, steps)
        measured = partial(loop_tolerances, steps, errors, lane, as_loop_run(own).log.weight_norms, noise)
        if lane.half:
            for key, nudged in self._nudged_errors(lane, measured()).items():
                finite = (error for error in nudged if error != UNBOUNDED)
                errors[key] += [Gap(NUDGED_SHARE * error.distance, NUDGED_SHARE * error.along) for error in finite]
        return dict.fromkeys(self.truth, UNBOUNDED) | measured_tolerances(given, errors, lane, None) | measured()

    def _nudged_errors(self, lane: Lane, tolerances: Mapping[Key, Gap]) -> dict[Key, list[Gap]]:
        """The errors of runs in which each gradient's small elements are as far off as its tolerance lets them be."""
        norms = {key: self.truth[key].norm for key in tolerances if step_key(key).part == Part.GRAD}
        # A gradient that is all rounding flips in every run already.
        sizes = {key: tolerances[key].distance / norm for key, norm in norms.items() if tolerances[key].distance < norm}
        errors: dict[Key, list[Gap]] = defaultdict(list)
        for alternates in (False, True):
            self.add_errors(
                errors, replace(self.run, nudge=Nudge(sizes, alternates))(lane, Eager()).tensors, tolerances
            )
        return errors
