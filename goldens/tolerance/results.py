"""Turns measured errors into tolerances. docs/methods/tolerances.md gives the reasons."""

import math
import statistics
from collections.abc import Mapping, Sequence

import torch

from goldens.numerics.summary import UNBOUNDED, Gap, Summary
from goldens.spec import keys
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import FP64, Lane

MARGIN = 4
FP64_MARGIN = 256
NOISE_MARGIN = 16
"""A further factor for a gradient that is mathematically zero: it is all rounding, which kernels do differently."""
SMALL = 16
"""With fewer elements than this, one run's error can be near zero by luck."""
WRONG_SCALE = 0.25
"""Where noise forces a wide tolerance, a tensor that is this much too large or too small still fails."""


def measured_bounds(
    truth: Mapping[Key, Summary], errors: Mapping[Key, Sequence[Gap]], lane: Lane, noise: Mapping[Key, Gap] | None
) -> dict[Key, Gap]:
    """`noise` holds the bounds of the truth's own lane; None means that this is that lane."""
    margin = FP64_MARGIN if lane.precision == FP64 else MARGIN
    half_ulp = torch.finfo(lane.dtype).eps / 2
    norms = [s.norm for key, s in truth.items() if key.kind in keys.GRADIENTS and s.norm]
    typical = statistics.median(norms) if norms else 0.0
    bounds = {}
    for key, summary in truth.items():
        kind = key.kind
        worst = max((error.distance for error in errors.get(key, ())), default=math.inf)
        if worst == math.inf:
            bounds[key] = UNBOUNDED
        elif not summary.inexact:
            bounds[key] = Gap(MARGIN * worst, math.inf)
        elif kind in keys.SETUP:
            ulp = torch.finfo(torch.float64 if lane.precision == FP64 else torch.float32).eps
            bounds[key] = Gap(margin * max(worst, 2 * ulp * summary.norm), math.inf)
        else:
            distance = margin * max(worst, half_ulp * summary.norm)
            if kind in keys.GRADIENTS and summary.norm <= (noise[key].distance if noise else distance / margin * 4):
                # Exact zeros in one kernel are rounding noise in another, on the scale of the other gradients.
                distance = max(NOISE_MARGIN * distance, margin * half_ulp * typical)
            along = max(WRONG_SCALE * summary.norm, worst, MARGIN * max(error.along for error in errors[key]))
            usable = kind != Kind.TRACE and summary.size >= SMALL and along < min(distance, summary.norm)
            bounds[key] = Gap(distance, along if usable else math.inf)
    return bounds


def wider(first: Gap, second: Gap) -> Gap:
    return Gap(max(first.distance, second.distance), max(first.along, second.along))


def fp32_estimate(fp64_bound: Gap) -> Gap:
    """The tolerance that fp32 would have if its errors were fp64's, scaled by the two epsilons."""
    factor = torch.finfo(torch.float32).eps / torch.finfo(torch.float64).eps * MARGIN / FP64_MARGIN
    return Gap(fp64_bound.distance * factor, fp64_bound.along * factor)
