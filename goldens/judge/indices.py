"""The verdict on a half-precision segment that ends in integers, such as the indices of the best scores."""

from dataclasses import dataclass

from goldens.numerics.segment_error import SegmentError
from goldens.spec.events import Segment
from goldens.tolerance.segments import SegmentFinding


@dataclass(frozen=True)
class WrongIndices(SegmentFinding):
    """Its distance counts the elements that differ from the fp64 run's, and that no near-tie explains."""

    @classmethod
    def of(cls, segment: Segment, count: int) -> "WrongIndices":
        return cls(segment, SegmentError(count, 0.0, 0.0), SegmentError(0.1, 1.0, 1.0))
