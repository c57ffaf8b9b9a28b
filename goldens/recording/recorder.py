"""What recording, refreshing and calibrating ask of a kind of case. Their own steps are the same for every kind."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from goldens.checking.checker import Checker
from goldens.checking.refusals import refuse_lane
from goldens.judge.compare import Comparison
from goldens.judge.golden import Golden
from goldens.recording.calibration import Calibrator
from goldens.recording.truth import Truth
from goldens.run.first_look import FirstLook
from goldens.run.runner import Observation, Runner
from goldens.run.user_code import CannotRun
from goldens.spec.case import Case
from goldens.spec.lanes import Lane, Precision


@dataclass(frozen=True)
class Standing:
    """How a golden stands in one lane, when it is about to be recorded again."""

    fails: bool = False
    lost_accuracy: bool = False
    """Whether it is the numbers alone that fail, so that recording would widen a tolerance."""
    stale_clues: bool | None = None
    """Whether what only helps to place a failure has changed, or None if this run could not tell."""


@dataclass(frozen=True)
class Recorder:
    """A case that is being recorded. Each kind of case has a subclass. The methods stand in the order of their use."""

    case: Case

    checker: ClassVar[type[Checker]]
    stale_clues: ClassVar[str]
    """The reason for recording again when `Standing.stale_clues` holds."""

    def runner(self, golden: Golden | None = None) -> Runner:
        """The runner of recording's runs. Without a golden, its run is the truth."""
        return self.checker.runner.of(self.case, golden) if golden else self.checker.runner(self.case)

    def with_rules_decided(self) -> "Recorder":
        """The recorder whose case has the rules that only runs can decide."""
        return self

    def truth(self) -> Truth:
        """Find the widest run. Raises Refused if it cannot be repeated, or if its golden would protect nothing."""
        raise NotImplementedError

    def begun(self, golden: Golden, truth: Truth) -> Golden:
        """Add to a golden that has only its truth, before any lane is measured."""
        return golden

    def calibrator(
        self, golden: Golden, lane: Lane, own: Observation, first_look: FirstLook | None = None
    ) -> Calibrator:
        """What measures the tolerances. `own` is the widest run, and any `first_look` was attached to it."""
        raise NotImplementedError

    def own_run(self, run: Runner, golden: Golden, lane: Lane) -> Observation | CannotRun:
        """The run as written, in a lane that is about to be added."""
        return run.attempt(lane)

    def refuse_overflow(self, golden: Golden, lane: Lane, own: Observation) -> None:
        """Raise Refused for a lane that has non-finite values which the truth lacks."""
        for key, truth in golden.results.items():
            found = own.tensors.get(key, truth)
            if (
                found.shape == truth.shape
                and found.non_finite != truth.non_finite
                and "overflow" not in self.case.allow
            ):
                refuse_lane(self.case, lane, f"overflows or gives NaN in {key}", ", or declare allow=['overflow']")

    def refuse_blind(self, golden: Golden, lane: Lane) -> None:
        """Raise Refused for a lane whose tolerances are so wide that it could not fail."""
        raise NotImplementedError

    def add_lane_facts(self, golden: Golden, lane: Lane, own: Observation, comparison: Comparison) -> None:
        """Add what else a lane's run has shown, or raise Refused."""

    def finished(self, golden: Golden, runs: Mapping[Precision, Observation]) -> Golden:
        """Add to a golden whose lanes have been measured. `runs` holds each lane's own run."""
        return golden

    def remarks(self, golden: Golden) -> list[str]:
        """What recording says of this kind of golden."""
        return []

    def standing(self, golden: Golden, lane: Lane) -> Standing:
        """Run the source of the truth in one lane of an old golden."""
        raise NotImplementedError

    def has_stale_clues(self, golden: Golden) -> bool:
        """Asked only if `standing` could not tell."""
        return False

    def upgraded(self, golden: Golden, details: list[str]) -> Golden:
        """Bring up to date all that can be without a new truth. `details` gains the reasons."""
        return golden

    def calibrate_lane(self, golden: Golden, lane: Lane) -> list[str]:
        """Add a device's other errors to a golden that has the lane's new tolerances. Gives any that look like bugs."""
        return []

    def calibrated_further(self, golden: Golden, device: str, accept_precision: bool) -> Golden:
        """Calibrate the runs that a check makes besides its main one."""
        return golden
