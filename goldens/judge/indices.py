"""The verdict on a half-precision step that ends in integers, such as the indices of the best scores."""

from dataclasses import dataclass

from goldens.judge.steps import StepFinding
from goldens.numerics.step_error import StepError
from goldens.spec.events import Step


@dataclass(frozen=True)
class WrongIndices(StepFinding):
    """Its distance counts the elements that differ from the fp64 run's, and that no near-tie explains."""

    @classmethod
    def of(cls, step: Step, count: int) -> "WrongIndices":
        return cls(step, StepError(count, 0.0, 0.0), StepError(0.1, 1.0, 1.0))
