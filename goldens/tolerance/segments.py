"""The tolerances of half precision's segments, and what a golden stores of them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from goldens.numerics.segment_error import NO_ERROR, SegmentError, largest
from goldens.spec.events import Event, Segment
from goldens.tolerance.constants import (
    FLOOR,
    FP32_FLOOR,
    KERNEL_FLOOR,
    RECORDED_MARGIN,
    ROUNDING_EXCESS,
    SMALL,
    SMALL_MARGIN,
)
from goldens.tolerance.formula import tolerance

ANY_ERROR = SegmentError(math.inf, math.inf, math.inf)


@dataclass(frozen=True)
class RecordedSegments:
    """What recording measured of one lane's segments."""

    errors: dict[str, SegmentError] = field(default_factory=dict)
    """By the segment's name, the errors that are large enough to widen its tolerance."""
    own: dict[str, SegmentError] = field(default_factory=dict)
    """For a model with a reference, its own error in every segment, on the column's type of device."""
    noisy: dict[str, float] = field(default_factory=dict)
    """The segments that already lost more than rounding should, in words, each with its error over its tolerance."""
    unavailable: str = ""
    """Why the lane is judged end to end only, if it is."""


class Response(NamedTuple):
    """How far a segment's result moves when all that the segment reads is disturbed."""

    smooth: SegmentError = NO_ERROR
    """In proportion to the disturbance, scaled to one machine epsilon."""
    jumps: SegmentError = NO_ERROR
    """Out of proportion to it, as when a ReLU or a router flips."""
    known: SegmentError = NO_ERROR
    """What one of torch's own kernels in the segment is known to lose."""

    @classmethod
    def to(cls, up: Tensor, down: Tensor, size_of: Callable[[Tensor], SegmentError], epsilons: float = 1) -> "Response":
        """From how far a result moved under two opposite disturbances, each of so many epsilons."""
        return cls(size_of((up - down) / (2 * epsilons)), size_of(up + down))

    def wider(self, other: "Response") -> "Response":
        return Response(*map(largest, self, other))

    @property
    def flips(self) -> SegmentError:
        """The jumps, unless they are so small that they are only a smooth function's curvature."""
        if self.jumps.distance <= self.smooth.distance and self.jumps.row <= self.smooth.row:
            return NO_ERROR
        return self.jumps._replace(along=self.jumps.distance)  # A flip may lie along the truth.


def stored_name(segment: Segment) -> str:
    """The name under which a golden stores a segment. All calls of a module share it."""
    return (
        f"{segment.call.module} {segment.phase} {segment.path}".rstrip() if isinstance(segment, Event) else str(segment)
    )


def widens_tolerance(error: SegmentError) -> bool:
    return any(RECORDED_MARGIN * value > floor for value, floor in zip(error, FLOOR, strict=True))


@dataclass(frozen=True)
class Margins:
    """What a tolerance makes of each thing that was measured. The defaults are those of a golden's segments."""

    floor: SegmentError = FLOOR
    recorded: float = RECORDED_MARGIN
    smooth: float = 1
    smooth_if_small: float = 1
    flips: float = 1
    epsilon: float | None = None
    """The unit of the errors, if flips are known to be spread out, so that little of them lies along the truth."""
    graded: bool = False
    """Whether the margin for a small tensor fades as the tensor grows, instead of ending at SMALL elements."""

    def for_size(self, size: float) -> float:
        """The margin for a tensor whose errors are too few to average out."""
        if self.graded:
            return min(max(2 * math.sqrt(SMALL / size), 1), SMALL_MARGIN)
        return SMALL_MARGIN if size < SMALL else 1


SEGMENT_MARGINS = Margins()


def each_figure(measured: SegmentError, margin: float, *floors: SegmentError) -> SegmentError:
    """`tolerance` for each of a segment's three figures."""
    return SegmentError(*(tolerance(error, margin, *least) for error, *least in zip(measured, *floors, strict=True)))


def segment_tolerance(
    recorded: SegmentError,
    own: SegmentError | None,
    response: Response,
    size: float,
    in_fp32: bool = False,
    margins: Margins = SEGMENT_MARGINS,
) -> SegmentError:
    """How far a segment may be from the fp64 one.

    `recorded` is its error at recording, and `own` the error of a kernel that is held to its own accuracy. The
    segment ends in a tensor of `size` elements, which may be `in_fp32`.
    """
    luck = margins.for_size(size)
    smooth = response.smooth.times(margins.smooth_if_small if luck > 1 else margins.smooth)
    allowed = each_figure(recorded, margins.recorded, margins.floor, smooth)
    if own is not None:
        floor = largest(FP32_FLOOR, response.smooth.times(0.5)) if in_fp32 else KERNEL_FLOOR
        allowed = SegmentError(*map(min, allowed, each_figure(own, RECORDED_MARGIN, floor)))
    flips = response.flips
    if margins.epsilon:  # A share f of flipped ReLUs gives a distance of sqrt(f), but at most f along the truth.
        flips = flips._replace(along=min(flips.distance, flips.distance**2 * margins.epsilon))
    return each_figure(flips, margins.flips, allowed, response.known).times(luck)


@dataclass(frozen=True)
class SegmentFinding:
    """One segment's error and tolerance."""

    segment: Segment
    error: SegmentError
    allowed: SegmentError

    @property
    def excess(self) -> float:
        """The largest error over its tolerance."""
        return max(error / allowed for error, allowed in zip(self.error, self.allowed, strict=True))

    @property
    def ok(self) -> bool:
        return self.excess <= 1

    @property
    def beyond_rounding(self) -> bool:
        """Whether it fails in a way that points to a bug, which calibration should not absorb unasked."""
        return self.excess > ROUNDING_EXCESS or self.error.along > self.allowed.along

    @property
    def measure(self) -> int:
        """Which of the three figures to show: the first that is over its tolerance, or else the distance."""
        return next((index for index in range(3) if self.error[index] > self.allowed[index]), 0)
