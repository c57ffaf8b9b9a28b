"""The tolerances of a run's results, end to end."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from goldens.numerics.summary import UNBOUNDED, Gap, Summary
from goldens.spec import keys
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import FP64, Lane
from goldens.tolerance.constants import FP64_MARGIN, MARGIN, NOISE_MARGIN, SMALL, WRONG_SCALE
from goldens.tolerance.formula import tolerance


@dataclass(frozen=True)
class LaneNoise:
    """What is known of one floating tensor's rounding in a lane."""

    errors: Sequence[Gap]
    """Its error in each of calibration's runs."""
    epsilon: float
    """That of the dtype that it is computed in."""
    expected: float = 0.0
    """The error that related tensors suggest, where a few runs may miss it."""
    zero_beside: float | None = None
    """For a gradient that is mathematically zero, the usual norm of the others."""


def result_tolerance(truth: Summary, noise: LaneNoise, lane: Lane) -> Gap:
    """How far a floating tensor may be from its truth, for models and loops alike."""
    margin, worst, rounding = _margin(lane), worst_of(noise.errors), noise.epsilon / 2
    if worst == math.inf:
        return UNBOUNDED
    error = max(worst, rounding * truth.norm)
    if noise.zero_beside is not None:  # Exact zeros in one kernel are rounding noise in another.
        error = tolerance(error, NOISE_MARGIN, rounding * noise.zero_beside)
    distance = tolerance(max(error, noise.expected), margin)
    most_along = max(each.along for each in noise.errors)
    along = tolerance(most_along, MARGIN, WRONG_SCALE * truth.norm, worst, 2 * noise.expected)
    return Gap(distance, along if truth.size >= SMALL and along < min(distance, truth.norm) else math.inf)


def measured_tolerances(
    truth: Mapping[Key, Summary], errors: Mapping[Key, Sequence[Gap]], lane: Lane, of_truth: Mapping[Key, Gap] | None
) -> dict[Key, Gap]:
    """The tolerance of each of a model's tensors. `of_truth` holds those of the truth's lane, or None in that lane."""
    norms = [s.norm for key, s in truth.items() if key.kind in keys.GRADIENTS and s.norm]
    typical = statistics.median(norms) if norms else 0.0

    def tolerance_of(key: Key, summary: Summary) -> Gap:
        worst = worst_of(errors.get(key, ()))
        if not summary.inexact:
            return Gap(tolerance(worst, MARGIN), math.inf)
        if key.kind in keys.SETUP:
            return Gap(tolerance(max(worst, 2 * wide_epsilon(lane) * summary.norm), _margin(lane)), math.inf)
        is_zero = key.kind in keys.GRADIENTS and is_all_rounding(key, summary, worst, of_truth)
        noise = LaneNoise(errors.get(key, ()), torch.finfo(lane.dtype).eps, zero_beside=typical if is_zero else None)
        found = result_tolerance(summary, noise, lane)
        return found._replace(along=math.inf) if key.kind == Kind.TRACE else found

    return {key: tolerance_of(key, summary) for key, summary in truth.items()}


def worst_of(errors: Sequence[Gap]) -> float:
    """The largest distance. A tensor that no run gave may be anything."""
    return max((error.distance for error in errors), default=math.inf)


def is_all_rounding(key: Key, truth: Summary, worst: float, of_truth: Mapping[Key, Gap] | None) -> bool:
    """Whether a tensor is no larger than the noise of the truth's own lane."""
    return truth.norm <= (of_truth[key].distance if of_truth else tolerance(worst, MARGIN))


def wide_epsilon(lane: Lane) -> float:
    """The machine epsilon of what a lane does not round to half precision."""
    return torch.finfo(torch.float64 if lane.precision == FP64 else torch.float32).eps


def _margin(lane: Lane) -> float:
    return FP64_MARGIN if lane.precision == FP64 else MARGIN


def wider(first: Gap, second: Gap) -> Gap:
    return Gap(max(first.distance, second.distance), max(first.along, second.along))


def fp32_estimate(fp64_tolerance: Gap) -> Gap:
    """The tolerance that fp32 would have if its errors were fp64's, scaled by the two epsilons."""
    factor = torch.finfo(torch.float32).eps / torch.finfo(torch.float64).eps * MARGIN / FP64_MARGIN
    return Gap(fp64_tolerance.distance * factor, fp64_tolerance.along * factor)
