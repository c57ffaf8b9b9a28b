"""The bounds of half precision's segments, and what a golden stores of them. See docs/methods/half-precision.md.

A segment is the code between two module boundaries. It is named after the tensor that it ends in.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from goldens.numerics.segment_error import NO_ERROR, SegmentError, largest
from goldens.spec.events import Event, Segment

FLOOR = SegmentError(1.5, 0.75, 12.0)
"""Any segment may err this much. One rounding gives a distance of 0.2."""
KERNEL_FLOOR = SegmentError(0.6, 0.52, 6.0)
"""A kernel that is held to its own accuracy may still round three times, or scale by one rounded constant."""
RECORDED_MARGIN = 2
FP32_FLOOR = SegmentError(0.02, 0.02, 0.2)
"""The same for a result that the kernel keeps in fp32, such as a loss. It need not round to half precision at all."""
SMALL = 16
SMALL_MARGIN = 4
"""A tensor of fewer than SMALL elements has too few errors to average, so its bounds are this much wider."""
MERGED_MARGIN = 2
"""A segment that has absorbed others since recording holds their roundings too, which were never measured."""
ROUNDING_EXCESS = 4
"""How far over its tolerance another kernel's rounding may plausibly put a tensor."""
ANY_ERROR = SegmentError(math.inf, math.inf, math.inf)


@dataclass(frozen=True)
class RecordedSegments:
    """What recording measured of one lane's segments."""

    errors: dict[str, SegmentError] = field(default_factory=dict)
    """By the segment's name, the errors that are large enough to widen its bound."""
    own: dict[str, SegmentError] = field(default_factory=dict)
    """For a model with a reference, its own error in every segment, on the column's type of device."""
    noisy: dict[str, float] = field(default_factory=dict)
    """The segments that already lost more than rounding should, in words, each with its error over its bound."""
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

    @property
    def flips(self) -> SegmentError:
        """The jumps, unless they are so small that they are only a smooth function's curvature."""
        if self.jumps.distance <= self.smooth.distance and self.jumps.row <= self.smooth.row:
            return NO_ERROR
        return self.jumps._replace(along=self.jumps.distance)  # A flip may lie along the truth.


def name_of(segment: Segment) -> str:
    """The name under which a golden stores a segment. All calls of a module share it."""
    return (
        f"{segment.call.module} {segment.phase} {segment.path}".rstrip() if isinstance(segment, Event) else str(segment)
    )


def widens_bound(error: SegmentError) -> bool:
    return any(RECORDED_MARGIN * value > floor for value, floor in zip(error, FLOOR, strict=True))


@dataclass(frozen=True)
class Margins:
    """What a bound makes of each thing that was measured. The defaults are those of a golden's segments."""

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


def bound_of(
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
    bound = largest(margins.floor, recorded.times(margins.recorded), smooth)
    if own is not None:
        floor = largest(FP32_FLOOR, response.smooth.times(0.5)) if in_fp32 else KERNEL_FLOOR
        bound = SegmentError(*map(min, bound, largest(floor, own.times(RECORDED_MARGIN))))
    flips = response.flips
    if margins.epsilon:  # A share f of flipped ReLUs gives a distance of sqrt(f), but at most f along the truth.
        flips = flips._replace(along=min(flips.distance, flips.distance**2 * margins.epsilon))
    return largest(bound, flips.times(margins.flips), response.known).times(luck)


@dataclass(frozen=True)
class SegmentFinding:
    """One segment's error and bound."""

    segment: Segment
    error: SegmentError
    allowed: SegmentError

    @property
    def excess(self) -> float:
        """The largest error over its bound."""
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
        """Which of the three figures to show: the first that is over its bound, or else the distance."""
        return next((index for index in range(3) if self.error[index] > self.allowed[index]), 0)
